"""The one exception that quantkit raises for input it cannot use."""


class QuantKitError(ValueError):
    """A mistake in the user's input. The message names the cause in one line."""
