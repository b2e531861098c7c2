"""SmoothQuant: move the inputs' outliers into the weights, for formats that round their inputs too."""

from collections.abc import Iterator

from torch import Tensor

STRENGTHS = (0.35, 0.5, 0.65, 0.8)


def propose(inputs: Tensor, weights: Tensor) -> Iterator[Tensor]:
    """Scales to try: at strength 0.5, each channel's largest input ends as large as its largest weight."""
    # Each token has a scale of its own, so what counts is how far a channel stands out within a token.
    size = (inputs / inputs.square().mean(1, keepdim=True).sqrt()).nan_to_num_().abs_().amax(0)
    heft = weights.abs().amax(0)
    for strength in STRENGTHS:
        yield size**strength / heft ** (1 - strength)
