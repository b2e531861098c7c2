"""nf4 in registers: a code's low three bits pick from two tables, and its top bit picks between the results."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.nf4 import NORMAL_FLOAT
from quantkit.formats.packing import pack_bits, unpack_bits
from quantkit.kernels import ptx
from quantkit.kernels.decoders import scales, tables
from quantkit.kernels.layout import CELL, Decoder, Field
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def _look_up(table: Registers, within: Value, between: Value) -> Value:
    return ptx.permute(ptx.permute(table[0], table[1], within), ptx.permute(table[2], table[3], within), between)


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    zero = ptx.hidden_zero()  # or ptxas loads the constants afresh for each prmt
    low, high = [[zero ^ word for word in table] for table in (self.bf16_tables if HALF == "bf16" else self.f16_tables)]
    scale = scales.decode(words[4 * self.cells + CELL], "bf16", HALF)
    pairs = ()
    for i in gl.static_range(8):
        codes = words[4 * CELL + i // 2]
        within = codes & 0x77777777
        between = (ptx.subtract(codes, within) >> 1) + 0x32103210
        within, between = tables.four_of(within, i % 2), tables.four_of(between, i % 2)
        pairs += tables.to_pairs(_look_up(low, within, between), _look_up(high, within, between))
    return scales.apply(pairs, (scale,), HALF)


def _tables(dtype: torch.dtype) -> tuple[tuple[int, ...], ...]:
    data = torch.tensor(NORMAL_FLOAT.values, dtype=dtype, device="cpu").view(torch.uint8)
    return tuple(tuple(data[byte::2].contiguous().view(torch.uint32).tolist()) for byte in range(2))


@dataclass(frozen=True)
class Nf4Decoder(Decoder):
    decode = _decode
    instructions, is_slow = 104, True
    bf16_tables, f16_tables = _tables(torch.bfloat16), _tables(torch.float16)

    @property
    def fields(self) -> tuple[Field, ...]:
        return Field(4 * self.cells), Field(self.cells, lanes=4)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        gains, scale = scales.split(self, weight.params["scale"], CELL, weight.shape, level_bits=0)
        return gains, [pack_bits(self.codes_to_lanes(weight.codes), 4), scale]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        codes = self.codes_from_lanes(unpack_bits(fields[0].view(torch.uint8), 4), shape)
        return QuantWeight(
            self.format, codes, {"scale": scales.join(self, gains, fields[1], CELL, shape, torch.bfloat16)}
        )
