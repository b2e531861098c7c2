"""lut3 in registers: a codebook is eight bytes, so one `prmt` looks up four weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.lut3 import LEVELS, ROWS
from quantkit.formats.packing import pack_bits, pad, unpack_bits
from quantkit.kernels import ptx
from quantkit.kernels.decoders import tables
from quantkit.kernels.decoders.exponents import ExponentDecoder
from quantkit.kernels.layout import STRIP, Field
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def _tables(book: Value, HALF: gl.constexpr) -> Registers:
    """Four entries' low bytes and high bytes as 16-bit floats. The exponent keeps E4M3's bias; the scale mends that.

    A stored entry is `s e0 m2 m1 m0 e3 e2 e1`, so that each of bf16's bytes is one mask away.
    """
    if HALF == "bf16":
        return (book << 1) & 0xF0F0F0F0, book & 0x87878787
    else:
        return (book << 4) & 0x80808080, book & 0x80808080 | (book << 3) & 0x38383838 | (book >> 4) & 0x07070707


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    a, b, c = words[3 * CELL : 3 * CELL + 3]
    low0, high0 = _tables(words[4 * self.cells + 2 * CELL], HALF)
    low1, high1 = _tables(words[4 * self.cells + 2 * CELL + 1], HALF)

    # Three words hold 24 indices in their nibbles' low bits, and the last eight in the nibbles' top bits.
    indices = (a & 0x77777777, b & 0x77777777, c & 0x77777777)
    last = (ptx.subtract(a, indices[0]) >> 3) + (ptx.subtract(b, indices[1]) >> 2) + (ptx.subtract(c, indices[2]) >> 1)
    indices += (last,)

    pairs = ()
    for i in gl.static_range(8):
        four = tables.four_of(indices[i // 2], i % 2)
        pairs += tables.to_pairs(ptx.permute(low0, low1, four), ptx.permute(high0, high1, four))
    return pairs


@dataclass(frozen=True)
class Lut3Decoder(ExponentDecoder):
    decode_unscaled = _decode
    instructions = 72
    bias = 7

    @property
    def fields(self) -> tuple[Field, ...]:
        return Field(3 * self.cells), Field(self.cells, lanes=4), Field(2 * self.cells, lanes=16)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        codes = self.codes_to_lanes(weight.codes).unflatten(3, (-1, 4, 8))  # cell, word, nibble
        nibbles = codes[..., :3, :] | ((codes[..., 3:, :] >> _bit_numbers(codes)) & 1) << 3
        gains, scales = self.split_exponents(weight)
        book = weight.params["codebook"].view(torch.uint8)
        book = pad((book & 0x80 | (book & 0x0F) << 3 | (book >> 4) & 0x07).flatten(1), STRIP // ROWS, 1)
        book = book.view(len(codes), STRIP // ROWS, -1, self.cells * LEVELS).transpose(1, 2)
        return gains, [pack_bits(nibbles, 4), scales, book]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        nibbles = unpack_bits(fields[0].view(torch.uint8), 4).unflatten(3, (-1, 3, 8))
        last = (nibbles >> 3 << _bit_numbers(nibbles)).sum(4, keepdim=True, dtype=torch.uint8)
        codes = self.codes_from_lanes(torch.cat([nibbles & 7, last], 4), shape)
        book = fields[2].view(torch.uint8).transpose(1, 2).reshape(len(nibbles) * STRIP // ROWS, -1, LEVELS)
        book = (book & 0x80 | (book >> 3) & 0x0F | (book & 0x07) << 4)[: -(-shape[0] // ROWS)]
        scale = self.join_exponents(gains, fields[1], shape)
        return QuantWeight(self.format, codes, {"codebook": book.view(torch.float8_e4m3fn), "scale": scale})


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(3, dtype=torch.uint8, device=like.device)[:, None]
