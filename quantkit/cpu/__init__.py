"""CPU kernels: a few loops and a small decoder a format, compiled on first use by llvmlite, Numba's LLVM back end."""

from quantkit.cpu.engine import CpuEngine, cpu_engine

__all__ = ["CpuEngine", "cpu_engine"]
