"""The layout that the CPU kernels read: each lane of a vector is one row of the weight.

A *strip* is 16 rows, stored as a few *fields*, such as codes and scales. A field is [items, 16 rows], so one load
brings an item of every row, no sum ever crosses lanes, and a row's parameters are in the lane that needs them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from llvmlite import ir
from torch import Tensor

from quantkit.cpu.targets import Target
from quantkit.cpu.vectors import LANES, Value, vector, widen
from quantkit.formats.packing import pad

RUN = 32  # columns decoded in one turn of a loop: the fewest whose 3-bit codes fill whole words
LINE = 64  # bytes in a cache line
AHEAD = 2048  # bytes of codes that are asked for before they are needed

Fields = dict[str, Tensor]  # each [N, items], of any dtype


class Layout:
    """The place of each field in a strip."""

    def __init__(self, example: Fields) -> None:
        self.dtypes = {name: field.dtype for name, field in example.items()}
        self.sizes = [LANES * field.shape[1] * field.itemsize for field in example.values()]
        self.offsets = [sum(self.sizes[:index]) for index in range(len(self.sizes))]
        self.strip_bytes = sum(self.sizes)

    def pack(self, fields: Fields) -> Tensor:
        """uint8 [strips, bytes]."""
        first = next(iter(fields.values()))
        packed = torch.empty(-(-len(first) // LANES), self.strip_bytes, dtype=torch.uint8, device=first.device)
        for name, place in self._places(packed).items():
            place.copy_(pad(fields[name], LANES, 1).unflatten(0, (-1, LANES)))
        return packed

    def unpack(self, packed: Tensor) -> Fields:
        """The inverse of `pack`, with the rows that fill the last strip."""
        copies = {
            name: place.clone(memory_format=torch.contiguous_format) for name, place in self._places(packed).items()
        }
        return {name: copy.flatten(0, 1) for name, copy in copies.items()}

    def _places(self, packed: Tensor) -> Fields:
        """Each field as a view, [strips, 16, items]."""
        return {
            name: packed.narrow(1, offset, size).view(dtype).unflatten(1, (-1, LANES)).mT
            for (name, dtype), offset, size in zip(self.dtypes.items(), self.offsets, self.sizes, strict=True)
        }


@dataclass(frozen=True)
class Run:
    """A decoder's view of 32 columns of a strip. Its iterators give one vector for each column."""

    target: Target
    dtypes: Mapping[str, torch.dtype]
    addresses: Mapping[str, Value]  # of the strip's fields
    columns: Value  # in the whole strip
    index: Value  # among the strip's runs

    def codes(self, bits: int) -> Iterator[Value]:
        width = 8 * self.dtypes["codes"].itemsize
        count = RUN * bits // width
        for line in range(0, RUN * bits * LANES // 8, LINE):
            (self.addresses["codes"] + self.index * (RUN * bits * LANES // 8) + (line + AHEAD)).prefetch()
        for column in range(RUN):
            item, shift = divmod(column * bits, width)
            if shift < bits:
                word = self._load("codes", self.index * count + item)
            code = word >> shift
            if shift + bits > width:
                code |= self._load("codes", self.index * count + item + 1) << width - shift
            yield code & 2**bits - 1

    def floats(self, name: str, span: int | None, dtype: torch.dtype | None = None) -> Iterator[Value]:
        """A field with an item for each `span` columns, or for the row. `dtype` overrides the field's own."""
        for column in range(RUN):
            if column % (span or RUN) == 0:
                start = (self.index * RUN + column).at_most(self.columns - 1)  # padding has no items of its own
                item = start // span if span else start.like(0)
                value = widen(self._load(name, item), dtype or self.dtypes[name])
            yield value

    def _load(self, name: str, item: Value) -> Value:
        size = self.dtypes[name].itemsize
        return (self.addresses[name] + item * (LANES * size)).load(vector(ir.IntType(8 * size)))
