"""The seam between a layer and a device's kernels, and the custom op that torch.compile and autograd see."""

import functools
import importlib.util
import json
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from quantkit.formats import Format, QuantWeight, Shape, get_format


class Engine(Protocol):
    """Kernels for one format, shape and device. They read the weight from one tensor, in a layout of their own."""

    def pack(self, weight: QuantWeight) -> Tensor: ...

    def unpack(self, packed: Tensor) -> QuantWeight: ...

    def dense(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight, [N, K]."""

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`, after the format's rounding of `x`."""


@runtime_checkable
class FusingEngine(Engine, Protocol):
    """One that serves a fused decoding step. Its packed weights, one after another, are those of the layers stacked."""

    stacking_rows: int  # what a layer's outputs must be a multiple of for that

    def fused(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        norm: tuple[Tensor, float] | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor | None:
        """`linear` of x [B, K] and its neighbours in few kernels, or None to leave the neighbours to torch.

        `norm` is the gains and epsilon of an RMS norm before it. `gated` gives `silu(first half) * second half`.
        `residual` is added to in place. All are contiguous and of one dtype.
        """


def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels run there: on an NVIDIA card from Ampere on."""
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(importlib.util.find_spec("triton"))


def describe(format: Format, shape: Shape) -> str:
    """A format and a shape as a string, which a custom op can take and a compiled graph can keep."""
    return json.dumps([format.spec(), shape])


@functools.cache
def find_engine(description: str, device: torch.device) -> Engine | None:
    """The kernels for a layer on this device, or None where it runs in plain torch."""
    spec, (n, k) = json.loads(description)
    if has_kernels(device):
        from quantkit.kernels.engine import CudaEngine

        return CudaEngine(get_format(**spec), (n, k), device)
    if device.type == "cpu":
        from quantkit.cpu import cpu_engine

        return cpu_engine(get_format(**spec), (n, k))
    return None


def engine_of(description: str, packed: Tensor) -> Engine:
    """The engine that laid out `packed`."""
    engine = find_engine(description, packed.device)
    assert engine is not None
    return engine


@torch.library.custom_op("quantkit::linear", mutates_args=())
def linear(x: Tensor, packed: Tensor, bias: Tensor | None, description: str) -> Tensor:
    return engine_of(description, packed).linear(x, packed, bias)


@torch.library.custom_op("quantkit::dense", mutates_args=())
def dense(packed: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return engine_of(description, packed).dense(packed, dtype).contiguous()


@linear.register_fake
def _(x: Tensor, packed: Tensor, bias: Tensor | None, description: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], json.loads(description)[1][0])


@dense.register_fake
def _(packed: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(json.loads(description)[1], dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, str], output: Tensor) -> None:
    _, packed, _, ctx.description = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and the rounding of activations passes gradients straight through."""
    of_x = grad @ dense(ctx.saved_tensors[0], ctx.description, grad.dtype) if ctx.needs_input_grad[0] else None
    of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
    return of_x, None, of_bias, None


linear.register_autograd(_backward, setup_context=_remember)
