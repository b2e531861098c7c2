"""The loop for up to eight tokens, on `mma.sync`. Its time is the time to read the weights.

One program runs on each processor, and they take turns at the strips. A program's warps form teams; a team splits one
strip's columns and adds up through shared memory, so no sum leaves the processor.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import epilogue, one_token, prologue, ptx, ring
from quantkit.kernels.decoders.exponents import ExponentDecoder
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import LINE, Decoder, Steps, decode_gains, load_gains, load_step, zero_after
from quantkit.kernels.ptx import Registers, Value

MAX_TOKENS, WARPS = 8, 16
# Of shared memory. On Hopper that is more than half, or a kernel that starts early would put two programs on some
# processors and none on others. More tokens than fit are faster in the wide loop.
KILOBYTES = 160
# Bytes of weights that an H100's processor asks for at a time, and of those before it asks for x. Fewer leave memory
# idle. More only lengthen its queues, in which x and the steps that are needed first then wait.
IN_FLIGHT, HEAD_START = 54_000, 30_000


class Extras(NamedTuple):
    """The kernel's last arguments, which only some plans use. Tensors are addresses."""

    norm: int = 0  # its gains
    epsilon: float = 0.0
    experts: int = 0  # int64, one a route
    routes_per_row: int = 0  # of x


NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Narrow(Steps):
    """A launch plan: `y = x @ weight.T + bias`, with any of a transformer block's neighbouring steps."""

    decoder: Decoder
    half: str
    card: Card
    strips: int  # of the output
    records: int  # in a strip
    norm: bool = False  # x, of one token, first goes through an RMS norm
    gated: bool = False  # the weight has twice the strips, and y = silu(first half) * second half
    residual: bool = False  # y is added to
    routes: int = 0  # experts that a token goes through; each (token, expert) then has programs of its own
    one_token: bool = False  # and never more, which allows a shortcut

    @cached_property
    def warps(self) -> int:
        """Half as many where their rings and partial sums would leave no room for x."""
        needed = WARPS * (self.stages * self.step_bytes + 2 * 512) + (1 + self.norm) * self.pitch + 4096
        return WARPS if needed <= 1024 * min(KILOBYTES, self.card.kilobytes) else WARPS // 2

    @cached_property
    def programs(self) -> int:
        return min(self.strips, max(1, self.card.processors // max(1, self.routes)))

    @property
    def defers_scales(self) -> bool:
        return self.one_token and isinstance(self.decoder, ExponentDecoder)

    @property
    def defers_norm(self) -> bool:
        """In fp16, x times the gains could overflow."""
        return self.norm and self.half == "bf16"

    @property
    def is_short(self) -> bool:
        """Whether a quick start counts for more than keeping memory busy."""
        return self.strips * self.parts * self.strip_bytes < 4 * HEAD_START * self.programs

    @property
    def unroll(self) -> int:
        """Records in a step."""
        if self.decoder.is_quick:  # then it must not leave warps idle in a strip's last round
            fits = self.decoder.record_bytes < 1200 and self.card.kilobytes >= KILOBYTES
            return 2 if fits and self.records % 8 == 0 else 1
        return 2 - self.records % 2

    @property
    def steps(self) -> int:
        return self.records // self.unroll

    @property
    def stages(self) -> int:
        return 1 if self.decoder.is_slow else max(2, self._stages_for(IN_FLIGHT))

    @property
    def prefetched_bytes(self) -> int:
        """Of each team's first strip, asked into L2 before anything is set up."""
        if not self.card.overlaps or self.is_short or self.decoder.is_slow:
            return 0
        return min(self._stages_for(HEAD_START) * self.members, self.steps) * self.step_bytes

    def _stages_for(self, size: int) -> int:
        return max(1, round(size / (WARPS * self.step_bytes)))

    @cached_property
    def teams(self) -> int:
        """Several hide each other's barriers and end together. More than four read memory in runs too short.

        In a short layer some stay idle, and x then waits behind fewer weights.
        """
        wanted = min(4, math.ceil(self.strips / self.programs) * (1 + self.is_short))
        return next_power_of_2(max(wanted, math.ceil(self.warps / self.steps)))  # each warp needs a step

    @property
    def hop(self) -> int:
        """From one of a team's strips to its next."""
        return self.teams * self.programs

    @property
    def members(self) -> int:
        return self.warps // self.teams

    @property
    def copy_bytes(self) -> int:
        return self.members * self.step_bytes

    @property
    def slot_bytes(self) -> int:
        return -(-(self.copy_bytes + 16) // LINE) * LINE

    @property
    def parts(self) -> int:
        """Strips of the weight behind each strip of the output."""
        return 1 + self.gated

    @property
    def strip_bytes(self) -> int:
        return self.decoder.strip_bytes(self.records)

    @property
    def row_bytes(self) -> int:
        return 2 * self.records * self.decoder.width

    @property
    def pitch(self) -> int:
        """Bytes between tokens in shared memory. The extra 16 spread them over the banks."""
        return self.row_bytes + 16

    @property
    def partials_bytes(self) -> int:
        """Every lane's four sums."""
        return self.warps * 32 * 16

    @property
    def rows_offset(self) -> int:
        """Shared memory holds two buffers of partial sums (so a strip needs one barrier), notes, the rings and x."""
        return self.rings_offset + self.teams * self.stages * self.slot_bytes

    @property
    def rings_offset(self) -> int:
        return 2 * self.partials_bytes + one_token.NOTES_BYTES

    @property
    def kilobytes(self) -> int:
        """Routes make many short programs, of which two fit a processor."""
        needed = math.ceil((self.rows_offset + self.pitch) / 1024)
        return min(needed if self.routes else KILOBYTES, self.card.kilobytes)

    @cached_property
    def max_tokens(self) -> int:
        """x takes a row for each, and a norm's gains one more."""
        rows = (self.kilobytes * 1024 - self.rows_offset) // self.pitch - self.norm
        return max(0, min(1 if self.one_token else MAX_TOKENS, rows))

    def compile(self) -> Any:
        return build(narrow, self, self.card, self.warps, registers=64 if self.routes else 80)


@gluon.jit
def _strip_address(plan: gl.constexpr, weight: Value, strip: Value, part: Value) -> Value:
    return weight + (strip + part * plan.strips).to(gl.int64) * plan.strip_bytes


@gluon.jit
def _request(plan: gl.constexpr, slot: Value, weight: Value, place: Registers, lane: Value, when: Value) -> Registers:
    """Ask for the team's steps from `place`, a (strip, part, step), and return the place after them."""
    strip, part, step = place
    source = _strip_address(plan, weight, strip, part) + step * plan.step_bytes
    count = gl.minimum(plan.members, plan.steps - step) if plan.steps % plan.members else plan.members
    if when & (strip < plan.strips):
        ring.request(plan, slot, source, count * plan.step_bytes, lane)
    wraps = step + plan.members >= plan.steps
    step = gl.where(wraps, 0, step + plan.members)
    if plan.gated:
        part ^= wraps.to(gl.int32)
        wraps &= part == 0
    return gl.where(wraps, strip + plan.hop, strip), part, step


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, records: Registers, fragment: Value) -> Registers:
    decoder: gl.constexpr = plan.decoder
    for cell in gl.static_range(plan.cells):
        a = decoder.decode(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half)
        b = ptx.load_matrices(fragment + 128 * cell) + ptx.load_matrices(fragment + 128 * cell + 64)
        for i in gl.static_range(4):
            sums = ptx.mma(sums, a[4 * i : 4 * i + 4], b[2 * i : 2 * i + 2], decoder.operand or plan.half)
    return sums


@gluon.jit
def _add_up(
    plan: gl.constexpr, sums: Registers, partials: Value, team: Value, member: Value, leads: Value
) -> Registers:
    """The team's total, added in a fixed order, in the warp that leads it."""
    if plan.members > 1:
        ptx.store("shared", partials + 512 * member, sums)
        ptx.sync_threads(1 + team, 32 * plan.members)
        if leads:
            sums = ptx.load("shared", partials, 4, gl.float32)
            for other in gl.static_range(1, plan.members):
                sums = epilogue.add(sums, ptx.load("shared", partials + 512 * other, 4, gl.float32))
    return sums


@gluon.jit
def narrow(
    x: gl.int64,
    token_scales: gl.int64,
    weight: gl.int64,
    bias: gl.int64,
    y: gl.int64,
    tokens: gl.int32,
    norm: gl.int64,
    epsilon: gl.float32,
    experts: gl.int64,
    routes_per_row: gl.int32,
    plan: gl.constexpr,
) -> None:
    Y_BYTES: gl.constexpr = 32 * plan.strips  # of one token
    ptx.let_next_kernel_start(plan.card.overlaps)
    warp, lane = ptx.warp_and_lane()
    team, member, program = warp // plan.members, warp % plan.members, gl.program_id(0)
    if plan.routes:  # here even the weights depend on the kernel before
        route, program = (program // plan.programs).to(gl.int64), program % plan.programs
        ptx.wait_for_previous_kernel(plan.card.overlaps)
        expert = ptx.load("global", experts + 8 * route, 1)[0]
        weight += expert.to(gl.int64) * (plan.parts * plan.strips * plan.strip_bytes)
        row = route // routes_per_row
        x, token_scales, y = x + row * plan.row_bytes, token_scales + 4 * row, y + route * Y_BYTES

    first, memory = program + team * plan.programs, ptx.shared_memory(plan.kilobytes)
    notes, rows = memory + 2 * plan.partials_bytes, memory + plan.rows_offset
    if plan.prefetched_bytes:
        when = (member == 0) & (first < plan.strips) & ptx.one_lane()
        ptx.prefetch_bytes(_strip_address(plan, weight, first, 0), plan.prefetched_bytes, when=when)
    if plan.norm:
        prologue.copy_row(plan, rows + plan.pitch, norm)
    ends = ring.create(plan, memory + plan.rings_offset, team, member, lane)
    ahead = (first, 0 * first, 0 * first)
    ahead = _request(plan, ends[0], weight, ahead, lane, member == 0)  # weights do not depend on the kernel before
    if plan.defers_scales:
        fragment = one_token.fragments(plan, rows, notes, lane)
    else:  # a lane points ldmatrix at eight columns of one token, and absent tokens repeat the last one
        fragment = rows + gl.minimum(lane & 7, tokens - 1) * plan.pitch + (lane >> 3) * 16
    ptx.wait_for_previous_kernel(plan.card.overlaps)
    for token in range(1 if plan.one_token else tokens):
        prologue.copy_row(plan, rows + token * plan.pitch, x + token * plan.row_bytes)
    for stage in gl.static_range(1, plan.stages):
        ahead = _request(plan, ends[0] + stage * plan.slot_bytes, weight, ahead, lane, member == 0)
    ptx.wait_for_copies()
    if plan.norm and not plan.defers_norm:
        prologue.normalise(plan, rows, memory, epsilon)
    if plan.one_token:
        one_token.prepare(plan, rows, notes)
    ptx.sync_program()

    partials, leads = 512 * plan.members * team + 16 * lane, member == team % plan.members
    slot, phase, token = ends[0], 0, 2 * (lane & 3)
    for strip in range(first, plan.strips, plan.hop):
        # All that the end of a strip needs is asked for at its start.
        out = y + (token * Y_BYTES + 32 * strip + (lane >> 2) * 4)
        if plan.defers_norm:
            factors = (one_token.norm_factor(plan, notes, epsilon), 0.0)
        else:
            factors = epilogue.load_token_scales(plan, token_scales, token, tokens)
        if plan.residual:
            before = [ptx.load("global", out + i * Y_BYTES, 1, when=token + i < tokens)[0] for i in (0, 1)]
        results = ()
        for part in gl.static_range(plan.parts):
            end_of_records = _strip_address(plan, weight, strip, part) + plan.steps * plan.step_bytes
            gains = load_gains(end_of_records, lane)
            shift = epilogue.load_bias(bias, strip + part * plan.strips, lane)
            sums = ptx.zeros(4, plan.decoder.operand)
            for start in range(0, plan.steps, plan.members):
                ring.wait_until_full(plan, slot, phase)
                records = load_step(plan, slot + member * plan.step_bytes, lane)
                if plan.defers_scales:
                    records = one_token.with_own_scales(plan, records, slot + member * plan.step_bytes, lane)
                ring.leave(plan, slot, phase, zero_after(plan, records), leads)
                ahead = _request(plan, slot, weight, ahead, lane, leads)
                slot, phase = ring.advance(plan, slot, phase, ends)
                if plan.steps % plan.members == 0 or start + member < plan.steps:
                    offset = (start + member) * (128 * plan.cells)
                    if plan.defers_scales:
                        sums = one_token.multiply(plan, sums, records, fragment, offset)
                    else:
                        sums = _multiply(plan, sums, records, fragment + offset)
            total = one_token.gather(plan, sums) if plan.defers_scales else epilogue.as_floats(sums)
            total = _add_up(plan, total, memory + partials, team, member, leads)
            partials ^= plan.partials_bytes
            results += epilogue.outputs(total, decode_gains(plan, gains), factors, shift, plan.half)
        for i in gl.static_range(2):
            pair = epilogue.silu_times(results[i], results[2 + i], plan.half) if plan.gated else results[i]
            if plan.residual:
                pair = ptx.add2(pair, before[i], plan.half)
            ptx.store("global", out + i * Y_BYTES, (pair,), when=leads & (token + i < tokens))
