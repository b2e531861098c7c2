"""The narrow loop's shortcuts for one token: scale sums, and not the numbers that go into them.

One token leaves seven of an MMA's eight columns idle. So block b of a step gets column b, with zeros for x in the
others, and the step ends with the blocks' sums side by side. Lane 4g + t then holds those of cell t, and applies their
scales in four multiplies where it would have made 64. Likewise a norm's divisor waits for the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import prologue, ptx
from quantkit.kernels.decoders import exponents
from quantkit.kernels.ptx import Registers, Value

NOTES_BYTES = 128  # in shared memory: 64 of zeros, then each warp's sum of the squares of x
# Unscaled bf16 weights are so small that their products would underflow, so x is raised by this power of two.
BOOST = gl.constexpr(60)


@gluon.jit
def prepare(plan: gl.constexpr, row: Value, notes: Value) -> None:
    """Call this between the arrival of x and the barrier that shares it. A norm's gains are in the next row."""
    BOOSTS: gl.constexpr = plan.defers_scales and plan.half == "bf16"
    warp, lane = ptx.warp_and_lane()
    if plan.defers_scales:
        ptx.store("shared", notes + 4 * lane, (0,), when=ptx.thread() < 16)
    if BOOSTS or plan.defers_norm:
        squares = 0.0
        for start in gl.static_range(0, plan.row_bytes, 512 * plan.warps):
            at = start + 16 * ptx.thread()
            inside = at < plan.row_bytes
            words = ptx.load("shared", row + at, 4, when=inside)
            squares += ptx.sum_of_squares(words, "bf16")
            if plan.defers_norm:
                gains = ptx.load("shared", row + plan.pitch + at, 4, when=inside)
                words = [ptx.mul2(words[i], gains[i], "bf16") for i in (0, 1, 2, 3)]
            if BOOSTS:
                words = [ptx.mul2(word, ((127 + BOOST) << 7) * 0x10001, "bf16") for word in words]
            ptx.store("shared", row + at, words, when=inside)
    if plan.defers_norm:
        ptx.store("shared", notes + 64 + 4 * warp, (ptx.sum_over_lanes(squares, 32),), when=lane == 0)


@gluon.jit
def norm_factor(plan: gl.constexpr, notes: Value, epsilon: Value) -> Value:
    return prologue.norm_factor(plan, notes + 64, epsilon)


@gluon.jit
def fragments(plan: gl.constexpr, row: Value, zeros: Value, lane: Value) -> Registers:
    """For ldmatrix: where a lane finds zeros, how much further its block of x is, and which block is its own."""
    nothing = zeros + ((lane >> 3) + 1) % 4 * 16  # never in the same banks as the block
    owns = ()
    for block in gl.static_range(2 * plan.cells):
        owns += (((lane & 7) == block).to(gl.int32),)
    return nothing, row + (lane & 7) * 64 + (lane >> 3) * 16 - nothing, ptx.pin(owns)


@gluon.jit
def with_own_scales(plan: gl.constexpr, records: Registers, step: Value, lane: Value) -> Registers:
    """The records, with the word of cell t, from the step's bytes in shared memory, as their first word of scales."""
    decoder: gl.constexpr = plan.decoder
    cell = lane & (plan.cells - 1)
    offset = cell // decoder.cells * decoder.record_bytes + ((lane >> 2) * decoder.cells + cell % decoder.cells) * 4
    own = ptx.load("shared", step + decoder.exponents_offset + offset, 1)
    return [words[: decoder.code_words] + own + words[decoder.code_words + 1 :] for words in records]


@gluon.jit
def multiply(plan: gl.constexpr, totals: Registers, records: Registers, x: Registers, offset: Value) -> Registers:
    decoder: gl.constexpr = plan.decoder
    nothing, distance, owns = x
    sums = ptx.zeros(4, None)
    for cell in gl.static_range(plan.cells):
        a = decoder.decode_unscaled(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half)
        for block in gl.static_range(2):
            b = ptx.load_matrices(ptx.multiply_add(owns[2 * cell + block], distance + offset, nothing))
            sums = ptx.mma(sums, a[8 * block : 8 * block + 4], b[:2], plan.half)
            sums = ptx.mma(sums, a[8 * block + 4 : 8 * block + 8], b[2:], plan.half)
    first, second = exponents.decode(records[0][decoder.code_words], plan.half)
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
    rows = (ptx.sum_over_lanes(totals[0] + totals[1], 4), ptx.sum_over_lanes(totals[2] + totals[3], 4))
    upper, lower = [total * (2.0**-BOOST if plan.half == "bf16" else 1.0) for total in rows]
    return upper, upper, lower, lower
