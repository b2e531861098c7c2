"""nf4: QLoRA's 16 quantiles of the normal distribution, with a bfloat16 scale for each 64 weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.formats.base import Params
from quantkit.formats.elements import Element
from quantkit.formats.scaled import Scaled

# From Dettmers et al., "QLoRA" (2023), appendix E.
NORMAL_FLOAT = Element(
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )
)
RANGES = (1.0, *(1.16 - 0.04 * step for step in range(12) if step != 4))  # fractions of a block's extreme


@dataclass(frozen=True, kw_only=True)
class Nf4(Scaled):
    name = "nf4"
    element = NORMAL_FLOAT
    block = 64
    scale_type = torch.bfloat16

    def candidates(self, extreme: Tensor, shared: Params) -> Iterable[Tensor]:
        """The scale has the extreme's sign, which turns the side with eight levels towards it."""
        return ((extreme * fraction).to(self.scale_type) for fraction in RANGES)
