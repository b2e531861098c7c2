"""16-bit group scales in registers: one word holds a group's two, for a lane's two rows.

Each row's scales are moved by a power of two until its weights near the top of fp16's range, and the row's gain
undoes that. So weights neither lose precision nor overflow, whichever 16-bit type the activations have.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import Shape
from quantkit.kernels import ptx
from quantkit.kernels.layout import Decoder
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def decode(word: Value, STORED: gl.constexpr, HALF: gl.constexpr) -> Value:
    if STORED != HALF:
        upper, lower = ptx.from_pair(word, STORED)
        word = ptx.to_pair(upper, lower, HALF)
    return word


@gluon.jit
def apply(pairs: Registers, scales: Registers, HALF: gl.constexpr) -> Registers:
    """A cell's 16 pairs times its scales, which are, for each of its blocks, the pair of the two rows'."""
    scaled = ()
    for i in gl.static_range(16):
        scale = scales[i * len(scales) // 16]
        scaled += (ptx.mul2(pairs[i], ptx.high_twice(scale) if i % 2 else ptx.low_twice(scale), HALF),)
    return scaled


def split(decoder: Decoder, scale: Tensor, group: int, shape: Shape, level_bits: int) -> tuple[Tensor, Tensor]:
    """The gains and the field of `scale`, [N, K / group], which multiplies levels below 2**level_bits."""
    exponent = scale.float().abs().amax(1, keepdim=True).frexp().exponent
    most = 0 if scale.dtype == torch.float16 else 80  # lowering an fp16 scale could lose its last bits
    gains = (((exponent + level_bits - 15).clamp(-126, most) + 127) << 23).view(torch.float32)
    return gains[:, 0], decoder.groups_to_lanes((scale / gains).to(scale.dtype), group, shape[1])


def join(decoder: Decoder, gains: Tensor, words: Tensor, group: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    return (decoder.groups_from_lanes(words.view(dtype), group, shape) * gains[:, None]).to(dtype)
