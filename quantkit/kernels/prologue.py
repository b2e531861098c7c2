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
def normalise(plan: gl.constexpr, rows: Value, gains: Value, scratch: Value, tokens: Value, epsilon: Value) -> None:
    """RMS norm in place."""
    warp, lane = ptx.warp_and_lane()
    for token in range(tokens):
        squares = 0.0
        for at in range(16 * ptx.thread(), plan.row_bytes, 512 * plan.warps):
            squares += ptx.sum_of_squares(ptx.load("shared", rows + token * plan.pitch + at, 4), plan.half)
        for i in gl.static_range(5):
            squares += ptx.from_lane_xor(squares, 1 << i)
        ptx.store("shared", scratch + 4 * (token * plan.warps + warp), (squares,), when=lane == 0)
    ptx.sync_threads(0, 32 * plan.warps)
    for token in range(tokens):
        squares = 0.0
        for i in gl.static_range(0, plan.warps, 4):
            four = ptx.load("shared", scratch + 4 * (token * plan.warps + i), 4, gl.float32)
            squares += (four[0] + four[1]) + (four[2] + four[3])
        factor = gl.rsqrt(squares * (2 / plan.row_bytes) + epsilon)
        for at in range(16 * ptx.thread(), plan.row_bytes, 512 * plan.warps):
            words, gain = ptx.load("shared", rows + token * plan.pitch + at, 4), ptx.load("shared", gains + at, 4)
            ptx.store("shared", rows + token * plan.pitch + at, ptx.rescale(words, factor, gain, plan.half))
