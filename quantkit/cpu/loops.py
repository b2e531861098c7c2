"""The two loops, written once for every format. Each is a function of one pointer, which every thread runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from llvmlite import ir

from quantkit.cpu.decoders import Decoder
from quantkit.cpu.layout import RUN, Run
from quantkit.cpu.targets import Target
from quantkit.cpu.vectors import FLOAT, FLOATS, INT64, LANES, Value, Variable, fma, keep_order, loop, narrow, repeat

T = TypeVar("T")


class Arguments(NamedTuple, Generic[T]):
    """64 bits each. The offsets of a strip's fields follow them."""

    taken: T  # strips that threads have claimed so far
    share: T  # strips that a thread claims at a time
    strips: T
    packed: T
    strip_bytes: T
    columns: T
    out: T
    out_stride: T  # in elements
    x: T  # float32 [tokens, columns padded to whole runs]
    tokens: T
    bias: T  # float32 [16 * strips], or null


@dataclass(frozen=True)
class Kernel:
    """All that a loop is compiled for. No size is among it, so a model's layers share their kernels."""

    target: Target
    decoder: Decoder
    fields: tuple[tuple[str, torch.dtype], ...]
    dtype: torch.dtype  # of the output

    def body(self, args: Arguments[Value], strip: Value, addresses: dict[str, Value]) -> None:
        raise NotImplementedError

    def emit(self, builder: ir.IRBuilder, address: Value) -> None:
        """Threads claim strips as they go, so a slow or busy core holds nobody up."""
        count = len(Arguments._fields)
        words = [(address + 8 * index).load(INT64) for index in range(count + len(self.fields))]
        args, offsets = Arguments(*words[:count]), dict(zip(dict(self.fields), words[count:], strict=True))
        with repeat(builder) as leave_unless:
            first = Value(builder, builder.atomic_rmw("add", address.pointer(INT64).ir, args.share.ir, "monotonic"))
            leave_unless(first < args.strips)
            with loop(first, (first + args.share).at_most(args.strips)) as strip:
                start = args.packed + strip * args.strip_bytes
                self.body(args, strip, {name: start + offset for name, offset in offsets.items()})

    @contextmanager
    def runs(self, args: Arguments[Value], addresses: dict[str, Value]) -> Iterator[tuple[Value, Iterator[Value]]]:
        """A loop over a strip, which gives the first column of each run and its weights."""
        with loop(args.columns.like(0), _runs(args)) as index:
            yield index * RUN, self.decoder.decode(Run(self.target, dict(self.fields), addresses, args.columns, index))

    def store(self, args: Arguments[Value], row: Value, strip: Value, values: Value) -> None:
        (args.out + (row * args.out_stride + strip * LANES) * self.dtype.itemsize).store(narrow(values, self.dtype))


@dataclass(frozen=True)
class Expand(Kernel):
    """Write the transposed weight."""

    def body(self, args: Arguments[Value], strip: Value, addresses: dict[str, Value]) -> None:
        with self.runs(args, addresses) as (first, weights):
            for column, weight in enumerate(weights):
                self.store(args, first + column, strip, weight)


@dataclass(frozen=True)
class Multiply(Kernel):
    """Write `x @ weight.T + bias`. A decoded column serves `tile` tokens, and never leaves its register."""

    tile: int

    def body(self, args: Arguments[Value], strip: Value, addresses: dict[str, Value]) -> None:
        zeros = strip.constant(FLOATS, 0.0)
        bias = Variable(zeros)
        with strip.builder.if_then((args.bias.like(0) < args.bias).ir):
            bias.set((args.bias + strip * (4 * LANES)).load(FLOATS))

        chains = self.target.sums // self.tile  # sums for each token: an FMA need not wait for the one before it
        with loop(strip.like(0), args.tokens, self.tile) as start:
            tokens = [(start + offset).at_most(args.tokens - 1) for offset in range(self.tile)]  # the last may repeat
            rows = [args.x + token * _runs(args) * (4 * RUN) for token in tokens]
            sums = [[Variable(zeros) for _ in range(chains)] for _ in tokens]
            with self.runs(args, addresses) as (first, weights):
                inputs = [row + first * 4 for row in rows]
                for column, weight in enumerate(weights):
                    for x, totals in zip(inputs, sums, strict=True):
                        total = totals[column % chains]
                        total.set(fma(weight, (x + 4 * column).load(FLOAT).broadcast(), total.get()))
                    keep_order(strip.builder)  # or LLVM decodes the whole run first, and spills it
            for token, totals in zip(tokens, sums, strict=True):
                self.store(args, token, strip, sum((total.get() for total in totals), bias.get()))


def _runs(args: Arguments[Value]) -> Value:
    return (args.columns + (RUN - 1)) // RUN
