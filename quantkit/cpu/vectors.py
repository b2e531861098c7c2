"""Write LLVM IR as Python expressions. A vector has 16 lanes, and LLVM splits it where registers are narrower."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

LANES = 16
INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
WRITABLE = (torch.float32, torch.bfloat16, torch.float16)  # the types that kernels read and write


def vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


FLOATS, INTS = vector(FLOAT), vector(INT32)


def _operator(integer: str, floating: str | None = None) -> Any:
    def apply(self: "Value", other: "Value | float") -> "Value":
        name = floating if floating and self.ir.type in (FLOAT, FLOATS) else integer
        return self.emit(name, self.like(other).ir)

    return apply


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. Integers are unsigned, and an address is an INT64."""

    builder: ir.IRBuilder
    ir: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __floordiv__, __mod__, __truediv__ = _operator("udiv"), _operator("urem"), _operator("fdiv")
    __and__, __or__, __lshift__, __rshift__ = _operator("and_"), _operator("or_"), _operator("shl"), _operator("lshr")

    def emit(self, instruction: str, *operands: Any) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, *operands))

    def constant(self, kind: ir.Type, value: float | Sequence[float]) -> "Value":
        if isinstance(kind, ir.VectorType) and not isinstance(value, Sequence):
            value = [value] * kind.count
        return Value(self.builder, ir.Constant(kind, value))

    def like(self, other: "Value | float | Sequence[float]") -> "Value":
        return other if isinstance(other, Value) else self.constant(self.ir.type, other)

    def __lt__(self, other: "Value | int") -> "Value":
        return Value(self.builder, self.builder.icmp_unsigned("<", self.ir, self.like(other).ir))

    def where(self, condition: "Value", other: "Value | float") -> "Value":
        return condition.emit("select", self.ir, self.like(other).ir)

    def at_most(self, limit: "Value") -> "Value":
        return self.where(self < limit, limit)

    def view(self, kind: ir.Type) -> "Value":
        return self.emit("bitcast", kind)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes of `self` followed by `other`."""
        return self.emit("shuffle_vector", (other or self).ir, ir.Constant(vector(INT32, len(lanes)), list(lanes)))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.ir.type.count, lanes)]

    def broadcast(self) -> "Value":
        return self.constant(vector(self.ir.type), 0).emit("insert_element", self.ir, INT32(0)).shuffle([0] * LANES)

    def total(self) -> "Value":
        """The sum of the lanes."""
        values = self
        while (count := values.ir.type.count) > 1:
            low, high = values.split(count // 2)
            values = low.emit("fadd", high.ir)
        return values.view(FLOAT)

    def pointer(self, kind: ir.Type) -> "Value":
        return self.emit("inttoptr", kind.as_pointer())

    def load(self, kind: ir.Type) -> "Value":
        return self.pointer(kind).emit("load", "", 1)  # no alignment is promised

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self.pointer(value.ir.type).ir, align=1)

    def fetch_add(self, amount: "Value") -> "Value":
        """Add to the word at this address, which other threads add to as well, and give what it was."""
        return Value(self.builder, self.builder.atomic_rmw("add", self.pointer(INT64).ir, amount.ir, "monotonic"))

    def prefetch(self) -> None:
        """Ask for this address to be read into every cache. Any address is safe."""
        read, keep, data = (self.constant(INT32, flag) for flag in (0, 3, 1))
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self.pointer(INT32), read, keep, data)


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, start: Value) -> None:
        with start.builder.goto_entry_block():  # only there does LLVM turn the slot into a register
            self.slot = Value(start.builder, start.builder.alloca(start.ir.type))
        self.set(start)

    def get(self) -> Value:
        return self.slot.emit("load")

    def set(self, value: Value) -> None:
        value.emit("store", self.slot.ir)


@contextmanager
def loop(start: Value, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    """`for index in range(start, stop, step)`."""
    index = Variable(start)
    with repeat(start.builder) as leave_unless:
        leave_unless(index.get() < stop)
        yield index.get()
        index.set(index.get() + step)


@contextmanager
def repeat(builder: ir.IRBuilder) -> Iterator[Any]:
    """`while True`. It gives a function that breaks unless a condition holds."""
    head, end = builder.append_basic_block(), builder.append_basic_block()

    def leave_unless(condition: Value) -> None:
        builder.cbranch(condition.ir, rest := builder.append_basic_block(), end)
        builder.position_at_end(rest)

    builder.branch(head)
    builder.position_at_end(head)
    yield leave_unless
    builder.branch(head)
    builder.position_at_end(end)


@contextmanager
def claim(counter: Value, share: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    """`range(0, stop, step)` for all threads. They claim a `share` as they go, so a busy core holds nobody up."""
    with repeat(counter.builder) as leave_unless:
        first = counter.fetch_add(share)
        leave_unless(first < stop)
        with loop(first, (first + share).at_most(stop), step) as index:
            yield index


def read_words(address: Value, count: int) -> list[Value]:
    return [(address + 8 * index).load(INT64) for index in range(count)]


def intrinsic(name: str, result: ir.Type, *operands: Value) -> Value:
    builder, signature = operands[0].builder, ir.FunctionType(result, [operand.ir.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder, builder.call(function, [operand.ir for operand in operands]))


def keep_order(builder: ir.IRBuilder) -> None:
    """An empty instruction that LLVM moves no load across."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def fma(a: Value, b: Value, c: Value) -> Value:
    return intrinsic("llvm.fma.v16f32", FLOATS, a, b, c)


def join(parts: Sequence[Value]) -> Value:
    """The inverse of `Value.split`."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.ir.type.count), high)


def widen(bits: Value, dtype: torch.dtype) -> Value:
    """The float32 values of a vector of integers that hold the bits of `dtype`."""
    match dtype:
        case torch.float32:
            return bits.view(FLOATS)
        case torch.bfloat16:
            return (bits.emit("zext", INTS) << 16).view(FLOATS)
        case torch.float16:
            return bits.view(vector(ir.HalfType())).emit("fpext", FLOATS)
        case torch.float8_e4m3fn:  # by way of float16, whose subnormals, unlike float32's, cost no time
            return widen(bits.emit("sext", vector(INT16)) << 7 & 0xBFFF, torch.float16) * 2.0**8
        case torch.float8_e8m0fnu:  # 2**-127 is subnormal
            exponent = bits.emit("zext", INTS) << 23
            return exponent.like(1 << 22).where(exponent < 1, exponent).view(FLOATS)
        case _:  # an unsigned code
            return bits.emit("zext", INTS).emit("sitofp", FLOATS)


def load_floats(address: Value, dtype: torch.dtype) -> Value:
    return widen(address.load(vector(ir.IntType(8 * dtype.itemsize))), dtype)


def narrow(values: Value, dtype: torch.dtype) -> Value:
    """Round float32 values to the nearest of `dtype`, ties to even."""
    if dtype == torch.bfloat16:
        bits = values.view(INTS)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).where((bits & 0x7FFFFFFF) < 0x7F800001, 0x7FC0)  # or NaN
        return rounded.emit("trunc", vector(INT16))
    return values.emit("fptrunc", vector(ir.HalfType())) if dtype == torch.float16 else values
