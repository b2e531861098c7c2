"""Tokens as the float32 that the loops read. In a decoding step, torch's calls for this cost as much as a layer."""

import functools
from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.cpu.launch import Launcher, load
from quantkit.cpu.targets import Target
from quantkit.cpu.vectors import (
    DOUBLE,
    FLOAT,
    FLOATS,
    LANES,
    Value,
    Variable,
    fma,
    intrinsic,
    load_floats,
    loop,
    read_words,
)

ZERO = array("f", [0])


@dataclass(frozen=True)
class Widen:
    target: Target
    dtype: torch.dtype
    normed: bool

    def emit(self, address: Value) -> None:
        x, out, tokens, columns, gains, epsilon = read_words(address, 6)
        size, zero = self.dtype.itemsize, x.like(0)
        with loop(zero, tokens * columns, columns) as start:
            if self.normed:
                squares = Variable(x.constant(FLOATS, 0.0))
                with loop(zero, columns, LANES) as column:
                    values = load_floats(x + (start + column) * size, self.dtype)
                    squares.set(fma(values, values, squares.get()))
                mean = squares.get().total() / columns.emit("uitofp", FLOAT)
                root = intrinsic("llvm.sqrt.f32", FLOAT, mean + epsilon.view(DOUBLE).emit("fptrunc", FLOAT))
            with loop(zero, columns, LANES) as column:
                values = load_floats(x + (start + column) * size, self.dtype)
                if self.normed:
                    values = values / root.broadcast() * load_floats(gains + column * size, self.dtype)
                (out + (start + column) * 4).store(values)


def widened(target: Target, x: Tensor, tokens: int, columns: int, norm: tuple[Tensor, float] | None) -> array:
    """`x`, after an RMS norm with these gains and epsilon if they are given. It is contiguous, in whole vectors."""
    out = ZERO * (tokens * columns)
    gains, epsilon = (norm[0].data_ptr(), _bits(norm[1])) if norm else (0, 0)
    arguments = array("q", (x.data_ptr(), out.buffer_info()[0], tokens, columns, gains, epsilon))
    _kernel(target, x.dtype, norm is not None)(arguments, 1)
    return out


@functools.cache
def _kernel(target: Target, dtype: torch.dtype, normed: bool) -> Launcher:
    return load(Widen(target, dtype, normed))


@functools.cache
def _bits(number: float) -> int:
    return array("q", array("d", [number]).tobytes())[0]
