"""int4 and int8 in registers: a code in a float's mantissa is one multiply-add away from its weight."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.floats import scale_type
from quantkit.formats.integer import Integer
from quantkit.kernels import ptx
from quantkit.kernels.decoders import scales
from quantkit.kernels.launch import HALVES
from quantkit.kernels.layout import Decoder, Field
from quantkit.kernels.ptx import Registers, Value

# In bf16 a code is read as a subnormal, so that the offset of the middle code is a power of two and the scale can join
# the multiply-add without a second rounding. The slope makes up for most of the tiny step, and the gain for the rest.
BF16_STEP, BF16_BOOST = 2.0**-133, 2.0**96


@gluon.jit
def _floats(word: Value, BITS: gl.constexpr, FIRST: gl.constexpr, HALF: gl.constexpr) -> Value:
    """The code at bit `FIRST` of each half of the word, left where it lies in its byte."""
    BASE: gl.constexpr = 0 if HALF == "bf16" else 0x64006400  # 1024, where fp16's step is one
    if BITS == 8:
        return ptx.permute(word, BASE, 0x5351 if FIRST else 0x5250)
    else:
        return ptx.mask_xor(word >> (FIRST & 8), (2**BITS - 1 << FIRST % 8) * 0x10001, BASE)


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    BITS: gl.constexpr = self.format.bits
    SCALES: gl.constexpr = BITS * self.cells
    FOLDS: gl.constexpr = HALF == "bf16" and not self.format.zero_point  # the scale into the line
    LINES: gl.constexpr = self.bf16_lines if HALF == "bf16" else self.f16_lines
    pairs = ()
    for i in gl.static_range(16):
        pair = _floats(words[BITS * CELL + i * BITS // 16], BITS, i * BITS % 16, HALF)
        slope, offset = LINES[i * BITS % 8 // 4]
        if self.groups:
            scale = scales.decode(words[SCALES + (16 * CELL + i) // self.pairs_in_group], self.scale_type, HALF)
            scale = ptx.high_twice(scale) if i % 2 else ptx.low_twice(scale)
            if FOLDS:
                slope, offset = ptx.mul2(scale, slope, HALF), ptx.mul2(scale, offset, HALF)
        pair = ptx.fma2(pair, slope, offset, HALF)
        if self.format.zero_point:
            zeros = words[SCALES + self.groups + (16 * CELL + i) // self.pairs_in_group // 2]
            zeros = ptx.permute(zeros, zeros, 0x1111 * ((16 * CELL + i) // self.pairs_in_group % 2 * 2 + i % 2))
            pair = ptx.sub2(pair, ptx.fma2(_floats(zeros, BITS, 0, HALF), *LINES[0], HALF), HALF)
        pairs += (ptx.mul2(pair, scale, HALF) if self.groups and not FOLDS else pair,)
    return pairs


@dataclass(frozen=True)
class IntegerDecoder(Decoder):
    format: Integer

    decode = _decode
    bf16_gain = 1 / (BF16_STEP * BF16_BOOST)

    @property
    def bf16_lines(self) -> tuple[tuple[int, ...], ...]:
        return self._lines(torch.bfloat16, 0, BF16_STEP, BF16_BOOST)

    @property
    def f16_lines(self) -> tuple[tuple[int, ...], ...]:
        return self._lines(torch.float16, 1024, 1, 1)

    def _lines(self, dtype: torch.dtype, base: float, step: float, boost: float) -> tuple[tuple[int, ...], ...]:
        """For a byte's low and high code, the slope and offset that take `_floats` to the code less the middle one."""
        lines = [[boost / place, -boost * (base / place + 2 ** (self.format.bits - 1) * step)] for place in (1, 16)]
        bits = torch.tensor(lines, dtype=dtype, device="cpu").view(torch.uint16).tolist()
        return tuple(tuple(0x10001 * half for half in line) for line in bits)

    @property
    def groups(self) -> int:
        """Scales in a row of a record. A row with only one has it as its gain."""
        size = self.format.group_size
        return max(1, self.width // size) if size else int(self.format.zero_point)

    @property
    def pairs_in_group(self) -> int:
        return 16 * self.cells // self.groups

    @property
    def scale_type(self) -> str:
        return HALVES[scale_type(self.format.scale_dtype)]

    @property
    def fields(self) -> tuple[Field, ...]:
        codes, scale, zero = Field(self.format.bits * self.cells), Field(self.groups, 4), Field(-(-self.groups // 2), 4)
        return (codes, scale, zero)[: 1 + bool(self.groups) + self.format.zero_point]

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        bits, group = self.format.bits, self._group(weight.shape)
        codes = self.pack_pairs(weight.codes, bits)
        if not self.groups:
            return weight.params["scale"][:, 0].float(), [codes]
        gains, scale = scales.split(self, weight.params["scale"], group, weight.shape, bits)
        fields = [codes, scale]
        if self.format.zero_point:  # a byte each, repeated to fill a word
            zero = self.groups_to_lanes(weight.params["zero"], group, weight.shape[1])
            fields.append(zero.expand(-1, -1, -1, max(2, self.groups), -1))
        return gains, fields

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        bits, group, dtype = self.format.bits, self._group(shape), scale_type(self.format.scale_dtype)
        scale = scales.join(self, gains, fields[1], group, shape, dtype) if self.groups else gains[:, None].to(dtype)
        params = {"scale": scale}
        if self.format.zero_point:
            params["zero"] = self.groups_from_lanes(fields[2].view(torch.uint8)[..., : 2 * self.groups], group, shape)
        return QuantWeight(self.format, self.unpack_pairs(fields[0], bits, shape), params)

    def _group(self, shape: Shape) -> int:
        return self.format.group_size or shape[1] + self.width
