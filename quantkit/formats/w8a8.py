"""w8a8: INT8 weights with a scale a row, and INT8 activations with a scale a token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
from quantkit.formats.base import Params, Shape, meta
from quantkit.formats.integer import Int8


@dataclass(frozen=True, kw_only=True)
class W8A8(Int8):
    """int8's values, stored as the two's-complement bytes that integer tensor cores multiply."""

    name = "w8a8"

    activations: str | None = "int8"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size or self.zero_point:
            raise QuantKitError("w8a8 has one scale a row and no zero point; int8 has those options")

    def pack(self, codes: Tensor, params: Params) -> dict[str, Tensor]:
        return {"weight_packed": (codes ^ 0x80).view(torch.int8), "weight_scale": params["scale"]}

    def unpack(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Params]:
        return tensors["weight_packed"].view(torch.uint8) ^ 0x80, {"scale": tensors["weight_scale"]}

    def empty(self, shape: Shape) -> dict[str, Tensor]:
        return super().empty(shape) | {"weight_packed": meta(torch.int8, *shape)}

    def scheme(self) -> tuple[str, dict[str, Any]]:
        return "int-quantized", super().scheme()[1]
