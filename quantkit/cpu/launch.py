"""Compile a kernel, and run it on torch's own threads."""

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable
from typing import Any, Protocol

import torch
from llvmlite import binding, ir

from quantkit.cpu.targets import Target
from quantkit.cpu.vectors import INT64, Value

Launcher = Callable[[array, int], None]  # runs a kernel with these arguments on so many threads

NAME = "kernel"
_compiling = threading.Lock()
_resident: list[Any] = []  # machine code lives as long as its execution engine


class Kernel(Protocol):
    """A hashable description of `void kernel(int64 *arguments)`."""

    @property
    def target(self) -> Target: ...

    def emit(self, address: Value) -> None: ...


def build(kernel: Kernel) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """The optimised IR, and the machine that it is for."""
    target = kernel.target
    source = ir.Module()
    source.triple = target.triple
    function = ir.Function(source, ir.FunctionType(ir.VoidType(), [INT64]), NAME)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.branch(start := builder.append_basic_block())  # the entry block is left to variables
    builder.position_at_end(start)
    kernel.emit(Value(builder, function.args[0]))
    builder.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)
    module = binding.parse_assembly(str(source), binding.create_context())
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module, machine


@functools.cache
def load(kernel: Kernel) -> Launcher:
    with _compiling:
        _resident.append(engine := binding.create_mcjit_compiler(*build(kernel)))
        engine.finalize_object()
        address = engine.get_function_address(NAME)
    alone, together = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), _openmp()

    def run(arguments: array, threads: int) -> None:
        if threads > 1 and together:
            together(address, arguments.buffer_info()[0], threads, 0)
        else:
            alone(arguments.buffer_info()[0])

    return run


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The call that starts a parallel region in the OpenMP that torch is linked to.

    Its threads spin for a while after each of torch's operators, so a pool of our own would fight them for the cores.
    """
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start
