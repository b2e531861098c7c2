"""mxfp8 and mxfp4, the Open Compute Project's microscaling formats: an E8M0 scale for each 32 small floats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantkit.formats.activations import MX_BLOCK
from quantkit.formats.base import Params
from quantkit.formats.elements import E2M1, E4M3
from quantkit.formats.floats import from_e8m0, to_e8m0
from quantkit.formats.scaled import Scaled

LEAST_EXPONENT = -90  # a method may nudge the weights of a block of zeros, and `weight / scale` must stay finite


@dataclass(frozen=True, kw_only=True)
class Microscaled(Scaled):
    block = MX_BLOCK
    scale_type = torch.uint8
    halvings: ClassVar[int]  # the search goes this far below the smallest scale that clips nothing
    layout: ClassVar[str]  # in compressed-tensors

    def candidates(self, extreme: Tensor, shared: Params) -> Iterable[Tensor]:
        (mantissa, exponent), (top_mantissa, top_exponent) = extreme.abs().frexp(), math.frexp(self.element.top)
        unclipped = (exponent - top_exponent + (mantissa > top_mantissa)).where(extreme != 0, LEAST_EXPONENT)
        return (to_e8m0((unclipped - step).clamp_min(LEAST_EXPONENT)) for step in range(self.halvings + 1))

    def scales(self, params: Params) -> Tensor:
        return from_e8m0(params["scale"])

    def scheme(self) -> tuple[str, dict[str, Any]]:
        tiling = {"strategy": "group", "group_size": self.block, "scale_dtype": "torch.uint8"}
        return self.layout, {"num_bits": self.element.bits, "type": "float"} | tiling


@dataclass(frozen=True, kw_only=True)
class Mxfp8(Microscaled):
    name = "mxfp8"
    element = E4M3
    packed_dtype = torch.float8_e4m3fn
    halvings = 1
    layout = "mxfp8-quantized"


@dataclass(frozen=True, kw_only=True)
class Mxfp4(Microscaled):
    name = "mxfp4"
    element = E2M1
    halvings = 2
    layout = "mxfp4-pack-quantized"
