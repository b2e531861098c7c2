"""The small floating-point types that several formats are built from."""

import torch
from torch import Tensor

from quantkit.errors import QuantKitError

E4M3_MAX = 448.0
E8M0_BIAS = 127
SCALE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def scale_type(name: str) -> torch.dtype:
    """The dtype that the option `scale_dtype` names."""
    if name not in tuple(SCALE_DTYPES):
        raise QuantKitError(f"scale_dtype must be one of {', '.join(SCALE_DTYPES)}, not {name!r}")
    return SCALE_DTYPES[name]


def to_e4m3(values: Tensor) -> Tensor:
    """Round to E4M3. It has no infinity, so an unclamped cast would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_e8m0(exponent: Tensor) -> Tensor:
    """The byte that stands for 2**exponent. 255 would be NaN."""
    return (exponent + E8M0_BIAS).clamp(0, 254).to(torch.uint8)


def from_e8m0(byte: Tensor) -> Tensor:
    """2**(byte - 127) as float32, exactly."""
    return byte.view(torch.float8_e8m0fnu).float()
