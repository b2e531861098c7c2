"""The loop for many tokens, on Hopper's `wgmma`.

A program owns a tile of 4 to 16 strips by up to 256 tokens. Each warp decodes its own strip into the registers of the
MMA's left operand, while x streams through a ring that the warps share. Tiles that would leave processors idle are
split along the columns, and the last warp to finish a strip adds its parts in order.
"""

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
class Wide:
    decoder: Decoder
    half: str
    card: Card
    tokens: int  # in a tile
    unroll: int  # records in a step
    warps: int  # and strips in a tile

    @property
    def residents(self) -> int:
        """Programs that fit on a processor."""
        return 2 if self.warps * max(self.tokens, 64) <= 512 else 1

    @property
    def kilobytes(self) -> int:
        return 228 // self.residents - 1

    @property
    def step_bytes(self) -> int:
        return self.unroll * self.decoder.record_bytes

    @property
    def slot_bytes(self) -> int:
        return ring.slot_bytes(self.step_bytes)

    @property
    def cells(self) -> int:
        """In a step."""
        return self.unroll * self.decoder.cells

    @property
    def overlaps_steps(self) -> bool:
        """Whether a step's last MMA may run on into the next step, as the others do into the next cell's decoding.

        ptxas follows that for two cells only, and not if the next step loads straight into the MMA's registers.
        """
        return self.cells == 2 and self.decoder.operand is None

    @property
    def box_tokens(self) -> int:
        """In one copy of x, which Triton's descriptors want to be a power of two."""
        return self.tokens & -self.tokens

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
        return build(wide, self, self.card, self.warps, registers, x=descriptor)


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
def _load_part(parts: Value, part: Value, COUNT: gl.constexpr, when: Value) -> Registers:
    values = ()
    for i in gl.static_range(0, COUNT, 4):
        values += ptx.load("global.cg", parts + 128 * (part * COUNT + i), 4, gl.float32, when=when)
    return [gl.where(when, value, 0.0) for value in values]


@gluon.jit
def _add_parts(sums: Registers, parts: Value, counter: Value, part: Value, splits: Value) -> Registers:
    """Whether this warp was the last to finish its strip and, if so, the total."""
    COUNT: gl.constexpr = len(sums)
    TOGETHER: gl.constexpr = max(1, 32 // COUNT)  # parts in flight
    for i in gl.static_range(0, COUNT, 4):
        ptx.store("global.cg", parts + 128 * (part * COUNT + i), sums[i : i + 4])
    last = scratch.is_last(counter, splits)
    if last:
        if splits == 2:  # two add up the same in either order
            sums = epilogue.add(sums, _load_part(parts, 1 - part, COUNT, last))
        else:
            sums = ptx.zeros(COUNT, None)
            for first in range(0, splits, TOGETHER):
                loaded = ()
                for i in gl.static_range(TOGETHER):
                    loaded += (_load_part(parts, first + i, COUNT, last if i == 0 else first + i < splits),)
                for i in gl.static_range(TOGETHER):
                    sums = epilogue.add(sums, loaded[i])
    return last, sums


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
    parts: gl.int64,
    counters: gl.int64,
    plan: gl.constexpr,
) -> None:
    """The first `whole` programs take a tile each, and the others 1 / `splits` of one."""
    decoder: gl.constexpr = plan.decoder
    ptx.let_next_kernel_start(True)
    warp, lane = ptx.warp_and_lane()
    tile, part = gl.program_id(0), 0
    if tile < whole:
        splits = 1
    else:
        tile, part = whole + (tile - whole) // splits, (tile - whole) % splits
    begin, end = part * steps // splits, (part + 1) * steps // splits
    across = (strips + plan.warps - 1) // plan.warps
    strip, token = tile % across * plan.warps + warp, tile // across * plan.tokens

    memory = ptx.shared_memory(plan.kilobytes)
    ends = ring.create(plan, _x_barrier(plan, memory, plan.x_stages), warp, lane)
    # A warp past the last strip repeats it, since wgmma needs all four.
    weight += gl.minimum(strip, strips - 1).to(gl.int64) * (GAIN_BYTES + steps * plan.step_bytes)
    ahead = weight + (GAIN_BYTES + begin * plan.step_bytes)
    ring.request(plan, ends[0], ahead, lane, begin < end)
    gains = load_gains(decoder, weight, lane)
    if ptx.thread() < plan.x_stages:
        ptx.prefetch_tensor_map(ptx.tensor_map("wide"))
        ptx.init_barrier(_x_barrier(plan, memory, lane), 1)
        ptx.store("shared", _x_barrier(plan, memory, lane) + 8, (0,))
        ptx.fence_copies()
    ptx.sync_threads(0, 32 * plan.warps)

    ptx.wait_for_previous_kernel(True)
    if warp < gl.minimum(plan.x_stages, end - begin):
        _request_x(plan, memory, warp, begin + warp, token)
    for stage in gl.static_range(1, plan.stages):  # only now, or x would queue behind them
        ring.request(
            plan, ends[0] + stage * plan.slot_bytes, ahead + stage * plan.step_bytes, lane, begin + stage < end
        )
    ahead += plan.stages * plan.step_bytes
    shift = epilogue.load_bias(bias, gl.minimum(strip, strips - 1), lane)
    sums = ptx.pin(ptx.zeros(plan.tokens // 2, decoder.operand))
    slot, phase, x_slot, x_phase, previous, left = ends[0], 0, 0, 0, -1, end - begin
    while left > 0:
        records = ring.take(plan, slot, phase, lane)
        ring.release(plan, slot, phase)
        ring.request(plan, slot, ahead, lane, left > plan.stages)
        for cell in gl.static_range(plan.cells):
            a = ptx.pin(decoder.decode(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half))
            if cell == 0:
                ptx.wait_for_phase(_x_barrier(plan, memory, x_slot), x_phase)
            sums = _multiply(plan, sums, a, memory + x_slot * plan.x_step_bytes + cell * plan.x_cell_bytes)
            ptx.wait_for_wgmmas(1 if cell < plan.cells - 1 or plan.overlaps_steps else 0)
            if cell == 0 and (previous >= 0) & (left >= plan.x_stages):
                _release_x(plan, memory, previous, end - left - 1 + plan.x_stages, token, lane)
        previous, left, ahead = x_slot, left - 1, ahead + plan.step_bytes
        slot, phase = ring.advance(slot, phase, ends, plan.slot_bytes)
        x_slot, x_phase = ring.advance(x_slot, x_phase, (0, plan.x_stages - 1), 1)
    ptx.wait_for_wgmmas(0)

    finishes, total = strip < strips, epilogue.as_floats(ptx.pin(sums))
    if finishes & (splits > 1):
        index = (tile - whole) * plan.warps + warp
        parts += index * splits * (64 * plan.tokens) + 16 * lane
        finishes, total = _add_parts(total, parts, counters + 4 * index, part, splits)
    if finishes:
        token += 2 * (lane & 3)
        out = y + (token.to(gl.int64) * strips + strip) * 32 + (lane >> 2) * 4
        for at in gl.static_range(0, plan.tokens, 8):
            factors = epilogue.load_token_scales(plan, token_scales, token + at, tokens)
            pairs = epilogue.outputs(total[at // 2 : at // 2 + 4], gains, factors, shift, plan.half)
            for i in gl.static_range(2):
                ptx.store("global", out + (at + i) * strips * 32, (pairs[i],), when=token + at + i < tokens)
