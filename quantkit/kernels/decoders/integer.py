"""int4 and int8 in registers: a code masked into the mantissa of a large float is that float plus the code."""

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


@gluon.jit
def _centred(codes: Value, BITS: gl.constexpr, HALF: gl.constexpr) -> Value:
    """The low bits of each half of the word, less the middle code, exactly."""
    BASE: gl.constexpr = 0x43004300 if HALF == "bf16" else 0x64006400  # 128 or 1024: a mantissa step is one
    if HALF == "bf16" and BITS == 8:  # seven bits fit the mantissa; the eighth turns the other term's 256 into 128
        return ptx.sub2(ptx.mask_xor(codes, 0x007F007F, BASE), ptx.mask_xor(codes, 0x00800080, 0x43804380), HALF)
    else:
        return ptx.sub2(ptx.mask_xor(codes, (2**BITS - 1) * 0x10001, BASE), BASE + 2 ** (BITS - 1) * 0x10001, HALF)


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    BITS: gl.constexpr = self.format.bits
    SCALES: gl.constexpr = BITS * self.cells
    pairs = ()
    for i in gl.static_range(16):
        pair = _centred(words[BITS * CELL + i * BITS // 16] >> (i * BITS % 16), BITS, HALF)
        if self.format.zero_point:
            zeros = words[SCALES + self.groups + (16 * CELL + i) // self.pairs_in_group // 2]
            zeros = ptx.permute(zeros, zeros, 0x1111 * ((16 * CELL + i) // self.pairs_in_group % 2 * 2 + i % 2))
            pair = ptx.sub2(pair, _centred(zeros, BITS, HALF), HALF)
        if self.groups:
            scale = scales.decode(words[SCALES + (16 * CELL + i) // self.pairs_in_group], self.scale_type, HALF)
            pair = ptx.mul2(pair, ptx.high_twice(scale) if i % 2 else ptx.low_twice(scale), HALF)
        pairs += (pair,)
    return pairs


@dataclass(frozen=True)
class IntegerDecoder(Decoder):
    format: Integer

    decode = _decode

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
