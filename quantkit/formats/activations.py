"""Formats for a layer's inputs. Each rounds float32 [..., K] on the fly and returns float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.formats.elements import E4M3
from quantkit.formats.floats import E4M3_MAX, from_e8m0, to_e8m0

MX_BLOCK = 32


def round_int8(x: Tensor) -> Tensor:
    """Symmetric INT8, a scale per token."""
    scale = _token_scale(x, 127)
    return (x / scale).round_().mul_(scale)


def round_fp8(x: Tensor) -> Tensor:
    """E4M3, a scale per token."""
    scale = _token_scale(x, E4M3_MAX)
    return E4M3.round_(x / scale).mul_(scale)


def round_mxfp8(x: Tensor) -> Tensor:
    """E4M3, and per 32 values the smallest power of two under which none of them clips."""
    blocks = F.pad(x, (0, -x.shape[-1] % MX_BLOCK)).unflatten(-1, (-1, MX_BLOCK))
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    scale = from_e8m0(to_e8m0(exponent - 9 + (mantissa > 0.875)))  # 448 = 0.875 * 2**9
    return E4M3.round_(blocks / scale).mul_(scale).flatten(-2)[..., : x.shape[-1]]


def _token_scale(x: Tensor, top: float) -> Tensor:
    return (x.abs().amax(-1, keepdim=True) / top).clamp_min(torch.finfo(torch.float32).tiny)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"int8": round_int8, "fp8": round_fp8, "mxfp8": round_mxfp8}
