"""Packed matrices between two checkpoints, which may cut the same rows into different layers.

transformers fuses and renames what files hold: each expert's gate and up projections become one tensor, for example.
To learn how, it is given a *tracer* in place of each weight, whose numbers name the weight and its rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantkit.checkpoint.manifest import ORDER, Packed
from quantkit.errors import QuantKitError
from quantkit.formats import QuantWeight
from quantkit.formats.slicing import concatenate, cut, granule

ROW_BITS = 32
TRACER_WIDTH = 2  # a converter may squeeze a dimension of one away


@dataclass(frozen=True)
class Matrix:
    packed: Packed
    tensors: Mapping[str, Tensor]  # as `packed.empty()` has them

    @classmethod
    def of(cls, weight: QuantWeight, order: Tensor | None = None) -> Self:
        """`order` gives the input that each of the weight's columns multiplies."""
        extra = {} if order is None else {ORDER: order.to(torch.int32)}
        return cls(Packed(weight.format, weight.shape, order is not None), weight.pack() | extra)

    def dequantize(self) -> Tensor:
        stored = {name: tensor for name, tensor in self.tensors.items() if name != ORDER}
        dense = QuantWeight.unpack(self.packed.format, stored, self.packed.shape).dequantize()
        return dense[:, self.tensors[ORDER].argsort()] if self.packed.permuted else dense


def tracer(index: int, rows: int) -> Tensor:
    """[rows, TRACER_WIDTH], for the matrix of this index."""
    return (torch.arange(rows)[:, None] + (index << ROW_BITS)).repeat(1, TRACER_WIDTH)


def runs(traced: Tensor) -> Iterator[tuple[int, int, int]]:
    """The index, first row and length of each stretch of one matrix's rows in what became of some tracers."""
    if traced.shape[-1] != TRACER_WIDTH or traced.diff().any():
        raise QuantKitError("transformers rearranges its columns")
    names = traced[..., 0].flatten()
    offsets, lengths = (names - torch.arange(len(names))).unique_consecutive(return_counts=True)
    for name, length in zip((offsets + lengths.cumsum(0) - lengths).tolist(), lengths.tolist(), strict=True):
        yield *divmod(name, 1 << ROW_BITS), length


def assemble(traced: Tensor, matrix_of: Callable[[int], Matrix]) -> Matrix:
    """The matrix that has these rows."""
    stretches = [(matrix_of(index), start, length) for index, start, length in runs(traced)]
    first, rows = stretches[0][0], traced.shape[:-1].numel()
    if len(stretches) == 1 and rows == first.packed.shape[0]:
        return first
    format, width = first.packed.format, first.packed.shape[1]
    _check_alike([matrix.packed for matrix, _, _ in stretches])
    if any(edge % granule(format)[0] for _, *edges in stretches for edge in edges):
        raise QuantKitError(f"its parts must have a multiple of {granule(format)[0]} rows")
    parts = [cut(format, matrix.tensors, (start, 0), (length, width)) for matrix, start, length in stretches]
    return Matrix(Packed(format, (rows, width)), concatenate(format, parts))


def _check_alike(parts: Sequence[Packed]) -> None:
    if any(part.permuted for part in parts):
        raise QuantKitError("it is made of parts whose inputs are each in an order of their own (desc_act)")
    if len({(part.format, part.shape[1]) for part in parts}) > 1:
        raise QuantKitError("it is made of parts that differ in format or width")
