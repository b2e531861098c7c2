"""The one exception that quantkit raises for input it cannot use."""

from collections.abc import Iterator
from contextlib import contextmanager


class QuantKitError(ValueError):
    """A mistake in the user's input. The message names the cause in one line."""


@contextmanager
def blame(culprit: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds (by default, quantkit's own) into one line that starts with `culprit`."""
    kinds = kinds or (QuantKitError,)
    try:
        yield
    except kinds as error:
        raise QuantKitError(f"{culprit}: {' '.join(str(error).split())}") from error
