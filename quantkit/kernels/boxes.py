"""The wide loop's tensor maps, with which one instruction copies a *box*: a tile's tokens, or half of them.

In shared memory, a token has 128 bytes of each cell, whose 16-byte runs are swizzled by the token.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from quantkit.kernels import ptx
from quantkit.kernels.layout import CELL
from quantkit.kernels.ptx import Value

# Triton's types want powers of two, so only its launcher learns a box's true size. Copies ignore the element type.
X_KIND, Y_KIND = (
    (box, gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(box)))
    for box in ([1, 1, 8, CELL], [8, CELL])
)
X_TYPE, Y_TYPE = (f"tensordesc<fp16{box},{layout!r}>" for box, layout in (X_KIND, Y_KIND))


def set_sizes(kernel: Any, tokens: int, cells: int) -> None:
    """Of a compiled kernel whose first parameters are x's map and perhaps y's."""
    for known, box in zip(
        kernel.metadata.tensordesc_meta, ([tokens // 8, cells, 8, CELL], [tokens, CELL]), strict=False
    ):
        known["block_size"] = box


def of_x(x: Tensor, tokens: int, width: int, gap: int) -> TensorDescriptor:
    """As [eights of tokens, cells `gap` apart, tokens, columns]. A box starts anywhere; the first two extend it."""
    sizes, strides = [tokens, width // (gap * CELL), tokens, width], [8 * width, gap * CELL, width, 1]
    return TensorDescriptor(x, sizes, strides, *X_KIND)


def of_y(y: Tensor, tokens: int, width: int) -> TensorDescriptor:
    return TensorDescriptor(y, [tokens, width], [width, 1], *Y_KIND)


@gluon.jit
def x_map() -> Value:
    return ptx.parameter_address("wide", 0)


@gluon.jit
def y_map() -> Value:
    return ptx.parameter_address("wide", 9)  # after x's map, its four sizes and its four strides


@gluon.jit
def start(plan: gl.constexpr, token: Value, tokens: Value) -> Value:
    """Where the box meant for `token` onwards starts. The last moves back, so as to stay within x."""
    return gl.maximum(0, gl.minimum(token, tokens - plan.box_tokens))
