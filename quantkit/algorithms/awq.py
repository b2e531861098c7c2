"""AWQ: enlarge the weights that meet large inputs, so that they round more finely than the rest."""

from collections.abc import Iterator

from torch import Tensor

POWERS = (0.125, 0.25, 0.375, 0.5, 0.75)


def propose(inputs: Tensor, weights: Tensor) -> Iterator[Tensor]:
    """Scales to try: powers of each input's mean size, alone and over that of its weights."""
    size, heft = inputs.abs().mean(0), weights.abs().mean(0)
    for power in POWERS:
        yield size**power
        yield size**power / heft ** (1 - power)
