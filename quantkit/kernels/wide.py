"""The loop for many tokens, on Hopper's `wgmma`.

A program takes one tile after another, each of 4 or 8 strips by up to 256 tokens. Half of its warps multiply: each
decodes a strip into the registers of the MMA's left operand. Of the other half, one brings weights, one brings x and
one stores large tiles. Where tiles are few, more warps share the columns: groups within a program add up in shared
memory, and programs in global memory.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import channel, epilogue, ptx, tiles
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import CELL, Decoder, Steps, load_gains, load_step
from quantkit.kernels.ptx import Registers, Value

BOX_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
NOMINAL_BOX = [8, CELL]  # Triton's types want powers of two, so only its launcher learns the true size
SPARE_REGISTERS = gl.constexpr(32)
CREATED, STAGED = gl.constexpr(0), gl.constexpr(2)  # barriers. `tiles.add_groups` has the one between.


@dataclass(frozen=True)
class Wide(Steps):
    decoder: Decoder
    half: str
    card: Card
    tokens: int  # in a tile
    unroll: int  # records in a warp's step
    strips: int  # in a tile
    groups: int = 1  # of warps. Two take turns at the steps.
    stages_output: bool = False  # through a slot of x. Such a tile is never split.

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return self.groups * self.strips

    @property
    def residents(self) -> int:
        """Programs that fit on a processor."""
        return 2 if self.warps == 4 else 1

    @cached_property
    def places(self) -> int:
        return self.residents * self.card.processors

    @property
    def kilobytes(self) -> int:
        return 228 // self.residents - 1

    @property
    def registers(self) -> int:
        """Of a thread that multiplies, once its twin in the other half has given up all but a few."""
        return 2**16 // (32 * self.warps * self.residents) - SPARE_REGISTERS.value

    @property
    def overlaps_steps(self) -> bool:
        """Whether a step may start decoding before the last one's MMA ends. ptxas follows that for two cells only."""
        return self.cells == 2

    @property
    def mma_tokens(self) -> int:
        """ptxas wants one instruction to fit the 128 registers that a thread has before it takes more."""
        return self.tokens if self.tokens <= 192 else self.tokens // 2

    @cached_property
    def box_tokens(self) -> int:
        """In one copy. x should have at least as many."""
        return self.tokens // 2

    @property
    def run_bytes(self) -> int:
        """Of one strip in a slot: a step for each group."""
        return self.groups * self.step_bytes

    @cached_property
    def slot_bytes(self) -> int:
        return self.strips * self.run_bytes

    @property
    def x_cell_bytes(self) -> int:
        return 2 * CELL * self.tokens

    @property
    def x_slot_bytes(self) -> int:
        return self.groups * self.cells * self.x_cell_bytes

    @property
    def borrowed_bytes(self) -> int:
        """Of a slot of x, which stays empty after each piece for the staged output or the second group's sums."""
        return self.tokens * self.strips * (32 if self.stages_output else 64 * (self.groups - 1))

    @property
    def x_slots(self) -> int:
        return min(4, (self.barriers_offset - 2 * self.slot_bytes) // self.x_slot_bytes)

    @property
    def slots(self) -> int:
        """Of weights. A deeper queue than keeps memory busy only delays the steps that are needed now."""
        return min(2 if self.cells >= 4 else 3, (self.barriers_offset - self.weights_offset) // self.slot_bytes)

    @property
    def weights_offset(self) -> int:
        """Shared memory holds x, the weights, and their barriers."""
        return self.x_slots * self.x_slot_bytes

    @property
    def barriers_offset(self) -> int:
        return 1024 * self.kilobytes - 256

    def compile(self) -> Any:
        descriptor = f"tensordesc<fp16{NOMINAL_BOX},{BOX_LAYOUT!r}>"  # copies ignore the type
        types = {"x": descriptor, "y_boxes": descriptor if self.stages_output else "i32"}
        kernel = build(wide, self, self.card, 2 * self.warps, (self.registers + SPARE_REGISTERS.value) // 2, types)
        for launchers_copy in kernel.metadata.tensordesc_meta:
            launchers_copy["block_size"] = [self.box_tokens, CELL]
        return kernel


@gluon.jit
def _divmod(a: Value, b: Value) -> Registers:
    """Exact below 2**21, in a tenth of the instructions of an integer division. The first copies wait for these."""
    quotient = ((a.to(gl.float32) + 0.5) * ptx.reciprocal(b.to(gl.float32))).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def _locate(plan: gl.constexpr, piece: Value, grid: Registers) -> Registers:
    """A piece of work as (first strip, first token, first step, end step)."""
    first_strip, first_token, columns, rows, steps, splits = grid
    tile, part = _divmod(piece, splits)
    # Four rows of tiles at a time go through the strips together, so that they share the weights in L2.
    band, within = _divmod(tile, 4 * columns)
    column, row = _divmod(within, gl.minimum(4, rows - 4 * band))
    begin, end = _divmod(part * steps, splits)[0], _divmod((part + 1) * steps, splits)[0]
    return first_strip + column * plan.strips, first_token + (4 * band + row) * plan.tokens, begin, end


@gluon.jit
def _strip_address(weight: Registers, strip: Value) -> Value:
    """A warp past the last strip repeats it, since wgmma needs all four."""
    address, strips, strip_bytes = weight
    return address + gl.minimum(strip, strips - 1).to(gl.int64) * strip_bytes


@gluon.jit
def _bring_weights(
    plan: gl.constexpr, weight: Registers, place: Registers, memory: Value, cursor: Registers
) -> Registers:
    strip, _, begin, end = place
    for step in range(begin, end):
        barrier, slot = (
            channel.claim(cursor, plan.slot_bytes),
            memory + plan.weights_offset + cursor[1] * plan.slot_bytes,
        )
        for i in gl.static_range(plan.strips):
            source = _strip_address(weight, strip + i) + step * plan.run_bytes
            ptx.copy_bytes(slot + i * plan.run_bytes, source, plan.run_bytes, barrier, when=ptx.one_lane())
        if step == begin:  # weights do not depend on the kernel before, but x would queue behind any more
            ptx.wait_for_previous_kernel(True)
        cursor = channel.advance(cursor, plan.slots)
    return cursor


@gluon.jit
def _bring_x(plan: gl.constexpr, place: Registers, tokens: Value, memory: Value, cursor: Registers) -> Registers:
    """Boxes past the last token are left out. Whatever lies in their place only reaches sums that are not stored."""
    CELLS: gl.constexpr = plan.groups * plan.cells
    _, first, begin, end = place
    boxes = (gl.minimum(plan.tokens, tokens - first) + plan.box_tokens - 1) // plan.box_tokens
    ptx.wait_for_previous_kernel(True)
    for step in range(begin, end):
        barrier = channel.claim(cursor, boxes * (CELLS * 128 * plan.box_tokens))
        for box in gl.static_range(plan.tokens // plan.box_tokens):
            token, when = tiles.box_start(plan, first + box * plan.box_tokens, tokens), ptx.one_lane() & (box < boxes)
            for cell in gl.static_range(CELLS):
                to = memory + cursor[1] * plan.x_slot_bytes + cell * plan.x_cell_bytes + box * (128 * plan.box_tokens)
                ptx.copy_box(to, ptx.tensor_map("wide", 0), (step * CELLS + cell) * 64, token, barrier, when=when)
        cursor = channel.advance(cursor, plan.x_slots)
    if plan.borrowed_bytes:
        channel.claim(cursor, 0)
        cursor = channel.advance(cursor, plan.x_slots)
    return cursor


@gluon.jit
def _store_staged(plan: gl.constexpr, place: Registers, memory: Value, cursor: Registers) -> Registers:
    """What lies outside y is dropped."""
    strip, token, _, steps = place
    slot = (cursor[1] + steps) % plan.x_slots
    ptx.sync_threads(STAGED, 32 * plan.warps + 32)
    for box in gl.static_range(plan.strips // 4):
        for row in gl.static_range(0, plan.tokens, plan.box_tokens):
            source = memory + slot * plan.x_slot_bytes + (box * plan.x_cell_bytes + 128 * row)
            ptx.store_box(source, ptx.tensor_map("wide", 1), 16 * strip + 64 * box, token + row, when=ptx.one_lane())
    ptx.wait_for_box_reads()
    channel.release(cursor[0], slot, True, plan.warps)
    return channel.advance((cursor[0], slot, cursor[2]), plan.x_slots)


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, a: Registers, x: Value) -> Registers:
    # A matrix descriptor: the address in units of 16 bytes, 1024 bytes to the next eight tokens, a 128-byte swizzle.
    b = (x >> 4).to(gl.uint32).to(gl.int64) | 0x4000_0040_0001_0000
    ptx.begin_wgmmas()
    for i in gl.static_range(4):
        before, sums = sums, ()
        for token in gl.static_range(0, plan.tokens, plan.mma_tokens):
            part = before[token // 2 : (token + plan.mma_tokens) // 2]
            sums += ptx.wgmma(part, a[4 * i : 4 * i + 4], b + (2 * i + 8 * token), plan.decoder.operand or plan.half)
    ptx.commit_wgmmas()
    return sums


@gluon.jit
def _zero_after(plan: gl.constexpr, records: Registers) -> Value:
    """A zero that waits for each load. Those queue behind the MMAs' reads, where a release would overtake them."""
    zero = ptx.pin((ptx.hidden_zero(),))[0]
    for record in gl.static_range(plan.unroll):
        for word in gl.static_range(len(records[record])):
            if plan.decoder.starts_a_load[word]:
                zero &= records[record][word]
    return zero.to(gl.int32)


@gluon.jit
def _accumulate(plan: gl.constexpr, steps: Value, memory: Value, weights: Registers, x: Registers) -> Registers:
    """The sums of one piece, and where the two channels stand after it."""
    decoder: gl.constexpr = plan.decoder
    warp, lane = ptx.warp_and_lane()
    group = warp // plan.strips if plan.groups > 1 else 0
    my_weights = memory + plan.weights_offset + warp % plan.strips * plan.run_bytes + group * plan.step_bytes
    my_x, previous = memory + group * (plan.cells * plan.x_cell_bytes), -1
    sums = ptx.pin(ptx.zeros(plan.tokens // 2, decoder.operand))
    while steps > 0:
        channel.wait(weights)
        records = load_step(plan, my_weights + weights[1] * plan.slot_bytes, lane)
        channel.wait(x)
        if not plan.overlaps_steps:
            ptx.wait_for_wgmmas(0)
        for cell in gl.static_range(plan.cells):
            if cell == plan.overlaps_steps:  # the last step's MMAs have ended
                channel.release(x[0], previous, previous >= 0)
            a = ptx.pin(decoder.decode(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half))
            if cell == 0:
                channel.release(weights[0] + _zero_after(plan, records), weights[1], True)
            sums = _multiply(plan, sums, a, my_x + x[1] * plan.x_slot_bytes + cell * plan.x_cell_bytes)
            if cell < plan.cells - 1 or plan.overlaps_steps:  # the next cell decodes while this one multiplies
                ptx.wait_for_wgmmas(1)
        previous, steps = x[1], steps - 1
        weights, x = channel.advance(weights, plan.slots), channel.advance(x, plan.x_slots)
    ptx.wait_for_wgmmas(0)
    channel.release(x[0], previous, True)
    return epilogue.as_floats(ptx.pin(sums)), weights, x


@gluon.jit
def wide(
    x: Value,
    y_boxes: Value,
    token_scales: gl.int64,
    weight: gl.int64,
    bias: gl.int64,
    y: gl.int64,
    tokens: gl.int32,
    strips: gl.int32,
    strip_bytes: gl.int32,
    steps: gl.int32,
    first_strip: gl.int32,
    first_token: gl.int32,
    columns: gl.int32,
    rows: gl.int32,
    splits: gl.int32,
    partials: gl.int64,
    counters: gl.int64,
    plan: gl.constexpr,
) -> None:
    """A block of y, `rows` by `columns` tiles. Programs take turns at its pieces, each 1 / `splits` of a tile."""
    ptx.let_next_kernel_start(True)
    warp, lane = ptx.warp_and_lane()
    memory, matrix = ptx.shared_memory(plan.kilobytes), (weight, strips, strip_bytes)
    grid = (first_strip, first_token, columns, rows, steps, splits)
    program, pieces, programs = gl.program_id(0), columns * rows * splits, gl.num_programs(0)
    weights, xs = channel.start(memory + plan.barriers_offset), channel.start(memory + plan.barriers_offset + 128)
    if warp >= plan.warps:
        ptx.give_up_registers(SPARE_REGISTERS)
        if warp == plan.warps:
            channel.create(weights, plan.slots, plan.warps)
            ptx.pass_barrier(CREATED, 32 * (plan.warps + 2))
            for piece in range(program, pieces, programs):
                weights = _bring_weights(plan, matrix, _locate(plan, piece, grid), memory, weights)
        elif warp == plan.warps + 1:
            ptx.prefetch_tensor_map(ptx.tensor_map("wide", 0), when=ptx.one_lane())
            channel.create(xs, plan.x_slots, plan.warps)
            ptx.pass_barrier(CREATED, 32 * (plan.warps + 2))
            for piece in range(program, pieces, programs):
                xs = _bring_x(plan, _locate(plan, piece, grid), tokens, memory, xs)
        elif plan.stages_output and warp == plan.warps + 2:
            ptx.prefetch_tensor_map(ptx.tensor_map("wide", 1), when=ptx.one_lane())
            for piece in range(program, pieces, programs):
                xs = _store_staged(plan, _locate(plan, piece, grid), memory, xs)
    else:
        ptx.take_registers(plan.registers)
        ptx.sync_threads(CREATED, 32 * (plan.warps + 2))
        for piece in range(program, pieces, programs):
            strip, first, begin, end = _locate(plan, piece, grid)
            strip += warp % plan.strips
            gains = load_gains(plan.decoder, _strip_address(matrix, strip) + steps * plan.run_bytes, lane)
            ptx.wait_for_previous_kernel(True)
            factors = (token_scales, gains, epilogue.load_bias(bias, gl.minimum(strip, strips - 1), lane))
            sums, weights, xs = _accumulate(plan, end - begin, memory, weights, xs)
            corner, borrowed = (strip, first, tokens), memory + xs[1] * plan.x_slot_bytes
            if plan.borrowed_bytes:
                channel.wait(xs)
            if plan.stages_output:
                tiles.stage(plan, sums, corner, factors, borrowed)
                ptx.pass_barrier(STAGED, 32 * plan.warps + 32)
            else:
                if plan.groups > 1:
                    sums = tiles.add_groups(plan, sums, borrowed, warp >= plan.strips)
                if warp < plan.strips:
                    if splits == 1:
                        tiles.store(plan, sums, corner, factors, y, strips)
                    else:
                        tile, part = _divmod(piece, splits)
                        share = (partials, counters, tile * plan.strips + warp, part, splits)
                        tiles.store_part(plan, sums, corner, factors, y, strips, share)
                if plan.groups > 1:  # only now are its reads sure to have ended
                    channel.release(xs[0], xs[1], True)
            if plan.borrowed_bytes:
                xs = channel.advance(xs, plan.x_slots)
