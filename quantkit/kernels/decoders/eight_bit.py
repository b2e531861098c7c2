"""Weights that 8-bit tensor cores take as they are.

Two neighbouring bytes lie in an 8-bit MMA's registers just where one 16-bit float lies in a 16-bit MMA's. So the
layout and the loops serve unchanged, with each of their columns standing for two.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.packing import pad
from quantkit.kernels import ptx
from quantkit.kernels.layout import Decoder, Field
from quantkit.kernels.ptx import Registers


@gluon.jit
def _decode(self: gl.constexpr, words: Registers, CELL: gl.constexpr, HALF: gl.constexpr) -> Registers:
    """A true copy, or the next load would go straight into the registers that an MMA is still reading."""
    zero = ptx.pin((ptx.hidden_zero(),))[0]
    return [word ^ zero for word in words[16 * CELL : 16 * CELL + 16]]


@dataclass(frozen=True)
class EightBitDecoder(Decoder):
    """For a format whose stored tensors are the tensor core's bytes and a scale a row."""

    decode = _decode

    @property
    def operand(self) -> str:
        return {"int8": "s8", "fp8": "e4m3"}[self.format.activations]

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(16 * self.cells),)

    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        tensors = weight.pack()
        pairs = pad(tensors["weight_packed"].view(torch.uint8), 1, 2).view(torch.int16)
        return tensors["weight_scale"][:, 0].float(), [self.codes_to_lanes(pairs)]

    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        stored = self.format.empty(shape)
        data = (
            self.codes_from_lanes(fields[0].view(torch.int16), shape).contiguous().view(stored["weight_packed"].dtype)
        )
        tensors = {
            "weight_packed": data[:, : shape[1]],
            "weight_scale": gains[:, None].to(stored["weight_scale"].dtype),
        }
        return QuantWeight.unpack(self.format, tensors, shape)
