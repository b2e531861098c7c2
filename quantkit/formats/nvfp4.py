"""nvfp4: E2M1 weights, an E4M3 scale for each 16, and one float32 that divides them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.base import Params, Shape, meta
from quantkit.formats.elements import E2M1
from quantkit.formats.floats import E4M3_MAX, to_e4m3
from quantkit.formats.scaled import Scaled

# Where a block's extreme may land among the levels ..., 3, 4, 6. Neighbours are about one E4M3 step apart.
LANDINGS = (6.0, 5.5, 6.5, 7.0, 7.6, 5.0, 4.6, 4.25, 4.0, 3.7)

# Engines that fuse q, k and v keep one scale for all three, so it pays to give most matrices the same. This one suits
# a largest weight from 0.02 to 10.5.
USUAL_SCALE, SLACK = 2.0**8, 2.0**8


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Scaled):
    name = "nvfp4"
    element = E2M1
    block = 16
    scale_type = torch.float8_e4m3fn

    def fit_shared(self, weight: Tensor) -> Params:
        """The usual scale if it suits, or else the largest power of two under which nothing clips."""
        peak = torch.stack(weight.aminmax()).float().abs().amax(0, keepdim=True)
        largest = (E4M3_MAX * E2M1.top / peak).log2().floor().clamp(max=100).exp2()
        suits = (largest >= USUAL_SCALE) & (largest <= USUAL_SCALE * SLACK) | (peak == 0)
        return {"global_scale": largest.masked_fill(suits, USUAL_SCALE)}

    def candidates(self, extreme: Tensor, shared: Params) -> Iterable[Tensor]:
        return (to_e4m3(extreme.abs() * shared["global_scale"] / landing) for landing in LANDINGS)

    def scales(self, params: Params) -> Tensor:
        return params["scale"].float() / params["global_scale"]

    def empty(self, shape: Shape) -> dict[str, Tensor]:
        return super().empty(shape) | {"weight_global_scale": meta(torch.float32, 1)}

    def scheme(self) -> tuple[str, dict[str, Any]]:
        tiling = {"strategy": "tensor_group", "group_size": self.block, "scale_dtype": "torch.float8_e4m3fn"}
        return "nvfp4-pack-quantized", {"num_bits": 4, "type": "float"} | tiling
