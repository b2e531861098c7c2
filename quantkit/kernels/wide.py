"""The loop for many tokens, on Hopper's `wgmma`.

A program takes one piece after another (`work.py`) of tiles that have 4 to 12 strips and up to 288 tokens. Some of its
warps multiply (`multiply.py`). Of the rest, one brings weights, one brings x and one stores large tiles (`supply.py`).
Where tiles are few, more warps share the columns: groups within a program add up in shared memory (`tiles.py`), and
programs in global memory (`parts.py`).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import boxes, channel, epilogue, multiply, parts, ptx, supply, tiles, work
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import CELL, LINE, STRIP, Decoder, Steps, decode_gains, load_gains
from quantkit.kernels.ptx import Value

REGISTERS = 2**16  # on a processor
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
    groups: int = 1  # of warps, one or two. They take turns at the steps.
    stages_output: bool = False  # through slots of x

    @cached_property
    def warps(self) -> int:
        """Those that multiply."""
        return self.groups * self.strips

    @cached_property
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
    def all_warps(self) -> int:
        return next_power_of_2(self.warps + 3)

    @property
    def registers(self) -> int:
        """Of a thread that multiplies, once the others have given up all but a few."""
        spare = (self.all_warps - self.warps) * SPARE_REGISTERS.value
        return (REGISTERS // (32 * self.residents) - spare) // self.warps

    @cached_property
    def sums_bytes(self) -> int:
        return 4 * STRIP * self.strips * self.tokens

    @property
    def part_bytes(self) -> int:
        return self.sums_bytes + LINE

    @property
    def parts_in_flight(self) -> int:
        """Of a shared tile's sums: as many as the registers hold beside their total."""
        return max(1, min(4, (self.registers - 32) // (self.tokens // 2) - 1))

    @property
    def sums_in_flight(self) -> int:
        """Of a lane's in one part: fewer than all, where even one part would not fit."""
        return min(self.tokens // 2, (self.registers - 40 - self.tokens // 2) // 4 * 4)

    @property
    def overlaps_steps(self) -> bool:
        """Whether a step may start decoding before the last one's MMA ends. ptxas follows that for two cells only."""
        return self.cells == 2

    @property
    def resumes(self) -> bool:
        """Whether a piece starts from its helper's sums. At the end, all programs would read theirs at once.

        That pays for large tiles. Where steps do not overlap, it makes ptxas serialise the MMAs.
        """
        return self.stages_output and self.overlaps_steps

    @property
    def mma_tokens(self) -> int:
        """ptxas wants one instruction to fit the 128 registers that a thread has before it takes more."""
        return self.tokens if self.tokens <= 192 else self.tokens // 2

    @cached_property
    def box_tokens(self) -> int:
        """In one copy, which takes them in eights. x must have at least as many."""
        return self.tokens if self.tokens % 16 else self.tokens // 2

    @property
    def run_bytes(self) -> int:
        """Of one strip in a slot: a step for each group."""
        return self.groups * self.step_bytes

    @cached_property
    def slot_bytes(self) -> int:
        return self.strips * self.run_bytes

    @property
    def x_cells(self) -> int:
        """Of a group, in a slot. Large tiles take x cell by cell, or too few slots would fit."""
        return 1 if self.tokens > 64 else self.cells

    @property
    def x_pitch(self) -> int:
        """For each eight tokens, a slot holds each group's cells."""
        return self.groups * self.x_cells * 8 * 2 * CELL

    @cached_property
    def x_slot_bytes(self) -> int:
        return self.tokens // 8 * self.x_pitch

    @cached_property
    def x_gap(self) -> int:
        """From one of a slot's cells to the next, in x. It is also the number of slots in a step."""
        return self.cells // self.x_cells

    @cached_property
    def x_step_bytes(self) -> int:
        return self.x_gap * self.x_slot_bytes

    @property
    def borrowed_slots(self) -> int:
        """Of x, which stay empty after each piece for the staged output or the other groups' sums."""
        return self.strips // 4 if self.stages_output else int(self.groups > 1)

    @property
    def x_slots(self) -> int:
        return min(4 * self.x_gap, (self.barriers_offset - 2 * self.slot_bytes) // self.x_slot_bytes)

    @property
    def slots(self) -> int:
        """Of weights. A deeper queue than keeps memory busy only delays the steps that are needed now."""
        return min(3 if self.cells >= 4 else 4, (self.barriers_offset - self.weights_offset) // self.slot_bytes)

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
        registers = REGISTERS // (32 * self.all_warps * self.residents)
        kernel = build(wide, self, self.card, self.all_warps, registers, types)
        boxes.set_sizes(kernel, self.box_tokens, self.groups * self.x_cells)
        return kernel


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
    columns: gl.int32,
    rows: gl.int32,
    steps: gl.int32,
    shared: gl.int32,
    share: gl.int32,
    scratch: gl.int64,
    plan: gl.constexpr,
) -> None:
    """y is `rows` by `columns` tiles. `scratch` has room for a part from each program that has a share."""
    warp, lane = ptx.warp_and_lane()
    memory, matrix = ptx.shared_memory(plan.kilobytes), (weight, strips, strip_bytes)
    grid = (columns, rows, steps, shared, share)
    weights, xs = channel.start(memory + plan.barriers_offset), channel.start(memory + plan.barriers_offset + 128)
    if warp >= plan.warps:
        ptx.give_up_registers(SPARE_REGISTERS)
        if warp == plan.warps:
            channel.create(weights, plan.slots, plan.warps)
            ptx.pass_barrier(CREATED, 32 * (plan.warps + 2))
            supply.bring_weights(plan, matrix, grid, memory, weights)
        elif warp == plan.warps + 1:
            ptx.prefetch_tensor_map(boxes.x_map(), when=ptx.one_lane())
            channel.create(xs, plan.x_slots, plan.warps)
            ptx.pass_barrier(CREATED, 32 * (plan.warps + 2))
            supply.bring_x(plan, tokens, grid, memory, xs)
        elif plan.stages_output and warp == plan.warps + 2:
            ptx.prefetch_tensor_map(boxes.y_map(), when=ptx.one_lane())
            supply.store_staged(plan, grid, memory, xs[0])
    else:
        ptx.take_registers(plan.registers)
        piece = work.first(grid)
        ptx.sync_threads(CREATED, 32 * (plan.warps + 2))
        while work.exists(piece, grid):
            _, begin, end, _ = piece
            strip, first = work.corner(plan, piece, grid)
            strip += warp % plan.strips
            gains = load_gains(supply.strip_address(matrix, strip) + steps * plan.run_bytes, lane)
            ptx.wait_for_previous_kernel(True)
            shift = epilogue.load_bias(bias, gl.minimum(strip, strips - 1), lane)
            sums, is_helped = ptx.zeros(plan.tokens // 2, plan.decoder.operand), work.is_helped(piece, grid)
            if plan.resumes and is_helped & work.help_is_early(grid):
                sums = parts.add(plan, sums, scratch, gl.program_id(0) - 1)
                is_helped = False
            sums, weights, xs = multiply.accumulate(plan, sums, end - begin, memory, weights, xs)
            slot, is_first = xs[1], warp < plan.strips
            for _ in gl.static_range(plan.borrowed_slots):
                channel.wait(xs)
                xs = channel.advance(xs, plan.x_slots)
            if plan.groups > 1:
                sums = tiles.add_groups(plan, sums, memory + slot * plan.x_slot_bytes, is_first)
            if is_first & work.ends_tile(piece, grid):
                if is_helped:
                    sums = parts.add(plan, sums, scratch, work.first_helper(piece, grid))
                corner, factors = (strip, first, tokens), (token_scales, decode_gains(plan, gains), shift)
                if plan.stages_output:
                    if work.is_helped(piece, grid):
                        ptx.sync_threads(supply.CAUGHT_UP, 32 * plan.warps + 32)
                    mine = memory + (slot + warp // 4) % plan.x_slots * plan.x_slot_bytes
                    tiles.stage(plan, epilogue.as_floats(sums), corner, factors, mine)
                else:
                    tiles.store(plan, epilogue.as_floats(sums), corner, factors, y, strips)
            elif is_first:
                parts.leave(plan, sums, scratch)
            if plan.stages_output:
                ptx.pass_barrier(supply.STAGED, 32 * plan.warps + 32)
            if plan.groups > 1:  # only now are its reads sure to have ended
                channel.release(xs[0], slot, True)
            piece = work.following(piece, grid)
