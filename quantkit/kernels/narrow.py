"""The loop for up to eight tokens, on `mma.sync`. Its time is the time to read the weights.

One program runs on each processor and takes an even share of the strips. Its warps form teams; a team splits one
strip's columns and adds up through shared memory, so no sum leaves the processor. A program fills half of a
processor, so that the next kernel is already there, with its first weights, when this one ends.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import epilogue, prologue, ptx, ring
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import GAIN_BYTES, Decoder, load_gains
from quantkit.kernels.ptx import Registers, Value

MAX_TOKENS, MIN_STAGES, MAX_STAGES = 8, 2, 8


@dataclass(frozen=True)
class Narrow:
    """A launch plan: `y = x @ weight.T + bias`, with any of a transformer block's neighbouring steps."""

    decoder: Decoder
    half: str
    card: Card
    strips: int  # of the output
    records: int  # in a strip
    norm: bool = False  # x first goes through an RMS norm
    gated: bool = False  # the weight has twice the strips, and y = silu(first half) * second half
    residual: bool = False  # y is added to
    routes: int = 0  # experts that a token goes through; each (token, expert) then has programs of its own
    force: tuple = ()

    @cached_property
    def programs(self) -> int:
        return min(self.strips, max(1, self.card.processors // max(1, self.routes)))

    @property
    def warps(self) -> int:
        return self.force[0] if self.force else 16

    @cached_property
    def unroll(self) -> int:
        """Records in a step: two if they pair up and fit."""
        if self.force:
            return self.force[1]
        free = self.kilobytes * 1024 - 2 * self.partials_bytes - (1 + self.norm) * self.pitch
        fits = MIN_STAGES * self.warps * ring.slot_bytes(2 * self.decoder.record_bytes) <= free
        return 2 if fits and self.records % 2 == 0 else 1

    @property
    def steps(self) -> int:
        return self.records // self.unroll

    @cached_property
    def teams(self) -> int:
        """As many as leave the busiest warp least to do, where a team's adding up counts as half a step."""

        def load(teams: int) -> float:
            return self._rounds(teams) * (math.ceil(self.steps * teams / self.warps) + 0.5)

        return min((teams for teams in (1, 2, 4, 8, 16) if teams <= self.warps <= teams * self.steps), key=load)

    def _rounds(self, teams: int) -> int:
        return math.ceil(self.strips / self.programs / teams)

    @property
    def members(self) -> int:
        return self.warps // self.teams

    @property
    def parts(self) -> int:
        """Strips of the weight behind each strip of the output."""
        return 1 + self.gated

    @property
    def step_bytes(self) -> int:
        return self.unroll * self.decoder.record_bytes

    @property
    def slot_bytes(self) -> int:
        return ring.slot_bytes(self.step_bytes)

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
    def buffers(self) -> int:
        """With two for the partial sums, a team needs one barrier a strip."""
        return 1 if self.members == 1 or self._rounds(self.teams) * self.parts == 1 else 2

    @property
    def kilobytes(self) -> int:
        """Half of a Hopper's shared memory, or the most that every other card allows."""
        return 113 if self.card.has_wgmma else 99

    def stages(self, tokens: int) -> int:
        """The rings get the shared memory that x leaves."""
        free = self.kilobytes * 1024 - self.buffers * self.partials_bytes - (tokens + self.norm) * self.pitch
        return min(MAX_STAGES, free // (self.warps * self.slot_bytes))

    @cached_property
    def max_tokens(self) -> int:
        return sum(self.stages(tokens) >= MIN_STAGES for tokens in range(1, MAX_TOKENS + 1))

    def compile(self) -> Any:
        return build(narrow, self, self.card, self.warps, registers=2**16 // (2 * 32 * self.warps))


@gluon.jit
def _strip_address(plan: gl.constexpr, weight: Value, strip: Value, part: Value) -> Value:
    return weight + (strip + part * plan.strips).to(gl.int64) * plan.strip_bytes


@gluon.jit
def _request(plan: gl.constexpr, slot: Value, weight: Value, place: Registers, end: Value, lane: Value) -> Registers:
    """Ask for the step at `place`, a (strip, part, step), and return the warp's next one."""
    strip, part, step = place
    source = _strip_address(plan, weight, strip, part) + (GAIN_BYTES + step * plan.step_bytes)
    ring.request(plan, slot, source, lane, strip < end)
    wraps = step + plan.members >= plan.steps
    step = gl.where(wraps, step & (plan.members - 1), step + plan.members)
    if plan.gated:
        part ^= wraps.to(gl.int32)
        wraps &= part == 0
    return gl.where(wraps, strip + plan.teams, strip), part, step


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, records: Registers, fragment: Value) -> Registers:
    decoder: gl.constexpr = plan.decoder
    for cell in gl.static_range(plan.unroll * decoder.cells):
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
    stages: gl.int32,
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
        weight += ptx.load("global", experts + 8 * route, 1)[0].to(gl.int64) * (
            plan.parts * plan.strips * plan.strip_bytes
        )
        row = route // routes_per_row
        x, token_scales, y = x + row * plan.row_bytes, token_scales + 4 * row, y + route * Y_BYTES
    first, end = program * plan.strips // plan.programs + team, (program + 1) * plan.strips // plan.programs

    # Shared memory: the partial sums, a row for each token and for the norm's gains, and the rings.
    memory = ptx.shared_memory(plan.kilobytes)
    rows = memory + plan.buffers * plan.partials_bytes
    ends = ring.create(plan, rows + (tokens + plan.norm) * plan.pitch, stages, warp, lane)
    ahead = (first, 0 * first, member)
    for slot in range(ends[0], ends[1] + 1, plan.slot_bytes):
        ahead = _request(plan, slot, weight, ahead, end, lane)
    if plan.norm:
        prologue.copy_row(plan, rows + tokens * plan.pitch, norm)

    ptx.wait_for_previous_kernel(plan.card.overlaps)
    for token in range(tokens):
        prologue.copy_row(plan, rows + token * plan.pitch, x + token * plan.row_bytes)
    ptx.wait_for_copies()
    if plan.norm:
        prologue.normalise(plan, rows, rows + tokens * plan.pitch, memory, tokens, epsilon)
    ptx.sync_threads(0, 32 * plan.warps)

    # A lane points ldmatrix at eight columns of one token. Absent tokens repeat the last one.
    fragment = rows + gl.minimum(lane & 7, tokens - 1) * plan.pitch + (lane >> 3) * 16
    partials, leads = 512 * plan.members * team + 16 * lane, member == team % plan.members
    slot, phase, token = ends[0], 0, 2 * (lane & 3)
    for strip in range(first, end, plan.teams):
        # All that the end of a strip needs is asked for at its start.
        out = y + (token * Y_BYTES + 32 * strip + (lane >> 2) * 4)
        factors = epilogue.load_token_scales(plan, token_scales, token, tokens)
        if plan.residual:
            before = [ptx.load("global", out + i * Y_BYTES, 1, when=token + i < tokens)[0] for i in (0, 1)]
        results = ()
        for part in gl.static_range(plan.parts):
            gains = load_gains(plan.decoder, _strip_address(plan, weight, strip, part), lane)
            shift = epilogue.load_bias(bias, strip + part * plan.strips, lane)
            sums = ptx.zeros(4, plan.decoder.operand)
            for step in range(member, plan.steps, plan.members):
                records = ring.take(plan, slot, phase, lane, plan.unroll)
                ahead = _request(plan, slot, weight, ahead, end, lane)
                slot, phase = ring.advance(slot, phase, ends, plan.slot_bytes)
                sums = _multiply(plan, sums, records, fragment + step * (plan.row_bytes // plan.steps))
            total = _add_up(plan, epilogue.as_floats(sums), memory + partials, team, member, leads)
            partials ^= (plan.buffers - 1) * plan.partials_bytes
            results += epilogue.outputs(total, gains, factors, shift, plan.half)
        for i in gl.static_range(2):
            pair = epilogue.silu_times(results[i], results[2 + i], plan.half) if plan.gated else results[i]
            if plan.residual:
                pair = ptx.add2(pair, before[i], plan.half)
            ptx.store("global", out + i * Y_BYTES, (pair,), when=leads & (token + i < tokens))
