"""The loop for many tokens, on Hopper's `wgmma`.

A program owns a tile of strips by tokens. Each warp decodes its own strips from global memory into the registers of
the MMA's left operand, while the tensor memory accelerator streams x through a ring in shared memory. Tiles that
would leave processors idle are split along the columns, and the last warp to finish adds the parts in order.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx, ring
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import CELL, GAIN_BYTES, Decoder, load_gains, load_pair
from quantkit.kernels.ptx import Registers, Value

X_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@dataclass(frozen=True)
class Wide:
    decoder: Decoder
    half: str
    card: Card
    tokens: int  # in a tile
    warps: int
    stack: int  # strips a warp
    residents: int  # programs that fit on a processor
    unroll: int = 1  # records in a step
    x_stages: int = 3
    max_stages: int = 8

    header_bytes = GAIN_BYTES

    @property
    def strips(self) -> int:
        return self.warps * self.stack

    @property
    def box_bytes(self) -> int:
        return 2 * CELL * self.tokens

    @property
    def copy_tokens(self) -> int:
        """Triton's descriptors copy a power of two at a time."""
        return self.tokens & -self.tokens

    @property
    def stage_bytes(self) -> int:
        return self.boxes * self.box_bytes

    @property
    def boxes(self) -> int:
        return self.unroll * self.decoder.cells

    @property
    def step_bytes(self) -> int:
        return self.unroll * self.decoder.record_bytes

    @property
    def slot_bytes(self) -> int:
        return ring.BARRIER_BYTES.value + self.stack * self.step_bytes

    @property
    def x_bytes(self) -> int:
        """The ring of x. After it, each slot has a barrier that says it is full and a count of the warps done with it."""
        return self.x_stages * (self.stage_bytes + 16)

    @property
    def stages(self) -> int:
        """The weights' rings get the shared memory that x leaves."""
        return min(self.max_stages, (self.kilobytes * 1024 - self.x_bytes) // (self.warps * self.slot_bytes))

    @property
    def kilobytes(self) -> int:
        return 228 // self.residents - 1

    def compile(self) -> Any:
        element = {"bf16": "bf16", "f16": "fp16"}[self.half]
        registers = min(255, 2**16 // (32 * self.warps * self.residents) // 8 * 8)
        return build(
            wide,
            self,
            self.card,
            self.warps,
            registers,
            x=f"tensordesc<{element}[{self.copy_tokens}, {CELL}],{X_LAYOUT!r}>",
        )


@gluon.jit
def _request_x(plan: gl.constexpr, memory: Value, slot: Value, step: Value, token: Value) -> None:
    barrier, when = memory + plan.x_stages * plan.stage_bytes + 16 * slot, ptx.one_lane()
    ptx.expect_bytes(barrier, plan.stage_bytes, when=when)
    for box in gl.static_range(plan.boxes):
        for row in gl.static_range(0, plan.tokens, plan.copy_tokens):
            destination = memory + slot * plan.stage_bytes + (box * plan.box_bytes + 128 * row)
            ptx.copy_box(
                destination, ptx.tensor_map("wide"), (step * plan.boxes + box) * 64, token + row, barrier, when=when
            )


@gluon.jit
def _request_weights(plan: gl.constexpr, slot: Value, sources: Registers, lane: Value, when: Value) -> Registers:
    ring.request(plan, slot, sources, lane, when)
    return [source + plan.step_bytes for source in sources]


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, a: Registers, box: Value) -> Registers:
    # A matrix descriptor: the address in units of 16 bytes, 1024 bytes to the next eight tokens, 128-byte swizzle.
    b = (box >> 4).to(gl.uint32).to(gl.int64) | 0x4000_0040_0001_0000
    ptx.begin_wgmmas()
    for j in gl.static_range(4):
        updated = ()
        for i in gl.static_range(plan.stack):
            updated += (ptx.wgmma(sums[i], a[i][4 * j : 4 * j + 4], b + 2 * j, plan.half),)
        sums = updated
    ptx.commit_wgmmas()
    return sums


@gluon.jit
def _add_parts(
    plan: gl.constexpr, sums: Registers, parts: Value, counter: Value, part: Value, splits: Value, lane: Value
) -> Registers:
    """Returns whether this warp was the last of its strips' to finish and, if so, the total."""
    SIZE: gl.constexpr = 128 * len(sums)
    for i in gl.static_range(0, len(sums), 4):
        ptx.store("global.cg", parts + (part * SIZE + 128 * i + 16 * lane), sums[i : i + 4])
    ptx.sync_warp()
    last = ptx.from_first_lane(ptx.count_in_global(counter, splits - 1, when=lane == 0)) == splits - 1
    ptx.sync_warp()
    if last:
        TOGETHER: gl.constexpr = max(1, 32 // len(sums))  # parts in flight
        sums = ptx.zeros(len(sums))
        for first in range(0, splits, TOGETHER):
            loaded = ()
            for j in gl.static_range(TOGETHER):
                for i in gl.static_range(0, len(sums), 4):
                    at = parts + (gl.minimum(first + j, splits - 1) * SIZE + 128 * i + 16 * lane)
                    loaded += ptx.load("global.cg", at, 4, gl.float32)
            for j in gl.static_range(TOGETHER):
                total = ()
                for i in gl.static_range(len(sums)):
                    total += (gl.where(first + j < splits, sums[i] + loaded[j * len(sums) + i], sums[i]),)
                sums = total
    return last, sums


@gluon.jit
def wide(
    x: Value,
    weight: gl.int64,
    bias: gl.int64,
    y: gl.int64,
    scratch: gl.int64,
    counters: gl.int64,
    tokens: gl.int32,
    strips: gl.int32,
    steps: gl.int32,
    whole: gl.int32,
    splits: gl.int32,
    plan: gl.constexpr,
) -> None:
    """The first `whole` programs take a tile each, and the others 1 / `splits` of one."""
    decoder: gl.constexpr = plan.decoder
    SUMS: gl.constexpr = plan.tokens // 2
    warp, lane = ptx.warp_and_lane()
    tile, part = gl.program_id(0), 0
    if tile < whole:
        splits = 1
    else:
        tile, part = whole + (tile - whole) // splits, (tile - whole) % splits
    begin, end = part * steps // splits, (part + 1) * steps // splits
    across = (strips + plan.strips - 1) // plan.strips
    strip, token = tile % across * plan.strips + warp * plan.stack, tile // across * plan.tokens

    memory = ptx.shared_memory(plan.kilobytes)
    barriers = memory + plan.x_stages * plan.stage_bytes
    ends = ring.create(plan, memory + plan.x_bytes, plan.stages, warp, lane)

    # Weights do not depend on the kernel before, so ask for them first.
    starts = ()
    for i in gl.static_range(plan.stack):  # a warp past the last strip repeats it, since wgmma needs all four
        starts += (
            weight + gl.minimum(strip + i, strips - 1).to(gl.int64) * (plan.header_bytes + steps * plan.step_bytes),
        )
    ahead = [start + (plan.header_bytes + begin * plan.step_bytes) for start in starts]
    for stage in range(plan.stages):
        ahead = _request_weights(plan, ends[0] + stage * plan.slot_bytes, ahead, lane, begin + stage < end)
    gains = [load_gains(start, lane) for start in starts]

    if ptx.thread() < plan.x_stages:
        ptx.prefetch_tensor_map(ptx.tensor_map("wide"))
        ptx.init_barrier(barriers + 16 * lane, 1)
        ptx.store("shared", barriers + 16 * lane + 8, (0,))
        ptx.fence_copies()
    ptx.sync_threads(0, 32 * plan.warps)
    ptx.wait_for_previous_kernel()
    ptx.let_next_kernel_start()
    for stage in range(warp, gl.minimum(plan.x_stages, end - begin), plan.warps):
        _request_x(plan, memory, stage, begin + stage, token)
    shifts, sums = (), ()
    for i in gl.static_range(plan.stack):
        shifts += (load_pair(bias, gl.minimum(strip + i, strips - 1), lane),)
        sums += (ptx.pin(ptx.zeros(SUMS)),)

    slot, phase, x_slot, x_phase, previous, left = ends[0], 0, 0, 0, -1, end - begin
    while left > 0:
        records = ring.take(plan, slot, phase, lane, plan.stack * plan.unroll)
        ahead = _request_weights(plan, slot, ahead, lane, left > plan.stages)
        for box in gl.static_range(plan.boxes):
            a = ()
            for i in gl.static_range(plan.stack):
                a += (
                    ptx.pin(
                        decoder.decode(
                            decoder, records[i * plan.unroll + box // decoder.cells], box % decoder.cells, plan.half
                        )
                    ),
                )
            if box == 0:
                ptx.wait_for_phase(barriers + 16 * x_slot, x_phase)
            sums = _multiply(plan, sums, a, memory + x_slot * plan.stage_bytes + box * plan.box_bytes)
            # The next cell decodes while this one multiplies. ptxas follows that round the loop only for two cells.
            ptx.wait_for_wgmmas(1 if box < plan.boxes - 1 or plan.boxes == 2 else 0)
            if box == 0 and (previous >= 0) & (left >= plan.x_stages):
                # This warp is done with the previous slot, and the last to say so refills it.
                done = ptx.count_in_shared(barriers + 16 * previous + 8, plan.warps - 1, when=lane == 0)
                if ptx.from_first_lane(done) == plan.warps - 1:
                    _request_x(plan, memory, previous, end - left - 1 + plan.x_stages, token)
        previous, left = x_slot, left - 1
        slot, phase = ring.advance(slot, phase, ends, plan.slot_bytes)
        x_slot, x_phase = ring.advance(x_slot, x_phase, (0, plan.x_stages - 1), 1)
    ptx.wait_for_wgmmas(0)

    total = ()
    for i in gl.static_range(plan.stack):
        total += ptx.pin(sums[i])
    mine = splits == 1
    if splits > 1:
        index = (tile - whole) * plan.warps + warp
        mine, total = _add_parts(
            plan, total, scratch + index * splits * (128 * len(total)), counters + 4 * index, part, splits, lane
        )
    if mine:
        token += 2 * (lane & 3)
        out = y + (token.to(gl.int64) * strips + strip) * 32 + (lane >> 2) * 4
        for i in gl.static_range(plan.stack):
            upper, lower = ptx.from_pair(shifts[i], plan.half)
            for j in gl.static_range(0, SUMS, 4):
                for k in gl.static_range(2):
                    pair = ptx.to_pair(
                        total[i * SUMS + j + k] * gains[i][0] + upper,
                        total[i * SUMS + j + k + 2] * gains[i][1] + lower,
                        plan.half,
                    )
                    ptx.store(
                        "global",
                        out + ((2 * j + k) * strips + i) * 32,
                        (pair,),
                        when=(token + 2 * j + k < tokens) & (strip + i < strips),
                    )
