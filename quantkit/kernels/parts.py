"""The sums that the wide loop's programs leave each other in global memory when they share a tile.

Each program has room for one *part*: a tile's sums, and then a 64-bit flag for each strip. The memory is borrowed for
one call, so that no two streams or graphs share it, and nothing clears it first. A flag is therefore set by writing a
value that does not turn up by chance, and whoever reads it wipes it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import epilogue, ptx
from quantkit.kernels.ptx import Registers, Value

READY = gl.constexpr(0x7FA3_FFD9_7FB6_FFC5)  # NaNs, whether read as 16-bit or 32-bit floats


@gluon.jit
def _sums(plan: gl.constexpr, parts: Value, program: Value) -> Value:
    """Where this lane's begin."""
    warp, lane = ptx.warp_and_lane()
    return parts + (program * plan.part_bytes + 64 * plan.tokens * warp + 16 * lane)


@gluon.jit
def _flag(plan: gl.constexpr, parts: Value, program: Value) -> Value:
    return parts + (program * plan.part_bytes + plan.sums_bytes + 8 * (ptx.thread() >> 5))


@gluon.jit
def leave(plan: gl.constexpr, sums: Registers, parts: Value) -> None:
    mine = _sums(plan, parts, gl.program_id(0))
    for i in gl.static_range(0, len(sums), 4):
        ptx.store("global.cg", mine + 128 * i, sums[i : i + 4])
    ptx.sync_warp()
    ptx.set_flag(_flag(plan, parts, gl.program_id(0)), READY, when=ptx.one_lane())


@gluon.jit
def add(plan: gl.constexpr, sums: Registers, parts: Value, first: Value) -> Registers:
    """Wait for the parts of the programs from `first` to the one before this, and add them in that order."""
    program = gl.program_id(0)
    flag = _flag(plan, parts, min(first + (ptx.thread() & 31), program - 1))  # a lane watches each
    ptx.wait_for_flags(flag, READY)
    ptx.sync_warp()
    ptx.store("global", flag, (0, 0))
    for done in range(first, program, plan.parts_in_flight):
        before, sums, theirs = sums, (), _sums(plan, parts, done)
        for at in gl.static_range(0, len(before), plan.sums_in_flight):
            total, loaded = before[at : at + plan.sums_in_flight], ()
            for part in gl.static_range(plan.parts_in_flight):
                source, when = theirs + part * plan.part_bytes, done + part < program if part else None
                for i in gl.static_range(at, at + len(total), 4):
                    loaded += ptx.load("global.cg", source + 128 * i, 4, total[0].dtype, when)
            for part in gl.static_range(plan.parts_in_flight):
                total = epilogue.add(total, loaded[part * len(total) : (part + 1) * len(total)])
            sums += ptx.pin(total)
    return sums
