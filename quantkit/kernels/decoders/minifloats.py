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
from quantkit.kernels.decoders import scales
from quantkit.kernels.decoders.exponents import ExponentDecoder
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
def _decode_unscaled(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    pairs = ()
    for i in gl.static_range(16):
        pairs += (_widen(words, 16 * CELL + i, self.bits, HALF),)
    return pairs


@dataclass(frozen=True)
class MinifloatDecoder(Decoder):
    """The codes' field. A subclass adds the scales."""

    @property
    def bits(self) -> int:
        return self.format.element.bits

    def _split_codes(self, weight: QuantWeight) -> Tensor:
        return self.pack_pairs(self.format.element.to_bits(weight.codes), self.bits)

    def _weight(self, fields: list[Tensor], shape: Shape, **params: Tensor) -> QuantWeight:
        return QuantWeight(
            self.format, self.format.element.to_ranks(self.unpack_pairs(fields[0], self.bits, shape)), params
        )


@dataclass(frozen=True)
class MxDecoder(MinifloatDecoder, ExponentDecoder):
    decode_unscaled = _decode_unscaled
    instructions = 80

    @property
    def fields(self) -> tuple[Field, ...]:
        return Field(self.bits * self.cells), Field(self.cells, lanes=4)

    @property
    def bias(self) -> int:
        return 2 ** (self.bits // 2 - 1) - 1

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        gains, scale = self.split_exponents(weight)
        return gains, [self._split_codes(weight), scale]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        return self._weight(fields, shape, scale=self.join_exponents(gains, fields[1], shape))


@gluon.jit
def _decode_nvfp4(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    """The scales are raised as far as either type allows, which leaves the weights 2**8 too small."""
    blocks = [_widen(words[4 * self.cells :], 4 * CELL + block, 8, HALF) for block in (0, 1, 2, 3)]
    blocks = [_times_power(_times_power(scale, 120, 8, HALF), 118, 6, HALF) for scale in blocks]
    return scales.apply(_decode_unscaled(self, words, CELL, HALF), blocks, HALF)


@dataclass(frozen=True)
class Nvfp4Decoder(MinifloatDecoder):
    decode = _decode_nvfp4
    instructions = 100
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
def _decode_fp8(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    return [_times_power(pair, 120, 8, HALF) for pair in _decode_unscaled(self, words, CELL, HALF)]


@dataclass(frozen=True)
class Fp8Decoder(MinifloatDecoder):
    """For cards without FP8 `wgmma`. The row's scale is its gain."""

    decode = _decode_fp8

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(8 * self.cells),)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        return weight.params["scale"][:, 0].float(), [self._split_codes(weight)]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        return self._weight(fields, shape, scale=gains[:, None].to(self.format.scale_type))
