"""The loop for many tokens, on Hopper's `wgmma`.

A program takes one tile after another, each of 4 to 16 strips by up to 256 tokens. Each warp decodes its own strip
into the registers of the MMA's left operand, while x streams through a ring that the warps share. Tiles that would
leave processors idle are split along the columns, and the last warp to finish a strip adds its parts in order.
"""

import math
from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import epilogue, ptx, ring, scratch
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import CELL, GAIN_BYTES, Decoder, load_gains
from quantkit.kernels.ptx import Registers, Value

X_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@dataclass(frozen=True)
class Wide(ring.Steps):
    decoder: Decoder
    half: str
    card: Card
    tokens: int  # in a tile
    unroll: int  # records in a step
    warps: int  # and strips in a tile

    reads_once = False  # other tiles want to find these weights in L2

    @property
    def residents(self) -> int:
        """Programs that fit on a processor."""
        return 2 if self.warps == 4 else 1

    @property
    def places(self) -> int:
        return self.residents * self.card.processors

    @property
    def kilobytes(self) -> int:
        return 228 // self.residents - 1

    @property
    def overlaps_steps(self) -> bool:
        """Whether a step may start decoding before the last one's MMA ends. ptxas follows that for two cells only."""
        return self.cells == 2

    @property
    def box_tokens(self) -> int:
        """In one copy of x, which Triton's descriptors want to be a power of two."""
        return self.tokens & -self.tokens

    @property
    def tokens_added(self) -> int:
        """Of a split tile, at a time: as many as leave four parts' sums room in the registers."""
        return math.gcd(self.tokens, 32 if self.warps == 16 else 64)

    @property
    def x_cell_bytes(self) -> int:
        return 2 * CELL * self.tokens

    @property
    def x_step_bytes(self) -> int:
        return self.cells * self.x_cell_bytes

    @property
    def x_stages(self) -> int:
        """Each also has 16 bytes after the ring: a barrier that says it is full, and a count of warps done with it."""
        return min(4, (self.kilobytes * 1024 - 2 * self.warps * self.slot_bytes) // (self.x_step_bytes + 16))

    @property
    def stages(self) -> int:
        """Of the weights' rings. A deeper queue than keeps memory busy only delays the steps that are needed now."""
        free = self.kilobytes * 1024 - self.x_stages * (self.x_step_bytes + 16)
        return min(2 if self.cells >= 4 else 3, free // (self.warps * self.slot_bytes))

    def compile(self) -> Any:
        descriptor = f"tensordesc<fp16[{self.box_tokens}, {CELL}],{X_LAYOUT!r}>"  # copies ignore the type
        registers = min(255, 2**16 // (32 * self.warps * self.residents))
        return build(wide, self, self.card, self.warps, registers, {"x": descriptor})


@gluon.jit
def _x_barrier(plan: gl.constexpr, memory: Value, slot: Value) -> Value:
    return memory + plan.x_stages * plan.x_step_bytes + 16 * slot


@gluon.jit
def _request_x(plan: gl.constexpr, memory: Value, slot: Value, step: Value, token: Value) -> None:
    """Tokens past the last arrive as zeros."""
    barrier, when = _x_barrier(plan, memory, slot), ptx.one_lane()
    ptx.expect_bytes(barrier, plan.x_step_bytes, when=when)
    for cell in gl.static_range(plan.cells):
        for row in gl.static_range(0, plan.tokens, plan.box_tokens):
            to = memory + slot * plan.x_step_bytes + (cell * plan.x_cell_bytes + 128 * row)
            ptx.copy_box(to, ptx.tensor_map("wide"), (step * plan.cells + cell) * 64, token + row, barrier, when=when)


@gluon.jit
def _release_x(plan: gl.constexpr, memory: Value, slot: Value, step: Value, token: Value, lane: Value) -> None:
    """This warp is done with the slot. The last to say so refills it, so no warp waits for another."""
    done = ptx.count_in_shared(_x_barrier(plan, memory, slot) + 8, plan.warps - 1, when=lane == 0)
    if ptx.from_first_lane(done) == plan.warps - 1:
        _request_x(plan, memory, slot, step, token)


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, a: Registers, x: Value) -> Registers:
    # A matrix descriptor: the address in units of 16 bytes, 1024 bytes to the next eight tokens, a 128-byte swizzle.
    b = (x >> 4).to(gl.uint32).to(gl.int64) | 0x4000_0040_0001_0000
    ptx.begin_wgmmas()
    for i in gl.static_range(4):
        sums = ptx.wgmma(sums, a[4 * i : 4 * i + 4], b + 2 * i, plan.decoder.operand or plan.half)
    ptx.commit_wgmmas()
    return sums


@gluon.jit
def _locate(plan: gl.constexpr, work: Value, sizes: Registers, warp: Value) -> Registers:
    """A piece of work as (tile, part, parts, first token to store) and (strip, first token, first step, end step)."""
    strips, steps, tokens, whole, splits = sizes
    tile, part, parts = work, 0, 1
    if work >= whole:
        tile, part, parts = whole + (work - whole) // splits, (work - whole) % splits, splits
    # Four tiles of tokens at a time go through the strips together, so that they share the weights in L2.
    band = 4 * ((strips + plan.warps - 1) // plan.warps)
    height = gl.minimum(4, (tokens + plan.tokens - 1) // plan.tokens - tile // band * 4)
    strip, token = tile % band // height * plan.warps + warp, (tile // band * 4 + tile % band % height) * plan.tokens
    start = gl.maximum(0, gl.minimum(token, tokens - plan.tokens))  # the last tile moves back: copies past x are slow
    return (tile, part, parts, token), (strip, start, part * steps // parts, (part + 1) * steps // parts)


@gluon.jit
def _strip_address(plan: gl.constexpr, weight: Value, sizes: Registers, strip: Value) -> Value:
    """A warp past the last strip repeats it, since wgmma needs all four."""
    return weight + gl.minimum(strip, sizes[0] - 1).to(gl.int64) * (GAIN_BYTES + sizes[1] * plan.step_bytes)


@gluon.jit
def _fill_rings(
    plan: gl.constexpr,
    weight: Value,
    place: Registers,
    memory: Value,
    ends: Registers,
    cursor: Registers,
    FIRST: gl.constexpr,
) -> None:
    """Ask for a piece's first steps. In a kernel's first, x has to wait for the kernel before, and weights do not."""
    _, token, begin, end = place
    slot, _, x_slot, _ = cursor
    warp, lane = ptx.warp_and_lane()
    for stage in gl.static_range(plan.stages):
        ring.request(plan, slot, weight + (GAIN_BYTES + (begin + stage) * plan.step_bytes), lane, begin + stage < end)
        slot = ring.advance(slot, 0, ends, plan.slot_bytes)[0]
        if stage == 0:  # any later, and x would queue behind the weights
            if FIRST:
                ptx.wait_for_previous_kernel(True)
            if warp < gl.minimum(plan.x_stages, end - begin):
                _request_x(plan, memory, (x_slot + warp) % plan.x_stages, begin + warp, token)


@gluon.jit
def _accumulate(
    plan: gl.constexpr, weight: Value, place: Registers, memory: Value, ends: Registers, cursor: Registers, lane: Value
) -> Registers:
    """The sums of one piece, and where the two rings stand after it."""
    decoder: gl.constexpr = plan.decoder
    _, token, begin, end = place
    slot, phase, x_slot, x_phase = cursor
    ahead, previous, left = weight + (GAIN_BYTES + (begin + plan.stages) * plan.step_bytes), -1, end - begin
    sums = ptx.pin(ptx.zeros(plan.tokens // 2, decoder.operand))
    while left > 0:
        records = ring.take(plan, slot, phase, lane)
        ring.release(plan, slot, phase)
        ring.request(plan, slot, ahead, lane, left > plan.stages)
        ptx.wait_for_phase(_x_barrier(plan, memory, x_slot), x_phase)
        if not plan.overlaps_steps:
            ptx.wait_for_wgmmas(0)
        for cell in gl.static_range(plan.cells):
            a = ptx.pin(decoder.decode(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half))
            sums = _multiply(plan, sums, a, memory + x_slot * plan.x_step_bytes + cell * plan.x_cell_bytes)
            if cell < plan.cells - 1 or plan.overlaps_steps:  # the next cell decodes while this one multiplies
                ptx.wait_for_wgmmas(1)
            if cell == 0 and (previous >= 0) & (left >= plan.x_stages):
                _release_x(plan, memory, previous, end - left - 1 + plan.x_stages, token, lane)
        previous, left, ahead = x_slot, left - 1, ahead + plan.step_bytes
        slot, phase = ring.advance(slot, phase, ends, plan.slot_bytes)
        x_slot, x_phase = ring.advance(x_slot, x_phase, (0, plan.x_stages - 1), 1)
    ptx.wait_for_wgmmas(0)
    return epilogue.as_floats(ptx.pin(sums)), (slot, phase, x_slot, x_phase)


@gluon.jit
def _add_parts(partials: Value, parts: Value, SIZE: gl.constexpr, COUNT: gl.constexpr) -> Registers:
    """COUNT of a lane's sums over parts that lie SIZE bytes apart, in order, with four parts in flight."""
    total = ptx.zeros(COUNT, None)
    for first in range(0, parts, 4):
        loaded = ()
        for part in gl.static_range(4):
            for i in gl.static_range(0, COUNT, 4):
                at = partials + ((first + part) * SIZE + 128 * i)
                loaded += ptx.load("global.cg", at, 4, gl.float32, when=first + part < parts)
        for part in gl.static_range(4):
            total = epilogue.add(total, loaded[part * COUNT : (part + 1) * COUNT])
    return total


@gluon.jit
def _store(plan: gl.constexpr, sums: Registers, token: Value, output: Registers) -> None:
    """Sums that start at this lane's `token`."""
    y, strips, first, tokens, token_scales, gains, shift = output
    out = y + token.to(gl.int64) * strips * 32
    for at in gl.static_range(0, 2 * len(sums), 8):
        factors = epilogue.load_token_scales(plan, token_scales, token + at, tokens)
        pairs = epilogue.outputs(sums[at // 2 : at // 2 + 4], gains, factors, shift, plan.half)
        for i in gl.static_range(2):
            ptx.store(
                "global", out + i * 32 * strips, (pairs[i],), when=(at + i >= first - token) & (at + i < tokens - token)
            )
        out = ptx.pin((out + 256 * strips,))[0]  # or every offset is worked out before the main loop, and spills


@gluon.jit
def wide(
    x: Value,
    token_scales: gl.int64,
    weight: gl.int64,
    bias: gl.int64,
    y: gl.int64,
    tokens: gl.int32,
    strips: gl.int32,
    steps: gl.int32,
    whole: gl.int32,
    splits: gl.int32,
    pieces: gl.int32,
    partials: gl.int64,
    counters: gl.int64,
    plan: gl.constexpr,
) -> None:
    """Programs take turns at the pieces of work: `whole` tiles, and then 1 / `splits` of a tile each."""
    PART_BYTES: gl.constexpr = 64 * plan.tokens  # of one warp's sums
    ptx.let_next_kernel_start(True)
    warp, lane = ptx.warp_and_lane()
    memory, sizes = ptx.shared_memory(plan.kilobytes), (strips, steps, tokens, whole, splits)
    when = ptx.one_lane() & (warp < plan.x_stages)
    ptx.prefetch_tensor_map(ptx.tensor_map("wide"), when=when)
    ptx.init_barrier(_x_barrier(plan, memory, warp), 1, when=when)
    ptx.store("shared", _x_barrier(plan, memory, warp) + 8, (0,), when=when)
    ends = ring.create(plan, _x_barrier(plan, memory, plan.x_stages), warp, lane)
    ptx.sync_threads(0, 32 * plan.warps)
    cursor = (ends[0], 0 * warp, 0 * warp, 0 * warp)
    piece, place = _locate(plan, gl.program_id(0), sizes, warp)
    _fill_rings(plan, _strip_address(plan, weight, sizes, place[0]), place, memory, ends, cursor, True)

    for work in range(gl.program_id(0), pieces, gl.num_programs(0)):
        tile, part, parts, first = piece
        strip, token = place[0], place[1] + 2 * (lane & 3)
        mine = _strip_address(plan, weight, sizes, strip)
        gains, shift = (
            load_gains(plan.decoder, mine, lane),
            epilogue.load_bias(bias, gl.minimum(strip, strips - 1), lane),
        )
        sums, cursor = _accumulate(plan, mine, place, memory, ends, cursor, lane)
        if work + gl.num_programs(0) < pieces:  # the next piece's operands arrive while this one is stored
            ptx.sync_threads(0, 32 * plan.warps)
            piece, place = _locate(plan, work + gl.num_programs(0), sizes, warp)
            _fill_rings(plan, _strip_address(plan, weight, sizes, place[0]), place, memory, ends, cursor, False)

        output = (
            y + (strip * 32 + (lane >> 2) * 4),
            strips,
            first,
            gl.where(strip < strips, tokens, 0),
            token_scales,
            gains,
            shift,
        )
        if parts == 1:
            _store(plan, sums, token, output)
        else:
            index = (tile - whole) * plan.warps + warp
            ours = partials + (index * parts * PART_BYTES + 16 * lane)
            for i in gl.static_range(0, len(sums), 4):
                ptx.store("global.cg", ours + (part * PART_BYTES + 128 * i), sums[i : i + 4])
            if scratch.is_last(counters + 4 * index, parts):
                for at in range(0, plan.tokens, plan.tokens_added):
                    _store(
                        plan, _add_parts(ours + 64 * at, parts, PART_BYTES, plan.tokens_added // 2), token + at, output
                    )
