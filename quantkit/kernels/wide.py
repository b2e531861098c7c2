"""The loop for many tokens, on Hopper's `wgmma`.

A program takes one tile after another, each of 4 to 16 strips by up to 256 tokens. Half of its warps multiply: each
decodes a strip into the registers of the MMA's left operand. Of the other half, one brings weights, one brings x and
one stores large tiles. Where tiles are few, more warps share the columns: groups within a program add up in shared
memory, and programs in global memory.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, channel, epilogue, ptx, supply, tiles
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import CELL, Decoder, Steps, load_gains, load_step
from quantkit.kernels.ptx import Registers, Value

SPARE_REGISTERS = gl.constexpr(32)
CREATED = gl.constexpr(0)  # the barrier after which the channels may be used


@dataclass(frozen=True)
class Wide(Steps):
    decoder: Decoder
    half: str
    card: Card
    tokens: int  # in a tile
    unroll: int  # records in a warp's step
    strips: int  # in a tile
    groups: int = 1  # of warps. They take turns at the steps.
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
    def x_cells(self) -> int:
        """In a slot, which holds them in turn for each eight tokens."""
        return self.groups * self.cells

    @property
    def x_slot_bytes(self) -> int:
        return self.x_cells * self.tokens * 2 * CELL

    @property
    def borrowed_bytes(self) -> int:
        """Of a slot of x, which stays empty after each piece for the staged output or the other groups' sums."""
        return self.tokens * self.strips * (32 if self.stages_output else 64 * (self.groups - 1))

    @property
    def x_slots(self) -> int:
        return min(4, (self.barriers_offset - 2 * self.slot_bytes) // self.x_slot_bytes)

    @property
    def slots(self) -> int:
        """Of weights. A deeper queue than keeps memory busy only delays the steps that are needed now."""
        return min(2 if self.cells >= 4 else 3, (self.barriers_offset - self.weights_offset) // self.slot_bytes)

    @property
    def early_slots(self) -> int:
        """Of weights, asked for before x can be. x would queue behind any more."""
        return 2 if self.slot_bytes < 18_000 else 1

    @property
    def weights_offset(self) -> int:
        """Shared memory holds x, the weights, and their barriers."""
        return self.x_slots * self.x_slot_bytes

    @property
    def barriers_offset(self) -> int:
        return 1024 * self.kilobytes - 256

    def compile(self) -> Any:
        types = {"x": boxes.X_TYPE, "y_boxes": boxes.Y_TYPE if self.stages_output else "i32"}
        kernel = build(wide, self, self.card, 2 * self.warps, (self.registers + SPARE_REGISTERS.value) // 2, types)
        boxes.set_sizes(kernel, self.box_tokens, self.x_cells)
        return kernel


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, a: Registers, x: Value) -> Registers:
    # A matrix descriptor: the address in units of 16 bytes, the same to the next eight tokens, a 128-byte swizzle.
    b = (x >> 4).to(gl.uint32).to(gl.int64) | (0x4000_0000_0001_0000 + (64 * plan.x_cells << 32))
    OPERAND: gl.constexpr = plan.decoder.operand or plan.half
    ptx.begin_wgmmas()
    for i in gl.static_range(4):
        before, sums = sums, ()
        for token in gl.static_range(0, plan.tokens, plan.mma_tokens):
            part = before[token // 2 : (token + plan.mma_tokens) // 2]
            sums += ptx.wgmma(part, a[4 * i : 4 * i + 4], b + (2 * i + 8 * token * plan.x_cells), OPERAND)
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
    my_x, previous = memory + group * (1024 * plan.cells), -1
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
            sums = _multiply(plan, sums, a, my_x + x[1] * plan.x_slot_bytes + 1024 * cell)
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
                weights = supply.bring_weights(plan, matrix, supply.locate(plan, piece, grid), memory, weights)
        elif warp == plan.warps + 1:
            ptx.prefetch_tensor_map(boxes.x_map(), when=ptx.one_lane())
            channel.create(xs, plan.x_slots, plan.warps)
            ptx.pass_barrier(CREATED, 32 * (plan.warps + 2))
            for piece in range(program, pieces, programs):
                xs = supply.bring_x(plan, supply.locate(plan, piece, grid), tokens, memory, xs)
        elif plan.stages_output and warp == plan.warps + 2:
            ptx.prefetch_tensor_map(boxes.y_map(), when=ptx.one_lane())
            for piece in range(program, pieces, programs):
                xs = supply.store_staged(plan, supply.locate(plan, piece, grid), memory, xs)
    else:
        ptx.take_registers(plan.registers)
        ptx.sync_threads(CREATED, 32 * (plan.warps + 2))
        for piece in range(program, pieces, programs):
            strip, first, begin, end = supply.locate(plan, piece, grid)
            strip += warp % plan.strips
            gains = load_gains(plan.decoder, supply.strip_address(matrix, strip) + steps * plan.run_bytes, lane)
            ptx.wait_for_previous_kernel(True)
            factors = (token_scales, gains, epilogue.load_bias(bias, gl.minimum(strip, strips - 1), lane))
            sums, weights, xs = _accumulate(plan, end - begin, memory, weights, xs)
            corner, borrowed = (strip, first, tokens), memory + xs[1] * plan.x_slot_bytes
            if plan.borrowed_bytes:
                channel.wait(xs)
            if plan.stages_output:
                tiles.stage(plan, sums, corner, factors, borrowed)
                ptx.pass_barrier(supply.STAGED, 32 * plan.warps + 32)
            else:
                if plan.groups > 1:
                    sums = tiles.add_groups(plan, sums, borrowed, warp // plan.strips)
                if warp < plan.strips:
                    if splits == 1:
                        tiles.store(plan, sums, corner, factors, y, strips)
                    else:
                        tile, part = supply.divide(piece, splits)
                        share = (partials, counters, tile * plan.strips + warp, part, splits)
                        tiles.store_part(plan, sums, corner, factors, y, strips, share)
                if plan.groups > 1:  # only now are its reads sure to have ended
                    channel.release(xs[0], xs[1], True)
            if plan.borrowed_bytes:
                xs = channel.advance(xs, plan.x_slots)
