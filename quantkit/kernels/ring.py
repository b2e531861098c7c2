"""A warp's private ring of weights in shared memory.

A slot is two barriers, full and read, and a step's bytes. The warp waits for a slot, takes its words into registers
and at once asks for the step that is a ring's length ahead, so weights stream with no barrier between warps.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.layout import Decoder, load_record
from quantkit.kernels.ptx import Registers, Value

BARRIER_BYTES = gl.constexpr(16)


class Steps:
    """The sizes that a plan with a ring has."""

    decoder: Decoder
    unroll: Any  # records in a step

    @property
    def cells(self) -> int:
        return self.unroll * self.decoder.cells

    @property
    def step_bytes(self) -> int:
        return self.unroll * self.decoder.record_bytes

    @property
    def slot_bytes(self) -> int:
        return BARRIER_BYTES.value + self.step_bytes


@gluon.jit
def create(plan: gl.constexpr, memory: Value, warp: Value, lane: Value) -> Registers:
    """This warp's (first slot, last slot)."""
    first = memory + warp * plan.stages * plan.slot_bytes
    when = ptx.one_lane() if plan.card.overlaps else lane == 0
    for stage in gl.static_range(plan.stages):
        ptx.init_barrier(first + stage * plan.slot_bytes, 1 if plan.card.overlaps else 32, when=when)
        ptx.init_barrier(first + stage * plan.slot_bytes + 8, 1, when=when)
    if plan.card.overlaps:
        ptx.publish_barriers()
    ptx.sync_warp()
    return first, first + (plan.stages - 1) * plan.slot_bytes


@gluon.jit
def request(plan: gl.constexpr, slot: Value, source: Value, lane: Value, when: Value) -> None:
    """Start to copy one step."""
    if plan.card.overlaps:
        when &= ptx.one_lane()
        ptx.expect_bytes(slot, plan.step_bytes, when=when)
        copy: gl.constexpr = ptx.copy_bytes_once if plan.reads_once else ptx.copy_bytes
        copy(slot + BARRIER_BYTES, source, plan.step_bytes, slot, when=when)
    elif when:
        for start in gl.static_range(0, plan.step_bytes, 512):
            at = start + 16 * lane
            ptx.copy_16_bytes(slot + BARRIER_BYTES + at, source + at, when=at < plan.step_bytes)
        ptx.arrive_after_copies(slot)


@gluon.jit
def take(plan: gl.constexpr, slot: Value, phase: Value, lane: Value) -> Registers:
    """A lane's words of each record in the slot."""
    ptx.wait_for_phase(slot, phase, plan.card.overlaps)
    records = ()
    for record in gl.static_range(plan.unroll):
        records += (
            load_record(plan.decoder, "shared", slot + BARRIER_BYTES + record * plan.decoder.record_bytes, lane),
        )
    return records


@gluon.jit
def release(plan: gl.constexpr, slot: Value, phase: Value) -> None:
    """Call this between reading a slot and refilling it, or the copy can overtake reads that wait behind an MMA's.

    A fence would do, but it also waits for every load from global memory.
    """
    ptx.sync_warp()
    if plan.card.overlaps:
        ptx.arrive(slot + 8, when=ptx.one_lane())
        ptx.wait_for_phase(slot + 8, phase)


@gluon.jit
def advance(slot: Value, phase: Value, ends: Registers, SLOT_BYTES: gl.constexpr) -> Registers:
    wraps = slot == ends[1]
    return gl.where(wraps, ends[0], slot + SLOT_BYTES), phase ^ wraps.to(gl.int32)
