"""How a tile's sums leave the wide loop: added up where several warps had a share, and stored.

A *corner* is (this warp's strip, the tile's first token, the end of the tokens).
The *factors* are (the address of the tokens' scales, this lane's gains, its bias).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, epilogue, ptx, scratch
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def add_groups(plan: gl.constexpr, sums: Registers, memory: Value, group: Value) -> Registers:
    """The first group gets the total, through `memory`."""
    THREADS: gl.constexpr = 32 * plan.strips  # in a group
    SIZE: gl.constexpr = 4 * THREADS * len(sums)
    mine = memory + 16 * (ptx.thread() % THREADS)
    for i in gl.static_range(0, len(sums), 4):
        ptx.store("shared", mine + (group - 1) * SIZE + 4 * THREADS * i, sums[i : i + 4], when=group > 0)
    ptx.sync_threads(1, 32 * plan.warps)
    for other in gl.static_range(plan.groups - 1):
        theirs = ()
        for i in gl.static_range(0, len(sums), 4):
            theirs += ptx.load("shared", mine + (other * SIZE + 4 * THREADS * i), 4, gl.float32, when=group == 0)
        sums = epilogue.add(sums, theirs)
    return sums


@gluon.jit
def _add_parts(plan: gl.constexpr, address: Value, parts: Value) -> Registers:
    """A lane's sums for one box of tokens, in the order of the parts, with four of those in flight."""
    COUNT: gl.constexpr = plan.box_tokens // 2
    total = ptx.zeros(COUNT, None)
    for first in range(0, parts, 4):
        loaded = ()
        for part in gl.static_range(4):
            for i in gl.static_range(0, COUNT, 4):
                at = address + ((first + part) * (64 * plan.tokens) + 128 * i)
                loaded += ptx.load("global.cg", at, 4, gl.float32, when=first + part < parts)
        for part in gl.static_range(4):
            total = epilogue.add(total, loaded[part * COUNT : (part + 1) * COUNT])
    return total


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
def store_part(
    plan: gl.constexpr,
    sums: Registers,
    corner: Registers,
    factors: Registers,
    y: Value,
    strips: Value,
    share: Registers,
) -> None:
    """Leave one part of a strip's sums in global memory. The last warp to do so adds them up and stores them."""
    strip, first, tokens = corner
    partials, counters, index, part, parts = share
    ours = partials + (index * parts * (64 * plan.tokens) + 16 * (ptx.thread() & 31))
    for i in gl.static_range(0, len(sums), 4):
        ptx.store("global.cg", ours + (part * (64 * plan.tokens) + 128 * i), sums[i : i + 4])
    if scratch.is_last(counters + 4 * index, parts):
        for at in range(0, plan.tokens, plan.box_tokens):
            total = _add_parts(plan, ours + 64 * at, parts)
            store(plan, total, (strip, first + at, tokens), factors, y, strips)


@gluon.jit
def stage(plan: gl.constexpr, sums: Registers, corner: Registers, factors: Registers, slot: Value) -> None:
    """Into shared memory, from where whole lines leave while the next tile is multiplied.

    Each four strips are a cell of y.
    """
    _, first, tokens = corner
    warp, lane = ptx.warp_and_lane()
    cell, column = slot + warp // 4 * (128 * plan.tokens), warp % 4 * 32 + (lane & 28)
    for box in gl.static_range(0, plan.tokens, plan.box_tokens):
        row = boxes.start(plan, first + box, tokens) - first + 2 * (lane & 3)
        to = [cell + 128 * (row + i) + (column ^ (row + i & 7) * 16) for i in (0, 1)]
        for at in gl.static_range(0, plan.box_tokens, 8):
            pairs = _pairs(plan, sums[(box + at) // 2 : (box + at) // 2 + 4], first + row + at, tokens, factors)
            for i in gl.static_range(2):
                ptx.store("shared", to[i] + 128 * at, (pairs[i],), when=row + at + i >= box)
    ptx.publish_stores()
