"""The wide loop's warps that only copy. Each goes through the program's pieces at its own pace."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, channel, ptx, work
from quantkit.kernels.ptx import Registers, Value

STAGED = gl.constexpr(2)  # the barrier at which a staged tile is handed over
# A helped piece may be so short that one warp is through it while another still stages the piece before.
# So it is staged only after this barrier.
CAUGHT_UP = gl.constexpr(3)


@gluon.jit
def strip_address(weight: Registers, strip: Value) -> Value:
    """A warp past the last strip repeats it, since wgmma needs all four."""
    address, strips, strip_bytes = weight
    return address + gl.minimum(strip, strips - 1).to(gl.int64) * strip_bytes


@gluon.jit
def bring_weights(plan: gl.constexpr, weight: Registers, grid: Registers, memory: Value, start: Registers) -> None:
    """They need not wait for the kernel before, but x would queue behind them. So the third waits for the first."""
    piece, cursor, asked = work.first(grid), start, 0
    while work.exists(piece, grid):
        strip, _ = work.corner(plan, piece, grid)
        for step in range(piece[1], piece[2]):
            if asked == plan.early_slots:
                ptx.wait_for_previous_kernel(True)
            channel.wait(start, unless=asked != 2)
            barrier = channel.claim(cursor, plan.slot_bytes)
            slot = memory + plan.weights_offset + cursor[1] * plan.slot_bytes
            for i in gl.static_range(plan.strips):
                source = strip_address(weight, strip + i) + work.wrap(step, grid) * plan.run_bytes
                ptx.copy_bytes(slot + i * plan.run_bytes, source, plan.run_bytes, barrier, when=ptx.one_lane())
            cursor, asked = channel.advance(cursor, plan.slots), asked + 1
        piece = work.following(piece, grid)


@gluon.jit
def bring_x(plan: gl.constexpr, tokens: Value, grid: Registers, memory: Value, cursor: Registers) -> None:
    """A box past the last token is left out. Whatever lies in its place only reaches sums that are not stored."""
    BOXES: gl.constexpr = plan.tokens // plan.box_tokens
    SIZE: gl.constexpr = plan.x_slot_bytes // BOXES
    piece = work.first(grid)
    while work.exists(piece, grid):
        _, first = work.corner(plan, piece, grid)
        count = gl.where(first + plan.box_tokens < tokens, BOXES, 1)
        ptx.wait_for_previous_kernel(True)
        ptx.let_next_kernel_start(True)
        for step in range(piece[1], piece[2]):
            for cell in gl.static_range(0, plan.cells, plan.x_cells):
                barrier, slot = channel.claim(cursor, count * SIZE), memory + cursor[1] * plan.x_slot_bytes
                column = 64 * (work.wrap(step, grid) * plan.groups * plan.cells + cell)
                for box in gl.static_range(BOXES):
                    token = boxes.start(plan, first + box * plan.box_tokens, tokens)
                    when = ptx.one_lane() & (box < count)
                    ptx.copy_box(slot + box * SIZE, boxes.x_map(), column, token, barrier, when=when)
                cursor = channel.advance(cursor, plan.x_slots)
        for _ in gl.static_range(plan.borrowed_slots):
            channel.claim(cursor, 0)
            cursor = channel.advance(cursor, plan.x_slots)
        piece = work.following(piece, grid)


@gluon.jit
def store_staged(plan: gl.constexpr, grid: Registers, memory: Value, barriers: Value) -> None:
    """From the slots that follow each piece's x. What lies outside y is dropped."""
    piece, slot = work.first(grid), 0
    while work.exists(piece, grid):
        strip, token = work.corner(plan, piece, grid)
        slot += (piece[2] - piece[1]) * plan.cells
        if work.is_helped(piece, grid):
            ptx.pass_barrier(CAUGHT_UP, 32 * plan.warps + 32)
        ptx.sync_threads(STAGED, 32 * plan.warps + 32)
        when = ptx.one_lane() & work.ends_tile(piece, grid)
        for cell in gl.static_range(plan.borrowed_slots):
            for row in gl.static_range(0, plan.tokens, plan.box_tokens):
                source = memory + (slot + cell) % plan.x_slots * plan.x_slot_bytes + 128 * row
                ptx.store_box(source, boxes.y_map(), 16 * strip + 64 * cell, token + row, when=when)
        ptx.wait_for_box_reads()
        for cell in gl.static_range(plan.borrowed_slots):
            channel.release(barriers, (slot + cell) % plan.x_slots, True, plan.warps)
        piece, slot = work.following(piece, grid), slot + plan.borrowed_slots
