"""What differs between processors: how a table in a register is read, and how many registers there are."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import binding, ir

from quantkit.cpu.vectors import FLOATS, INT32, LANES, Value, intrinsic, join, vector

HALF = LANES // 2
SECOND_TABLE = [0] * HALF + [HALF] * HALF  # where each lane's table starts when a vector holds two


@dataclass(frozen=True)
class Target(ABC):
    triple: str
    cpu: str
    features: str

    sums: ClassVar[int]  # vectors that can stay in registers beside a decoder's own

    @property
    def outruns_blas(self) -> bool:
        """Whether the fused loop beats torch's float32 matmul however many tokens there are."""
        return False

    @abstractmethod
    def lookup(self, table: Value, index: Value) -> Value:
        """`table[index]` in each lane."""

    def lookup_halves(self, tables: Value, index: Value) -> Value:
        """Each half of the lanes reads its own half of `tables`."""
        return self.lookup(tables, index | index.like(SECOND_TABLE))


class Avx512(Target):
    sums = 8

    @property
    def outruns_blas(self) -> bool:
        return self.cpu.startswith("znver")  # on Zen 5, torch's MKL reaches half the loop's speed

    def lookup(self, table: Value, index: Value) -> Value:
        return intrinsic("llvm.x86.avx512.permvar.sf.512", FLOATS, table, index)


class Avx2(Target):
    sums = 4

    def lookup(self, table: Value, index: Value) -> Value:
        low, high = (self.lookup_halves(join([half, half]), index) for half in table.split(HALF))
        return low.where(index << 28 < 2**31, high)  # a blend tests the top bit

    def lookup_halves(self, tables: Value, index: Value) -> Value:
        pairs = zip(tables.split(HALF), index.split(HALF), strict=True)
        return join([intrinsic("llvm.x86.avx2.permps", table.ir.type, table, part) for table, part in pairs])


class Neon(Target):
    sums = 2

    def lookup(self, table: Value, index: Value) -> Value:
        return self._read(table, index)

    def lookup_halves(self, tables: Value, index: Value) -> Value:
        return join([self._read(*pair) for pair in zip(tables.split(HALF), index.split(HALF), strict=True)])

    def _read(self, table: Value, index: Value) -> Value:
        """TBL picks bytes from up to four registers, so each lane asks for its float's four."""
        register = vector(ir.IntType(8))
        tables = [part.view(register) for part in table.split(4)]
        name = f"llvm.aarch64.neon.tbl{len(tables)}.v16i8"
        wanted = (index * 0x04040404 + 0x03020100).split(4)
        found = join(
            [intrinsic(name, register, *tables, part.view(register)).view(vector(INT32, 4)) for part in wanted]
        )
        return found.view(table.ir.type)


@functools.cache
def host() -> Target | None:
    """This processor, or None if it has none of these instruction sets."""
    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Neon(triple, "generic", "+neon")
    if not triple.startswith("x86_64"):
        return None
    features = binding.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    return (Avx512 if features.get("avx512f") else Avx2)(triple, binding.get_host_cpu_name(), features.flatten())
