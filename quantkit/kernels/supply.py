"""The wide loop's warps that only copy. Each works out for itself where a piece of work lies."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, channel, ptx
from quantkit.kernels.ptx import Registers, Value

STAGED = gl.constexpr(2)  # the barrier at which a staged tile is handed over


@gluon.jit
def divide(a: Value, b: Value) -> Registers:
    """`divmod`. Exact below 2**21 and much shorter than an integer division. The first copies wait for it."""
    quotient = ((a.to(gl.float32) + 0.5) * ptx.reciprocal(b.to(gl.float32))).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def locate(plan: gl.constexpr, piece: Value, grid: Registers) -> Registers:
    """A piece of work as (first strip, first token, first step, end step)."""
    first_strip, first_token, columns, rows, steps, splits = grid
    tile, part = divide(piece, splits)
    # Four rows of tiles at a time go through the strips together, so that they share the weights in L2.
    band, within = divide(tile, 4 * columns)
    column, row = divide(within, gl.minimum(4, rows - 4 * band))
    begin, end = divide(part * steps, splits)[0], divide((part + 1) * steps, splits)[0]
    return first_strip + column * plan.strips, first_token + (4 * band + row) * plan.tokens, begin, end


@gluon.jit
def strip_address(weight: Registers, strip: Value) -> Value:
    """A warp past the last strip repeats it, since wgmma needs all four."""
    address, strips, strip_bytes = weight
    return address + gl.minimum(strip, strips - 1).to(gl.int64) * strip_bytes


@gluon.jit
def bring_weights(
    plan: gl.constexpr, weight: Registers, place: Registers, memory: Value, cursor: Registers
) -> Registers:
    strip, _, begin, end = place
    for step in range(begin, end):
        barrier = channel.claim(cursor, plan.slot_bytes)
        slot = memory + plan.weights_offset + cursor[1] * plan.slot_bytes
        for i in gl.static_range(plan.strips):
            source = strip_address(weight, strip + i) + step * plan.run_bytes
            ptx.copy_bytes(slot + i * plan.run_bytes, source, plan.run_bytes, barrier, when=ptx.one_lane())
        if step == begin + plan.early_slots - 1:  # weights do not depend on the kernel before
            ptx.wait_for_previous_kernel(True)
        cursor = channel.advance(cursor, plan.slots)
    return cursor


@gluon.jit
def bring_x(plan: gl.constexpr, place: Registers, tokens: Value, memory: Value, cursor: Registers) -> Registers:
    """A box past the last token is left out. Whatever lies in its place only reaches sums that are not stored."""
    SIZE: gl.constexpr = plan.x_slot_bytes // 2
    _, first, begin, end = place
    count = gl.where(first + plan.box_tokens < tokens, 2, 1)
    ptx.wait_for_previous_kernel(True)
    for step in range(begin, end):
        barrier, slot = channel.claim(cursor, count * SIZE), memory + cursor[1] * plan.x_slot_bytes
        for box in gl.static_range(2):
            token, when = boxes.start(plan, first + box * plan.box_tokens, tokens), ptx.one_lane() & (box < count)
            ptx.copy_box(slot + box * SIZE, boxes.x_map(), token, step * plan.x_cells, barrier, when=when)
        cursor = channel.advance(cursor, plan.x_slots)
    if plan.borrowed_bytes:
        channel.claim(cursor, 0)
        cursor = channel.advance(cursor, plan.x_slots)
    return cursor


@gluon.jit
def store_staged(plan: gl.constexpr, place: Registers, memory: Value, cursor: Registers) -> Registers:
    """What lies outside y is dropped."""
    strip, token, _, steps = place
    slot = (cursor[1] + steps) % plan.x_slots
    ptx.sync_threads(STAGED, 32 * plan.warps + 32)
    for cell in gl.static_range(plan.strips // 4):
        for row in gl.static_range(0, plan.tokens, plan.box_tokens):
            source = memory + slot * plan.x_slot_bytes + 128 * (cell * plan.tokens + row)
            ptx.store_box(source, boxes.y_map(), 16 * strip + 64 * cell, token + row, when=ptx.one_lane())
    ptx.wait_for_box_reads()
    channel.release(cursor[0], slot, True, plan.warps)
    return channel.advance((cursor[0], slot, cursor[2]), plan.x_slots)
