"""E8M0 scales in registers: one word holds a cell's four, for two rows by two blocks.

Each row's largest is stored as 254, and the row's gain makes up the difference. So a scale is large enough to mend the
exponent of a small float that was widened by shifting alone: with exponent bias e, a value v under a stored byte b
decodes to v * 2**(b - 254 + e), which fits bf16 and fp16 alike.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.floats import from_e8m0
from quantkit.kernels import ptx
from quantkit.kernels.decoders import scales
from quantkit.kernels.layout import Decoder
from quantkit.kernels.ptx import Registers, Value

TOP, BLOCK = 254, 32


@gluon.jit
def decode(word: Value, HALF: gl.constexpr) -> Registers:
    """For each block, the pair of its rows' scales."""
    first, second = word & 0x7F807F80, ptx.permute(word, word, 0x2103) & 0x7F807F80
    if HALF == "f16":  # five bits of exponent: a scale 2**30 below its row's largest becomes zero
        first = (ptx.max2(first, 0x70007000, "bf16") << 3) & 0x7C007C00
        second = (ptx.max2(second, 0x70007000, "bf16") << 3) & 0x7C007C00
    return first, second


@gluon.jit
def _decode_scaled(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    word = words[self.code_words + CELL]
    return scales.apply(self.decode_unscaled(self, words, CELL, HALF), decode(word, HALF), HALF)


@dataclass(frozen=True)
class ExponentDecoder(Decoder):
    """The first field is the codes and the second these scales. `decode_unscaled` is `decode` without them."""

    decode = _decode_scaled
    decode_unscaled: ClassVar[Any]

    @property
    @abstractmethod
    def bias(self) -> int:
        """Of the values' exponent."""

    @property
    def code_words(self) -> int:
        return self.fields[0].words

    @property
    def exponents_offset(self) -> int:
        return 4 * 32 * self.code_words

    def split_exponents(self, weight: QuantWeight) -> tuple[Tensor, Tensor]:
        """The gains and the field."""
        scale = weight.params["scale"]
        top = scale.amax(1, keepdim=True).clamp_min(self.bias + 1)  # keeps the gain a normal number
        data = self.groups_to_lanes(scale + (TOP - top), BLOCK, weight.shape[1]).unflatten(
            3, (-1, 2)
        )  # cell, block, row
        words = data.flip(4).transpose(4, 5).flatten(3).contiguous().view(torch.int32)
        # Rotated by one bit, the first block's bytes lie where a pair of bf16 has its exponents.
        return from_e8m0(top[:, 0] - self.bias), (words >> 1) & 0x7FFFFFFF | words << 31

    def join_exponents(self, gains: Tensor, words: Tensor, shape: Shape) -> Tensor:
        top = (gains.view(torch.int32) >> 23).to(torch.uint8) + self.bias
        data = (words << 1 | (words >> 31) & 1).view(torch.uint8).unflatten(3, (-1, 2, 2)).transpose(4, 5).flip(4)
        return self.groups_from_lanes(data, BLOCK, shape) - (TOP - top[:, None])
