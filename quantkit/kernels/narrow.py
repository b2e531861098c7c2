"""The loop for up to eight tokens, on `mma.sync`. Its time is the time to read the weights.

One program runs on each processor and takes an even share of the strips. Its warps form teams; a team splits one
strip's columns and adds up through shared memory, so no sum leaves the processor. Half of the registers stay free
for the next kernel, which starts reading its own weights while this one ends.
"""

import math
from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx, ring
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import GAIN_BYTES, STRIP, Decoder, load_gains, load_pair
from quantkit.kernels.ptx import Registers, Value


@dataclass(frozen=True)
class Narrow:
    """A launch plan: `y = x @ weight.T + bias`, with any of a transformer block's neighbouring steps."""

    decoder: Decoder
    half: str
    strips: int  # of the output
    records: int
    card: Card
    norm: bool = False  # x first goes through an RMS norm
    gated: bool = False  # the weight has twice the strips, and y = silu(first half) * second half
    residual: bool = False  # y is added to

    warps: int = 16
    max_stages: int = 8
    depth: int = 2
    force_teams: int = 0

    header_bytes = GAIN_BYTES

    @property
    def programs(self) -> int:
        return min(self.strips, self.card.processors)

    @property
    def unroll(self) -> int:
        """Records in a step."""
        return math.gcd(self.depth, self.records)

    @property
    def steps(self) -> int:
        return self.records // self.unroll

    @property
    def teams(self) -> int:
        """As many as leave the busiest warp least to do, counting a team's adding up as half a step."""

        def load(teams: int) -> float:
            return math.ceil(self.strips / self.programs / teams) * (math.ceil(self.steps * teams / self.warps) + 0.5)

        return self.force_teams or min(
            (teams for teams in (1, 2, 4, 8, 16) if teams <= self.warps <= teams * self.steps), key=load
        )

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
        return ring.BARRIER_BYTES.value + self.step_bytes

    @property
    def kilobytes(self) -> int:
        """Half of a Hopper's shared memory, or all that any older card allows."""
        return 113 if self.card.overlaps else 99

    @property
    def strip_bytes(self) -> int:
        return GAIN_BYTES + self.steps * self.step_bytes

    @property
    def columns(self) -> int:
        return self.records * self.decoder.width

    @property
    def pitch(self) -> int:
        """Bytes between tokens in shared memory. The extra 16 spread them over the banks."""
        return 2 * self.columns + 16

    @property
    def sums_bytes(self) -> int:
        """Two buffers of every lane's four sums."""
        return 2 * self.warps * 32 * 16

    def stages(self, tokens: int) -> int:
        """The rings get the shared memory that x leaves."""
        free = self.kilobytes * 1024 - self.sums_bytes - (tokens + self.norm) * self.pitch
        return min(self.max_stages, free // (self.warps * self.slot_bytes))

    def compile(self) -> Any:
        return build(narrow, self, self.card, self.warps, 2**16 // (2 * 32 * self.warps))


@gluon.jit
def _strip_address(plan: gl.constexpr, weight: Value, strip: Value, part: Value) -> Value:
    return weight + (strip + part * plan.strips).to(gl.int64) * plan.strip_bytes


@gluon.jit
def _request(plan: gl.constexpr, slot: Value, weight: Value, place: Registers, end: Value, lane: Value) -> Registers:
    """Ask for the step at `place`, a (strip, part, step), and return the warp's next one."""
    strip, part, step = place
    source = _strip_address(plan, weight, strip, part) + (plan.header_bytes + step * plan.step_bytes)
    ring.request(plan, slot, (source,), lane, strip < end)
    wraps = step + plan.members >= plan.steps
    step = gl.where(wraps, step & (plan.members - 1), step + plan.members)
    if plan.gated:
        part ^= wraps.to(gl.int32)
        wraps &= part == 0
    return gl.where(wraps, strip + plan.teams, strip), part, step


@gluon.jit
def _copy_row(plan: gl.constexpr, destination: Value, source: Value) -> None:
    for i in gl.static_range(0, 2 * plan.columns, 512 * plan.warps):
        at = i + 16 * ptx.thread()
        ptx.copy_16_bytes(destination + at, source + at, when=at < 2 * plan.columns)


@gluon.jit
def _normalise(plan: gl.constexpr, rows: Value, gains: Value, scratch: Value, tokens: Value, epsilon: Value) -> None:
    """RMS norm in place, rounded as transformers rounds it. A thread handles the values that it copied."""
    warp, lane = ptx.warp_and_lane()
    for token in range(tokens):
        squares = 0.0
        for at in range(16 * ptx.thread(), 2 * plan.columns, 512 * plan.warps):
            words = ptx.load("shared", rows + token * plan.pitch + at, 4)
            for i in gl.static_range(4):
                a, b = ptx.from_pair(words[i], plan.half)
                squares += a * a + b * b
        for i in gl.static_range(5):
            squares += ptx.from_lane_xor(squares, 1 << i)
        ptx.store("shared", scratch + 4 * (token * plan.warps + warp), (squares,), when=lane == 0)
    ptx.sync_threads(0, 32 * plan.warps)
    for token in range(tokens):
        squares = 0.0
        for i in gl.static_range(0, plan.warps, 4):
            four = ptx.load("shared", scratch + 4 * (token * plan.warps + i), 4, gl.float32)
            squares += (four[0] + four[1]) + (four[2] + four[3])
        factor = gl.rsqrt(squares * (1 / plan.columns) + epsilon)
        for at in range(16 * ptx.thread(), 2 * plan.columns, 512 * plan.warps):
            words, gain = ptx.load("shared", rows + token * plan.pitch + at, 4), ptx.load("shared", gains + at, 4)
            scaled = ()
            for i in gl.static_range(4):
                a, b = ptx.from_pair(words[i], plan.half)
                scaled += (ptx.mul2(ptx.to_pair(a * factor, b * factor, plan.half), gain[i], plan.half),)
            ptx.store("shared", rows + token * plan.pitch + at, scaled)


@gluon.jit
def _add_up(plan: gl.constexpr, slot: Value) -> Registers:
    """The sum of a team's slots, in a fixed order."""
    total = ptx.load("shared", slot, 4, gl.float32)
    for member in gl.static_range(1, plan.members):
        more = ptx.load("shared", slot + 512 * member, 4, gl.float32)
        total = (total[0] + more[0], total[1] + more[1], total[2] + more[2], total[3] + more[3])
    return total


@gluon.jit
def _silu_times(gate: Value, up: Value, HALF: gl.constexpr) -> Value:
    a, b = ptx.from_pair(gate, HALF)
    return ptx.mul2(ptx.to_pair(a / (1 + gl.exp(-a)), b / (1 + gl.exp(-b)), HALF), up, HALF)


@gluon.jit
def narrow(
    x: gl.int64,
    weight: gl.int64,
    bias: gl.int64,
    y: gl.int64,
    norm: gl.int64,
    epsilon: gl.float32,
    tokens: gl.int32,
    stages: gl.int32,
    plan: gl.constexpr,
) -> None:
    decoder: gl.constexpr = plan.decoder
    warp, lane = ptx.warp_and_lane()
    team, member = warp // plan.members, warp % plan.members
    first = gl.program_id(0) * plan.strips // plan.programs + team
    end = (gl.program_id(0) + 1) * plan.strips // plan.programs
    partials = ptx.shared_memory(plan.kilobytes)
    rows = partials + plan.sums_bytes
    ends = ring.create(plan, rows + (tokens + plan.norm) * plan.pitch, stages, warp, lane)

    # Weights do not depend on the kernel before, so ask for them first.
    ahead = (first, 0 * first, member)
    for slot in range(ends[0], ends[1] + 1, plan.slot_bytes):
        ahead = _request(plan, slot, weight, ahead, end, lane)
    if plan.norm:
        _copy_row(plan, rows + tokens * plan.pitch, norm)

    if plan.card.overlaps:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()
    for token in range(tokens):
        _copy_row(plan, rows + token * plan.pitch, x + token * (2 * plan.columns))
    ptx.wait_for_copies()
    if plan.norm:
        _normalise(plan, rows, rows + tokens * plan.pitch, partials, tokens, epsilon)
    ptx.sync_threads(0, 32 * plan.warps)

    # A lane points ldmatrix at one token's eight columns. Absent tokens repeat the last one.
    fragment = rows + gl.minimum(lane & 7, tokens - 1) * plan.pitch + (lane >> 3) * 16
    mine = 512 * plan.members * team + 16 * lane
    slot, phase = ends[0], 0
    token = 2 * (lane & 3)
    for strip in range(first, end, plan.teams):
        out = y + (token * (32 * plan.strips) + 32 * strip + (lane >> 2) * 4)
        for part in gl.static_range(plan.parts):
            gains = load_gains(_strip_address(plan, weight, strip, part), lane)
            shift = load_pair(bias, strip + part * plan.strips, lane)
            if plan.residual:
                before = ptx.load("global", out, 1, when=token < tokens) + ptx.load(
                    "global", out + 32 * plan.strips, 1, when=token + 1 < tokens
                )
            sums = ptx.zeros(4)
            for step in range(member, plan.steps, plan.members):
                records = ring.take(plan, slot, phase, lane, plan.unroll)
                ahead = _request(plan, slot, weight, ahead, end, lane)
                slot, phase = ring.advance(slot, phase, ends, plan.slot_bytes)
                for i in gl.static_range(plan.unroll):
                    for cell in gl.static_range(decoder.cells):
                        a = decoder.decode(decoder, records[i], cell, plan.half)
                        at = fragment + 2 * ((step * plan.unroll + i) * decoder.width + 64 * cell)
                        b = ptx.load_matrices(at) + ptx.load_matrices(at + 64)
                        for j in gl.static_range(4):
                            sums = ptx.mma(sums, a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2], plan.half)

            if plan.members > 1:
                ptx.store("shared", partials + mine + 512 * member, sums)
                ptx.sync_threads(1 + team, 32 * plan.members)
                if member == team % plan.members:
                    sums = _add_up(plan, partials + mine)
                mine ^= plan.sums_bytes // 2
            upper, lower = ptx.from_pair(shift, plan.half)
            pairs = ()
            for i in gl.static_range(2):
                pair = ptx.to_pair(sums[i] * gains[0] + upper, sums[2 + i] * gains[1] + lower, plan.half)
                if part == 1:
                    pair = _silu_times(gates[i], pair, plan.half)
                if plan.residual:
                    pair = ptx.sub2(pair, before[i] ^ 0x80008000, plan.half)
                if part == plan.parts - 1:
                    ptx.store(
                        "global",
                        out + i * 32 * plan.strips,
                        (pair,),
                        when=(member == team % plan.members) & (token + i < tokens),
                    )
                pairs += (pair,)
            gates = pairs
