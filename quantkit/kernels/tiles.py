"""How a tile's sums leave the wide loop: added up where two groups of warps had a share, and stored.

A *corner* is (this warp's strip, the tile's first token, the end of the tokens).
The *factors* are (the address of the tokens' scales, this lane's gains, its bias).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, epilogue, ptx
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def add_groups(plan: gl.constexpr, sums: Registers, memory: Value, is_first: Value) -> Registers:
    """The first of two groups gets the total, through `memory`."""
    THREADS: gl.constexpr = 32 * plan.strips  # in a group
    mine = memory + 16 * (ptx.thread() % THREADS)
    for i in gl.static_range(0, len(sums), 4):
        ptx.store("shared", mine + 4 * THREADS * i, sums[i : i + 4], when=~is_first)
    ptx.sync_threads(1, 32 * plan.warps)
    theirs = ()
    for i in gl.static_range(0, len(sums), 4):
        theirs += ptx.load("shared", mine + 4 * THREADS * i, 4, sums[0].dtype, when=is_first)
    return epilogue.add(sums, theirs)


@gluon.jit
def _pairs(plan: gl.constexpr, sums: Registers, token: Value, tokens: Value, factors: Registers) -> Registers:
    token_scales, gains, shift = factors
    scales = epilogue.load_token_scales(plan, token_scales, token, tokens)
    return epilogue.outputs(sums, gains, scales, shift, plan.half)


@gluon.jit
def store(plan: gl.constexpr, sums: Registers, corner: Registers, factors: Registers, y: Value, strips: Value) -> None:
    """Straight from the registers, in runs of 32 bytes."""
    strip, first, tokens = corner
    lane, end = ptx.thread() & 31, gl.where(strip < strips, tokens, 0)
    for box in gl.static_range(0, 2 * len(sums), plan.box_tokens):
        token = ptx.pin((boxes.start(plan, first + box, tokens) + 2 * (lane & 3),))[0]
        out = y + (strip * 32 + (lane & 28)) + token.to(gl.int64) * strips * 32
        for at in gl.static_range(0, plan.box_tokens, 8):
            pairs = _pairs(plan, sums[(box + at) // 2 : (box + at) // 2 + 4], token + at, tokens, factors)
            for i in gl.static_range(2):
                inside = (at + i >= first + box - token) & (at + i < end - token)
                ptx.store("global", out + i * 32 * strips, (pairs[i],), when=inside)
            out = ptx.pin((out + 256 * strips,))[0]  # or every offset is worked out before the main loop, and spills


@gluon.jit
def stage(plan: gl.constexpr, sums: Registers, corner: Registers, factors: Registers, slot: Value) -> None:
    """Into shared memory, from where whole lines leave while the next tile is multiplied.

    Each four strips are a cell of y, and have a slot.
    """
    _, first, tokens = corner
    warp, lane = ptx.warp_and_lane()
    column = warp % 4 * 32 + (lane & 28)
    for box in gl.static_range(0, plan.tokens, plan.box_tokens):
        row = boxes.start(plan, first + box, tokens) - first + 2 * (lane & 3)
        to = [slot + 128 * (row + i) + (column ^ (row + i & 7) * 16) for i in (0, 1)]
        for at in gl.static_range(0, plan.box_tokens, 8):
            pairs = _pairs(plan, sums[(box + at) // 2 : (box + at) // 2 + 4], first + row + at, tokens, factors)
            for i in gl.static_range(2):
                ptx.store("shared", to[i] + 128 * at, (pairs[i],), when=row + at + i >= box)
    ptx.publish_stores()
