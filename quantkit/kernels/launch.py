"""Compiling a kernel for a plan and a card, with or without that card at hand."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Self

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}  # PTX's names


@dataclass(frozen=True)
class Card:
    """What launch rules know about a GPU."""

    arch: int  # 90 for sm_90
    processors: int
    kilobytes: int  # of shared memory that a program may have

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties = torch.cuda.get_device_properties(device)
        kilobytes = properties.shared_memory_per_multiprocessor // 1024 - 1  # the driver keeps one
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count, kilobytes)

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before it ends, and copy in bulk."""
        return self.arch >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90


@dataclass(frozen=True)
class _Constants:
    """An object as a kernel sees it: each attribute, however deep, is a compile-time constant."""

    source: Any
    version: str = ""

    def __getattr__(self, name: str) -> Any:
        return _constant(getattr(self.source, name))


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return gl.tuple([_constant(item) for item in value])
    return gl.constexpr(_Constants(value) if is_dataclass(value) else value)


@functools.cache
def _source_digest() -> str:
    """Triton's cache key follows neither a plan's attributes nor PTX templates, so plans carry this too."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def build(
    kernel: Any, plan: Any, card: Card, warps: int, registers: int | None = None, types: Mapping[str, str] = {}
) -> Any:
    """Compile `kernel(..., plan)`. A parameter's type is its annotation unless `types` gives it."""
    signature = {param.name: types.get(param.name, param.annotation_type or "constexpr") for param in kernel.params}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    kind = GluonASTSource if kernel.is_gluon() else ASTSource
    source = kind(kernel, signature, {"plan": _Constants(plan, _source_digest())}, aligned)
    options = {"num_warps": warps, "maxnreg": registers, "launch_pdl": card.overlaps, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", card.arch, 32), options)


def pointer(half: str) -> str:
    """Triton's name for a pointer to this type."""
    return "*bf16" if half == "bf16" else "*fp16"


@functools.cache
def load(plan: Any, device: torch.device) -> Any:
    """The plan's kernel, compiled and loaded on this device."""
    with torch.cuda.device(device):
        kernel = plan.compile()
        kernel[1, 1, 1]  # asking for a launcher loads it
    return kernel


def launch(kernel: Any, programs: int, device: torch.device, *args: Any) -> None:
    """Run a loaded kernel on its device's current stream, skipping Triton's per-call binding of arguments."""
    previous = torch.cuda._exchange_device(device.index)
    try:
        handles = current_stream(device), kernel.function, kernel.packed_metadata
        kernel.run(programs, 1, 1, *handles, None, None, None, *args, None)  # no profiling hooks, and no plan
    finally:
        torch.cuda._maybe_exchange_device(previous)


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
