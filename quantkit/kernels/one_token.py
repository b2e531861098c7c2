"""The narrow loop's shortcut for one token: scale each block's sum instead of each weight.

One token leaves seven of an MMA's eight columns idle. So block b of a step gets column b, with zeros for x in the
others, and the step ends with the blocks' sums side by side. Lane 4g + t then holds those of cell t, and needs four
multiplies where it would have made 64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.decoders import exponents
from quantkit.kernels.ptx import Registers, Value

ZERO_BYTES = 128
# Unscaled bf16 weights are so small that their products would underflow, so x is raised by this power of two.
BOOST = gl.constexpr(60)


@gluon.jit
def prepare(plan: gl.constexpr, row: Value, zeros: Value) -> None:
    """Call this between the arrival of x and the barrier that shares it."""
    ptx.store("shared", zeros + 4 * ptx.thread(), (0,), when=ptx.thread() < 16)
    if plan.half == "bf16":
        for at in range(16 * ptx.thread(), plan.row_bytes, 512 * plan.warps):
            words = ptx.load("shared", row + at, 4)
            ptx.store("shared", row + at, [ptx.mul2(word, ((127 + BOOST) << 7) * 0x10001, "bf16") for word in words])


@gluon.jit
def fragments(plan: gl.constexpr, row: Value, zeros: Value, lane: Value) -> Registers:
    """For ldmatrix: where a lane finds zeros, how much further its block of x is, and which block is its own."""
    nothing = zeros + ((lane >> 3) + 1) % 4 * 16  # never in the same banks as the block
    owns = ()
    for block in gl.static_range(2 * plan.cells):
        owns += (((lane & 7) == block).to(gl.int32),)
    return nothing, row + (lane & 7) * 64 + (lane >> 3) * 16 - nothing, ptx.pin(owns)


@gluon.jit
def load_scales(plan: gl.constexpr, step: Value, lane: Value) -> Value:
    """The word of cell t, from a step's bytes in shared memory."""
    decoder: gl.constexpr = plan.decoder
    cell = lane & (plan.cells - 1)
    offset = cell // decoder.cells * decoder.record_bytes + ((lane >> 2) * decoder.cells + cell % decoder.cells) * 4
    return ptx.load("shared", step + decoder.exponents_offset + offset, 1)[0]


@gluon.jit
def multiply(
    plan: gl.constexpr, totals: Registers, records: Registers, scales: Value, x: Registers, offset: Value
) -> Registers:
    decoder: gl.constexpr = plan.decoder
    nothing, distance, owns = x
    sums = ptx.zeros(4, None)
    for cell in gl.static_range(plan.cells):
        a = decoder.decode_unscaled(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half)
        for block in gl.static_range(2):
            b = ptx.load_matrices(ptx.multiply_add(owns[2 * cell + block], distance + offset, nothing))
            sums = ptx.mma(sums, a[8 * block : 8 * block + 4], b[:2], plan.half)
            sums = ptx.mma(sums, a[8 * block + 4 : 8 * block + 8], b[2:], plan.half)
    first, second = exponents.decode(scales, plan.half)
    first, second = ptx.from_pair(first, plan.half), ptx.from_pair(second, plan.half)
    return (
        totals[0] + sums[0] * first[0],
        totals[1] + sums[1] * second[0],
        totals[2] + sums[2] * first[1],
        totals[3] + sums[3] * second[1],
    )


@gluon.jit
def gather(plan: gl.constexpr, totals: Registers) -> Registers:
    """The blocks' totals added up, as the sums of the first token."""
    rows = (totals[0] + totals[1], totals[2] + totals[3])
    for i in gl.static_range(2):
        rows = [total + ptx.from_lane_xor(total, 1 << i) for total in rows]
    upper, lower = [total * (2.0**-BOOST if plan.half == "bf16" else 1.0) for total in rows]
    return upper, upper, lower, lower
