"""A team's ring of weights in shared memory, for the narrow loop.

A slot is a step for each member, so that copies are long and made of whole lines. After them come two barriers, full
and empty. No warp is set aside to copy: the team's leader refills a slot as soon as all have read it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def create(plan: gl.constexpr, memory: Value, team: Value, member: Value, lane: Value) -> Registers:
    """The team's (first slot, last slot)."""
    first = memory + team * (plan.stages * plan.slot_bytes)
    if member == 0:
        when = ptx.one_lane() if plan.card.overlaps else lane == 0
        for stage in gl.static_range(plan.stages):
            barrier = first + (stage * plan.slot_bytes + plan.copy_bytes)
            ptx.init_barrier(barrier, 1 if plan.card.overlaps else 32, when=when)
            ptx.init_barrier(barrier + 8, 32 * plan.members, when=when)
        if plan.card.overlaps:
            ptx.publish_barriers()
        ptx.sync_warp()
    return first, first + (plan.stages - 1) * plan.slot_bytes


@gluon.jit
def request(plan: gl.constexpr, slot: Value, source: Value, size: Value, lane: Value) -> None:
    """Start to fill the slot with `size` bytes. They are read once, so they need not push anything out of L2."""
    if plan.card.overlaps:
        when = ptx.one_lane()
        ptx.expect_bytes(slot + plan.copy_bytes, size, when=when)
        ptx.copy_bytes(slot, source, size, slot + plan.copy_bytes, when=when)
    else:
        for start in gl.static_range(0, plan.copy_bytes, 512):
            at = start + 16 * lane
            ptx.copy_16_bytes(slot + at, source + at, when=at < size)
        ptx.arrive_after_copies(slot + plan.copy_bytes)


@gluon.jit
def wait_until_full(plan: gl.constexpr, slot: Value, phase: Value) -> None:
    ptx.wait_for_phase(slot + plan.copy_bytes, phase, plan.card.overlaps)


@gluon.jit
def leave(plan: gl.constexpr, slot: Value, phase: Value, after: Value, refills: Value) -> None:
    """Every member does so once it has read the slot. `after` is from `zero_after`. The one that refills waits."""
    ptx.arrive(slot + plan.copy_bytes + 8 + after)
    ptx.wait_for_phase(slot + plan.copy_bytes + 8, phase, plan.card.overlaps, unless=~refills)


@gluon.jit
def advance(plan: gl.constexpr, slot: Value, phase: Value, ends: Registers) -> Registers:
    wraps = slot == ends[1]
    return gl.where(wraps, ends[0], slot + plan.slot_bytes), phase ^ wraps.to(gl.int32)
