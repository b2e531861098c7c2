"""Bringing a few tokens' activations into shared memory, for the narrow loop. A thread keeps to the same columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Value


@gluon.jit
def copy_row(plan: gl.constexpr, destination: Value, source: Value) -> None:
    for start in gl.static_range(0, plan.row_bytes, 512 * plan.warps):
        at = start + 16 * ptx.thread()
        ptx.copy_16_bytes(destination + at, source + at, when=at < plan.row_bytes)


@gluon.jit
def norm_factor(plan: gl.constexpr, squares: Value, epsilon: Value) -> Value:
    """From each warp's sum of squares, in shared memory."""
    total = 0.0
    for warp in gl.static_range(0, plan.warps, 4):
        four = ptx.load("shared", squares + 4 * warp, 4, gl.float32)
        total += (four[0] + four[1]) + (four[2] + four[3])
    return gl.rsqrt(total * (2 / plan.row_bytes) + epsilon)


@gluon.jit
def normalise(plan: gl.constexpr, row: Value, scratch: Value, epsilon: Value) -> None:
    """RMS norm of one token in place. Its gains are in the next row."""
    warp, lane = ptx.warp_and_lane()
    squares = 0.0
    for start in gl.static_range(0, plan.row_bytes, 512 * plan.warps):
        at = start + 16 * ptx.thread()
        squares += ptx.sum_of_squares(ptx.load("shared", row + at, 4, when=at < plan.row_bytes), plan.half)
    ptx.store("shared", scratch + 4 * warp, (ptx.sum_over_lanes(squares, 32),), when=lane == 0)
    ptx.sync_program()
    factor = norm_factor(plan, scratch, epsilon)
    for start in gl.static_range(0, plan.row_bytes, 512 * plan.warps):
        at = start + 16 * ptx.thread()
        inside = at < plan.row_bytes
        words, gains = [ptx.load("shared", row + offset + at, 4, when=inside) for offset in (0, plan.pitch)]
        ptx.store("shared", row + at, ptx.rescale(words, factor, gains, plan.half), when=inside)
