"""The layout that the kernels read: what a thread loads is what it feeds the tensor core.

A *strip* is 16 rows, the height of one MMA. It is stored as its *records*, and then a float32 gain for each row,
which multiplies that row's sums. A record holds one or two *cells* of 64 columns, as *fields* of 32-bit words:
codes, scales, codebooks. Lane 4g + t of a warp owns rows 2g and 2g + 1, and of each eight columns 2t and 2t + 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.formats import QuantWeight, Shape
from quantkit.formats.packing import pack_bits, pad, unpack_bits
from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value

STRIP, CELL = 16, 64
LINE = 128  # bytes. Copies that begin and end within lines of the cache read memory up to 6% slower.


class Field(NamedTuple):
    words: int  # that a lane loads from each record
    lanes: int = 1  # neighbours that load the same ones


class Load(NamedTuple):
    """Up to 16 bytes of a field for each lane, stored so that a warp reads them contiguously."""

    offset: int
    words: int
    lanes: int


@dataclass(frozen=True)
class Decoder(ABC):
    """A format's place in the layout: `split` and `join` on the host, and `decode` on the device.

    `decode(self, words, CELL, HALF)` takes a lane's words of one record, field after field, and returns its weights
    in that cell as 16 pairs of type `HALF`: for each eight columns, the upper row's pair and then the lower row's.
    """

    format: Any
    cells: int  # in a record

    decode: ClassVar[Any]
    gain_divides: ClassVar[bool] = False
    bf16_gain: ClassVar[float] = 1.0  # what weights decoded to bf16 fall short by
    instructions: ClassVar[int] = 40  # to decode a cell, roughly. With more, tiles of many tokens pay sooner.
    is_slow: ClassVar[bool] = False  # decoding takes longer than reading

    @property
    def operand(self) -> str | None:
        """PTX's name for what `decode` returns, if that is not `HALF`."""
        return None

    @property
    @abstractmethod
    def fields(self) -> tuple[Field, ...]: ...

    @abstractmethod
    def split(self, weight: QuantWeight) -> tuple[Tensor, list[Tensor]]:
        """The gains [N], and each field as [strips, records, 32 / lanes, ...] of any dtype."""

    @abstractmethod
    def join(self, gains: Tensor, fields: list[Tensor], shape: Shape) -> QuantWeight:
        """The inverse of `split`. Each field is int32 [strips, records, 32 / lanes, words]."""

    @property
    def width(self) -> int:
        """Columns in a record."""
        return self.cells * CELL

    @property
    def inputs(self) -> int:
        """Of the layer, in a record."""
        return self.width * (2 if self.operand else 1)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        loads, offset = [], 0
        for field in self.fields:
            for words in _vectors(field.words):
                loads.append(Load(offset, words, field.lanes))
                offset += 4 * words * 32 // field.lanes
        return tuple(loads)

    @property
    def starts_a_load(self) -> tuple[bool, ...]:
        """For each of a lane's words."""
        return tuple(word == 0 for load in self.loads for word in range(load.words))

    @cached_property
    def record_bytes(self) -> int:
        return sum(4 * field.words * 32 // field.lanes for field in self.fields)

    @cached_property
    def is_quick(self) -> bool:
        """Against the time that reading takes, which under four bits a weight is short."""
        return not self.is_slow and self.record_bytes >= 512 * self.cells

    def strip_bytes(self, records: int) -> int:
        """Whole lines, where the padding is under 1%."""
        size = records * self.record_bytes + 4 * STRIP
        return size + -size % LINE if size > 100 * LINE else size

    def pack(self, weight: QuantWeight) -> Tensor:
        """int32 [strips, words]. Layers of one format and width can be concatenated."""
        gains, fields = self.split(weight)
        vectors = []
        for field, values in zip(self.fields, fields, strict=True):
            words = values.contiguous().flatten().view(torch.int32).view(*values.shape[:3], field.words)
            vectors += [vector.flatten(2) for vector in words.split(_vectors(field.words), 3)]
        gains = pad(gains[None], 1, STRIP).reshape(-1, STRIP).contiguous().view(torch.int32)
        records = torch.cat(vectors, 2)
        return pad(torch.cat([records.flatten(1), gains], 1), 1, self.strip_bytes(records.shape[1]) // 4)

    def unpack(self, packed: Tensor, shape: Shape) -> QuantWeight:
        end = -(-shape[1] // self.inputs) * self.record_bytes // 4
        records = packed[:, :end].unflatten(1, (-1, self.record_bytes // 4))
        vectors = (
            records.narrow(2, load.offset // 4, load.words * 32 // load.lanes).unflatten(2, (-1, load.words))
            for load in self.loads
        )
        fields = [torch.cat([next(vectors) for _ in _vectors(field.words)], 3) for field in self.fields]
        return self.join(packed[:, end : end + STRIP].flatten().view(torch.float32)[: shape[0]], fields, shape)

    def codes_to_lanes(self, codes: Tensor) -> Tensor:
        """[N, K] -> [strips, records, 32 lanes, 32 * cells], in the order in which `decode` returns them."""
        codes = pad(codes, STRIP, self.width)
        codes = codes.reshape(
            len(codes) // STRIP, 8, 2, -1, self.width // 8, 4, 2
        )  # strip, g, row, record, eight, t, column
        return codes.permute(0, 3, 1, 5, 4, 2, 6).reshape(len(codes), -1, 32, self.width // 2)

    def codes_from_lanes(self, codes: Tensor, shape: Shape) -> Tensor:
        codes = codes.reshape(len(codes), -1, 8, 4, self.width // 8, 2, 2).permute(0, 2, 5, 1, 4, 3, 6)
        return codes.reshape(len(codes) * STRIP, -1)[: shape[0], : shape[1]]

    def pack_pairs(self, codes: Tensor, bits: int) -> Tensor:
        """[N, K] -> a field in which the two codes of a pair lie 16 bits apart, so that one mask takes both."""
        return pack_bits(self.codes_to_lanes(codes).unflatten(3, (-1, 16 // bits, 2)).transpose(4, 5).flatten(3), bits)

    def unpack_pairs(self, words: Tensor, bits: int, shape: Shape) -> Tensor:
        codes = unpack_bits(words.view(torch.uint8), bits).unflatten(3, (-1, 2, 16 // bits))
        return self.codes_from_lanes(codes.transpose(4, 5), shape)

    def groups_to_lanes(self, values: Tensor, group: int, columns: int) -> Tensor:
        """[N, K / group] -> [strips, records, 8 quads, groups in a record, 2 rows]. A wider group is repeated."""
        starts = torch.arange(0, columns, min(group, self.width), device=values.device)
        per_record = max(1, self.width // group)
        values = pad(values[:, starts // group], STRIP, per_record)
        return values.reshape(len(values) // STRIP, 8, 2, -1, per_record).permute(0, 3, 1, 4, 2)

    def groups_from_lanes(self, values: Tensor, group: int, shape: Shape) -> Tensor:
        values = values.reshape(*values.shape[:3], -1, 2).permute(0, 2, 4, 1, 3).reshape(len(values) * STRIP, -1)
        return values[: shape[0], torch.arange(0, shape[1], group, device=values.device) // min(group, self.width)]


class Steps:
    """The sizes of a step: the records that a warp takes at a time."""

    decoder: Decoder
    unroll: Any  # their number

    @cached_property
    def cells(self) -> int:
        return self.unroll * self.decoder.cells

    @property
    def step_bytes(self) -> int:
        return self.unroll * self.decoder.record_bytes


def _vectors(words: int) -> list[int]:
    return [4] * (words // 4) + [size for size in (2, 1) if words & size]


@gluon.jit
def load_record(
    decoder: gl.constexpr, SPACE: gl.constexpr, address: Value, lane: Value, when: Value = None
) -> Registers:
    words = ()
    for i in gl.static_range(len(decoder.loads)):
        offset, size, lanes = decoder.loads[i]
        at = address + lane // lanes * (4 * size) + offset
        words += ptx.load(SPACE, at, decoder.loads[i][1], when=when, zeroed=False)
    return words


@gluon.jit
def load_step(plan: gl.constexpr, address: Value, lane: Value, when: Value = None) -> Registers:
    """A lane's words of each record, from shared memory."""
    records = ()
    for record in gl.static_range(plan.unroll):
        records += (load_record(plan.decoder, "shared", address + record * plan.decoder.record_bytes, lane, when),)
    return records


@gluon.jit
def zero_after(plan: gl.constexpr, records: Registers) -> Value:
    """A zero that waits for each of a step's loads. Added to a barrier's address, it keeps an arrival behind them."""
    zero = ptx.pin((ptx.hidden_zero(),))[0]
    for record in gl.static_range(plan.unroll):
        for word in gl.static_range(len(records[record])):
            if plan.decoder.starts_a_load[word]:
                zero &= records[record][word]
    return zero.to(gl.int32)


@gluon.jit
def load_gains(end_of_records: Value, lane: Value) -> Registers:
    return ptx.load("global.nc", end_of_records + (lane >> 2) * 8, 2, gl.float32)


@gluon.jit
def decode_gains(plan: gl.constexpr, gains: Registers) -> Registers:
    """Apart from loading them, so that a loop between the two need not wait for the load."""
    FACTOR: gl.constexpr = plan.decoder.bf16_gain if plan.half == "bf16" else 1.0
    return [FACTOR / gain if plan.decoder.gain_divides else FACTOR * gain for gain in ptx.pin(gains)]
