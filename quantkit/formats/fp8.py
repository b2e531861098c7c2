"""fp8: E4M3 weights with a scale a row, and E4M3 activations with a scale a token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.base import Params
from quantkit.formats.elements import E4M3
from quantkit.formats.floats import scale_type
from quantkit.formats.scaled import Scaled

RANGES = (1.0, 1.19, 1.41, 1.68)  # floats lose nothing to a wider range, and each of these rounds differently


@dataclass(frozen=True, kw_only=True)
class Fp8(Scaled):
    name = "fp8"
    element = E4M3
    block = None
    packed_dtype = torch.float8_e4m3fn

    activations: str | None = "fp8"
    scale_dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        scale_type(self.scale_dtype)

    @property
    def scale_type(self) -> torch.dtype:
        return scale_type(self.scale_dtype)

    def candidates(self, extreme: Tensor, shared: Params) -> Iterable[Tensor]:
        return ((extreme.abs() * (fraction / E4M3.top)).to(self.scale_type) for fraction in RANGES)

    def scheme(self) -> tuple[str, dict[str, Any]]:
        return "float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}
