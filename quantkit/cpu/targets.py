"""What differs between processors: how a table in a register is read, and how many registers there are."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from llvmlite import binding, ir

from quantkit.cpu.vectors import FLOATS, INT16, INT32, INTS, LANES, Value, intrinsic, join, vector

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

    @functools.cached_property
    def multiplies_pairs(self) -> bool:
        """Whether `dot_pairs` is there, and is the fastest way to multiply bfloat16."""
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

    @functools.cached_property
    def multiplies_pairs(self) -> bool:
        return {"+avx512bf16", "+amx-bf16"} & set(self.features.split(",")) == {"+avx512bf16"}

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


class _Bfloat(ir.Type):
    """LLVM has this type, and llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


PAIRS = vector(_Bfloat(), 2 * LANES)


def to_pairs(even: Value, odd: Value) -> Value:
    """Round two vectors to bfloat16, and put one of each in a lane's word. For AVX-512 BF16."""
    halves = intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, odd, even).view(vector(INT16, 2 * LANES))
    return halves.shuffle([lane + half for lane in range(LANES) for half in (0, LANES)]).view(INTS)


def dot_pairs(a: Value, b: Value, sums: Value) -> Value:
    """Add both of each lane's products to its float32 sum. For AVX-512 BF16."""
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a.view(PAIRS), b.view(PAIRS))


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
    if features.get("avx512f") and torch.backends.cpu.get_cpu_capability() != "AVX2":  # as ATEN_CPU_CAPABILITY may say
        return Avx512(triple, binding.get_host_cpu_name(), features.flatten())
    return Avx2(triple, "haswell", "")
