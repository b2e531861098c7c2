"""E2M1 and E4M3 in registers: their bits, moved to the foot of a 16-bit float's exponent, are the value made tiny.

That holds for zeros and subnormals too. The scale then makes up for the difference of the two exponent biases.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.kernels import ptx
from quantkit.kernels.decoders import exponents
from quantkit.kernels.layout import Decoder, Field
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def _widen(words: Registers, PAIR: gl.constexpr, BITS: gl.constexpr, HALF: gl.constexpr) -> Value:
    """One of the pairs in `words`, as `Decoder.pack_pairs` lays them out."""
    word = words[PAIR * BITS // 16]
    AT: gl.constexpr = PAIR * BITS % 16
    TO: gl.constexpr = (7 if HALF == "bf16" else 10) - (BITS // 2 - 1)  # the two mantissas' top bits meet
    magnitude = word << (TO - AT) if TO >= AT else word >> (AT - TO)
    sign = (word << (16 - BITS - AT)) & 0x80008000
    return ptx.mask_xor(magnitude, ((2 ** (BITS - 1) - 1) << TO) * 0x10001, sign)


@gluon.jit
def _times_power(pair: Value, BF16: gl.constexpr, F16: gl.constexpr, HALF: gl.constexpr) -> Value:
    return ptx.mul2(pair, ((BF16 + 127) << 7 if HALF == "bf16" else (F16 + 15) << 10) * 0x10001, HALF)


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    scales = self.decode_scales(words[self.bits * self.cells :], CELL, HALF)
    pairs = ()
    for i in gl.static_range(16):
        scale = scales[i * len(scales) // 16]
        pair = _widen(words, 16 * CELL + i, self.bits, HALF)
        pairs += (ptx.mul2(pair, ptx.high_twice(scale) if i % 2 else ptx.low_twice(scale), HALF),)
    return pairs


@dataclass(frozen=True)
class MinifloatDecoder(Decoder):
    """A subclass adds the scales. Its `decode_scales` gives, for each block of a cell, the pair of the rows' scales."""

    decode = _decode

    @property
    def bits(self) -> int:
        return self.format.element.bits

    def _split_codes(self, weight: QuantWeight) -> Tensor:
        return self.pack_pairs(self.format.element.to_bits(weight.codes), self.bits)

    def _weight(self, fields: list[Tensor], shape: Shape, **params: Tensor) -> QuantWeight:
        return QuantWeight(
            self.format, self.format.element.to_ranks(self.unpack_pairs(fields[0], self.bits, shape)), params
        )


@gluon.jit
def _mx_scales(words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    return exponents.decode(words[CELL], HALF)


@dataclass(frozen=True)
class MxDecoder(MinifloatDecoder):
    decode_scales = _mx_scales

    @property
    def fields(self) -> tuple[Field, ...]:
        return Field(self.bits * self.cells), Field(self.cells, lanes=4)

    @property
    def bias(self) -> int:
        return 2 ** (self.bits // 2 - 1) - 1

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        gains, scale = exponents.split(self, weight.params["scale"], weight.shape, self.bias)
        return gains, [self._split_codes(weight), scale]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        return self._weight(fields, shape, scale=exponents.join(self, gains, fields[1], shape, self.bias))


@gluon.jit
def _nvfp4_scales(words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    """Raised as far as either type allows, which leaves the weights 2**8 too small."""
    scales = ()
    for block in gl.static_range(4):
        scales += (_times_power(_times_power(_widen(words, 4 * CELL + block, 8, HALF), 120, 8, HALF), 118, 6, HALF),)
    return scales


@dataclass(frozen=True)
class Nvfp4Decoder(MinifloatDecoder):
    decode_scales = _nvfp4_scales
    gain_divides = True  # a stored reciprocal would not give the same float back

    @property
    def fields(self) -> tuple[Field, ...]:
        return Field(4 * self.cells), Field(2 * self.cells, lanes=4)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        scale = self.groups_to_lanes(weight.params["scale"].view(torch.uint8), self.format.block, weight.shape[1])
        gains = (weight.params["global_scale"] / 2**8).expand(weight.shape[0])
        return gains, [self._split_codes(weight), scale.unflatten(3, (-1, 2)).transpose(4, 5)]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        scale = fields[1].view(torch.uint8).unflatten(3, (-1, 2, 2)).transpose(4, 5)
        scale = self.groups_from_lanes(scale, self.format.block, shape).view(torch.float8_e4m3fn)
        return self._weight(fields, shape, scale=scale, global_scale=gains[:1] * 2**8)


@gluon.jit
def _no_scales(words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    return (gl.to_tensor(0x7B807B80 if HALF == "bf16" else 0x5C005C00),)  # 2**120 or 2**8


@dataclass(frozen=True)
class Fp8Decoder(MinifloatDecoder):
    """For cards without FP8 `wgmma`. The row's scale is its gain."""

    decode_scales = _no_scales

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(8 * self.cells),)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        return weight.params["scale"][:, 0].float(), [self._split_codes(weight)]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        return self._weight(fields, shape, scale=gains[:, None].to(self.format.scale_type))
