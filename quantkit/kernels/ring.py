"""A team's ring of weights in shared memory, for the narrow loop.

A slot is a step for each member, so that copies are long and made of whole lines. After them come a barrier that says
it is full, and a count of the members that have read it. The last to do so refills it, so no warp waits for another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.layout import load_step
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
            ptx.store("shared", barrier + 8, (0,), when=when)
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
        ptx.copy_bytes_once(slot, source, size, slot + plan.copy_bytes, when=when)
    else:
        for start in gl.static_range(0, plan.copy_bytes, 512):
            at = start + 16 * lane
            ptx.copy_16_bytes(slot + at, source + at, when=at < size)
        ptx.arrive_after_copies(slot + plan.copy_bytes)


@gluon.jit
def take(plan: gl.constexpr, slot: Value, phase: Value, member: Value, lane: Value) -> Registers:
    ptx.wait_for_phase(slot + plan.copy_bytes, phase, plan.card.overlaps)
    return load_step(plan, slot + member * plan.step_bytes, lane)


@gluon.jit
def is_last_to_leave(plan: gl.constexpr, slot: Value, lane: Value) -> Value:
    """The count queues behind the warp's reads, so no copy can overtake them once it is known.

    A fence would do that too, but it also waits for every load from global memory.
    """
    ptx.sync_warp()
    count = ptx.count_in_shared(slot + plan.copy_bytes + 8, plan.members - 1, when=lane == 0)
    return ptx.in_any_lane(count == plan.members - 1)


@gluon.jit
def advance(plan: gl.constexpr, slot: Value, phase: Value, ends: Registers) -> Registers:
    wraps = slot == ends[1]
    return gl.where(wraps, ends[0], slot + plan.slot_bytes), phase ^ wraps.to(gl.int32)
