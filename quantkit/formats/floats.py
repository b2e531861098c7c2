"""The small floating-point types that several formats are built from."""

import torch
from torch import Tensor

E4M3_MAX = 448.0
E8M0_BIAS = 127


def to_e4m3(values: Tensor) -> Tensor:
    """Round to E4M3. It has no infinity, so an unclamped cast would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_e8m0(exponent: Tensor) -> Tensor:
    """The byte that stands for 2**exponent. 255 would be NaN."""
    return (exponent + E8M0_BIAS).clamp(0, 254).to(torch.uint8)


def from_e8m0(byte: Tensor) -> Tensor:
    """2**(byte - 127) as float32, exactly."""
    return byte.view(torch.float8_e8m0fnu).float()
