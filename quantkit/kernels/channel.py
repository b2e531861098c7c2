"""Slots in shared memory that one warp fills and several read, round and round.

Each slot has two barriers, full and empty. A *cursor* is (the first slot's barriers, a slot's number, a phase).
Readers never wait for an answer when they hand a slot back, which matters beside MMAs that keep shared memory busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def start(barriers: Value) -> Registers:
    return barriers, gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def create(cursor: Registers, SLOTS: gl.constexpr, READERS: gl.constexpr) -> None:
    """By the warp that fills it."""
    when = ptx.one_lane()
    for slot in gl.static_range(SLOTS):
        ptx.init_barrier(cursor[0] + 16 * slot, 1, when=when)
        ptx.init_barrier(cursor[0] + 16 * slot + 8, 32 * READERS, when=when)
    ptx.publish_barriers()
    ptx.sync_warp()


@gluon.jit
def advance(cursor: Registers, SLOTS: gl.constexpr) -> Registers:
    barriers, slot, phase = cursor
    wraps = slot == SLOTS - 1
    return barriers, gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def claim(cursor: Registers, size: Value) -> Value:
    """Wait until the slot is empty, and return the barrier to which copies of `size` bytes in all must report."""
    barriers, slot, phase = cursor
    ptx.wait_for_phase(barriers + 16 * slot + 8, phase ^ 1)  # a new barrier passes this at once
    ptx.expect_bytes(barriers + 16 * slot, size, when=ptx.one_lane())
    return barriers + 16 * slot


@gluon.jit
def is_full(cursor: Registers) -> Value:
    barriers, slot, phase = cursor
    return ptx.has_passed(barriers + 16 * slot, phase) != 0


@gluon.jit
def wait(cursor: Registers, unless: Value = None) -> None:
    barriers, slot, phase = cursor
    ptx.wait_for_phase(barriers + 16 * slot, phase, unless=unless)


@gluon.jit
def release(barriers: Value, slot: Value, when: Value, READERS: gl.constexpr = 1) -> None:
    """For this many warps. Every lane arrives, which is no slower than one, and which a race checker can follow."""
    ptx.arrive_times(barriers + 16 * slot + 8, READERS, when=when)
