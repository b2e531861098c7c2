"""The loops, written once for every format. Each is a function of one pointer, which every thread runs."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from quantkit.cpu.decoders import Column, Decoder
from quantkit.cpu.layout import LINE, RUN, Run
from quantkit.cpu.targets import Target, dot_pairs, to_pairs
from quantkit.cpu.vectors import (
    FLOAT,
    FLOATS,
    INT32,
    INTS,
    LANES,
    Value,
    Variable,
    claim,
    fma,
    keep_order,
    load_floats,
    loop,
    narrow,
    read_words,
)

CHAINS = 4  # sums that are under way at a time, at least: an FMA need not wait for the one before it


class Arguments[T](NamedTuple):
    """64 bits each. The offsets of a strip's fields follow them."""

    taken: T  # strips that threads have claimed so far
    share: T  # strips that a thread claims at a time
    strips: T
    packed: T
    strip_bytes: T
    columns: T
    out: T
    out_stride: T  # in elements
    x: T  # [tokens, columns padded to whole runs]
    tokens: T
    bias: T  # [16 * strips] in the output's type, or null
    residual: T  # like `out`, which it may be, or null
    panels: T  # memory that no thread has claimed so far


@dataclass(frozen=True)
class Loop:
    """All that a loop is compiled for. No size is among it, so a model's layers share their kernels."""

    target: Target
    decoder: Decoder
    fields: tuple[tuple[str, torch.dtype], ...]
    dtype: torch.dtype  # of the output

    def emit(self, address: Value) -> None:
        raise NotImplementedError

    def arguments(self, address: Value) -> tuple[Arguments[Value], list[Value]]:
        count = len(Arguments._fields)
        words = read_words(address, count + len(self.fields))
        return Arguments(*words[:count]), words[count:]

    @contextmanager
    def runs(
        self, args: Arguments[Value], offsets: Sequence[Value], strip: Value
    ) -> Iterator[tuple[Value, Iterator[Column]]]:
        """A loop over a strip, which gives the first column of each run and its columns."""
        start, dtypes = args.packed + strip * args.strip_bytes, dict(self.fields)
        addresses = {name: start + offset for name, offset in zip(dtypes, offsets, strict=True)}
        with loop(args.columns.like(0), _runs(args)) as index:
            yield index * RUN, self.decoder.decode(Run(self.target, dtypes, addresses, args.columns, index))

    def place(self, args: Arguments[Value], row: Value, strip: Value) -> Value:
        """In bytes, within the output."""
        return (row * args.out_stride + strip * LANES) * self.dtype.itemsize

    def store(self, args: Arguments[Value], row: Value, strip: Value, values: Value) -> None:
        (args.out + self.place(args, row, strip)).store(narrow(values, self.dtype))

    def optional(self, address: Value, offset: Value) -> Value:
        """A vector of the output's type from an array, or zeros if there is none."""
        values = Variable(address.constant(FLOATS, 0.0))
        with address.builder.if_then((address.like(0) < address).ir):
            values.set(load_floats(address + offset, self.dtype))
        return values.get()

    def bias(self, args: Arguments[Value], strip: Value) -> Value:
        return self.optional(args.bias, self.place(args, strip.like(0), strip))


@dataclass(frozen=True)
class Expand(Loop):
    """Write the transposed weight."""

    def emit(self, address: Value) -> None:
        args, offsets = self.arguments(address)
        with claim(address, args.share, args.strips) as strip, self.runs(args, offsets, strip) as (first, columns):
            for column, weight in enumerate(_weights(columns)):
                self.store(args, first + column, strip, weight)


@dataclass(frozen=True)
class Multiply(Loop):
    """Write `x @ weight.T + bias + residual` for float32 x. A decoded column serves `tile` tokens from its register."""

    tile: int

    def emit(self, address: Value) -> None:
        args, offsets = self.arguments(address)
        with claim(address, args.share, args.strips) as strip, _tiles(args, self.tile) as tokens:
            rows = [args.x + token * _runs(args) * (4 * RUN) for token in tokens]
            sums = [Variable(address.constant(FLOATS, 0.0)) for _ in tokens]
            with self.runs(args, offsets, strip) as (first, columns):
                self._add_run([row + first * 4 for row in rows], columns, sums)
            # A token may repeat, so every residual is read before any is overwritten.
            bias = self.bias(args, strip)
            starts = [self.optional(args.residual, self.place(args, token, strip)) + bias for token in tokens]
            for token, start, total in zip(tokens, starts, sums, strict=True):
                self.store(args, token, strip, total.get() + start)

    def _add_run(self, rows: Sequence[Value], columns: Iterator[Column], sums: Sequence[Variable]) -> None:
        """A scale multiplies the sum over its columns, not each of them."""
        count = max(1, CHAINS // self.tile)
        for scale, group in itertools.groupby(enumerate(columns), key=lambda column: column[1][1]):
            chains: list[list[Value]] = [[] for _ in rows]
            for column, (level, _) in group:
                for row, parts in zip(rows, chains, strict=True):
                    x = (row + 4 * column).load(FLOAT).broadcast()
                    parts.append(fma(level, x, parts.pop(0)) if len(parts) == count else level * x)
                keep_order(scale.builder)  # or LLVM decodes the whole run first, and spills it
            for total, (part, *others) in zip(sums, chains, strict=True):
                total.set(fma(sum(others, part), scale, total.get()))


@dataclass(frozen=True)
class MultiplyPairs(Loop):
    """Write `x @ weight.T + bias` for many tokens in bfloat16, of which one instruction multiplies two columns.

    A thread decodes a few strips into a panel of its own, [column pairs, strips, 16], that stays in its cache.
    """

    strips: ClassVar[int] = 3
    tile: ClassVar[int] = 8  # tokens: that makes 24 sums, of 32 registers
    unroll: ClassVar[int] = 4

    def emit(self, address: Value) -> None:
        args, offsets = self.arguments(address)
        pairs, step = _runs(args) * (RUN // 2), self.strips * LINE  # bytes of a panel for each pair
        panel = (address + 8 * Arguments._fields.index("panels")).fetch_add(pairs * step)
        with claim(address, args.share, args.strips, self.strips) as start:
            with (
                loop(start.like(0), start.like(self.strips)) as slot,
                self.runs(args, offsets, (start + slot).at_most(args.strips - 1)) as (first, columns),
            ):
                place, weights = panel + first * (step // 2) + slot * LINE, _weights(columns)
                for pair, both in enumerate(zip(weights, weights, strict=True)):
                    (place + pair * step).store(to_pairs(*both))

            strips = [(start + slot).at_most(args.strips - 1) for slot in range(self.strips)]  # the last may repeat
            biases = [self.bias(args, strip) for strip in strips]
            with _tiles(args, self.tile) as tokens:
                sums = [[Variable(bias) for bias in biases] for _ in tokens]
                self._add_up(panel, [args.x + token * pairs * 4 for token in tokens], pairs, sums)
                for token, totals in zip(tokens, sums, strict=True):
                    for strip, total in zip(strips, totals, strict=True):
                        self.store(args, token, strip, total.get())

    def _add_up(self, panel: Value, rows: Sequence[Value], pairs: Value, sums: Sequence[Sequence[Variable]]) -> None:
        with loop(pairs.like(0), pairs, self.unroll) as first:
            place = panel + first * (self.strips * LINE)
            for pair in range(self.unroll):
                weights = [(place + (pair * self.strips + slot) * LINE).load(INTS) for slot in range(self.strips)]
                for row, totals in zip(rows, sums, strict=True):
                    x = (row + first * 4 + pair * 4).load(INT32).broadcast()
                    for weight, total in zip(weights, totals, strict=True):
                        total.set(dot_pairs(weight, x, total.get()))
                keep_order(panel.builder)


@contextmanager
def _tiles(args: Arguments[Value], tile: int) -> Iterator[list[Value]]:
    """A loop over the tokens, `tile` at a time. The last one repeats to fill its tile."""
    with loop(args.tokens.like(0), args.tokens, tile) as start:
        yield [(start + offset).at_most(args.tokens - 1) for offset in range(tile)]


def _weights(columns: Iterator[Column]) -> Iterator[Value]:
    return (level * scale for level, scale in columns)


def _runs(args: Arguments[Value]) -> Value:
    return (args.columns + (RUN - 1)) // RUN
