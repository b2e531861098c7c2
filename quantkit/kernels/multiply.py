"""The wide loop's warps that multiply. Each decodes a strip into the registers of the MMA's left operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import channel, ptx
from quantkit.kernels.layout import load_step, zero_after
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def _describe(plan: gl.constexpr, address: Value) -> Value:
    """x as wgmma takes it: the address in units of 16 bytes, the same to the next eight tokens, a 128-byte swizzle."""
    return (address >> 4).to(gl.uint32).to(gl.int64) | (0x4000_0000_0001_0000 + (plan.x_pitch // 16 << 32))


@gluon.jit
def _multiply(plan: gl.constexpr, sums: Registers, a: Registers, b: Value) -> Registers:
    OPERAND: gl.constexpr = plan.decoder.operand or plan.half
    ptx.begin_wgmmas()
    for i in gl.static_range(4):
        before, sums = sums, ()
        for token in gl.static_range(0, plan.tokens, plan.mma_tokens):
            part = before[token // 2 : (token + plan.mma_tokens) // 2]
            sums += ptx.wgmma(part, a[4 * i : 4 * i + 4], b + (2 * i + token * plan.x_pitch // 128), OPERAND)
    ptx.commit_wgmmas()
    return sums


@gluon.jit
def _take(plan: gl.constexpr, weights: Registers, mine: Value, is_full: Value, when: Value) -> Registers:
    """This warp's records, from `mine` in the first slot."""
    channel.wait(weights, unless=is_full | ~when)
    return load_step(plan, mine + weights[1] * plan.slot_bytes, ptx.thread() & 31, when)


@gluon.jit
def accumulate(
    plan: gl.constexpr, sums: Registers, steps: Value, memory: Value, weights: Registers, x: Registers
) -> Registers:
    """The sums of one piece, and where the two channels stand after it.

    Shared memory is slow to answer beside the MMAs, so each step ends by loading the next one's weights.
    """
    decoder: gl.constexpr = plan.decoder
    warp, _ = ptx.warp_and_lane()
    group = warp // plan.strips if plan.groups > 1 else 0
    my_weights = memory + plan.weights_offset + warp % plan.strips * plan.run_bytes + group * plan.step_bytes
    my_x, previous = memory + group * (1024 * plan.x_cells), -1
    sums = ptx.pin(sums)
    records = _take(plan, weights, my_weights, False, gl.to_tensor(True))
    gl.assume(steps > 0)  # or ptxas, seeing a way past the loop, serialises the MMAs
    while steps > 0:
        following = channel.advance(weights, plan.slots)
        for cell in gl.static_range(plan.cells):
            if cell % plan.x_cells == 0:
                channel.wait(x)
                b = _describe(plan, my_x + x[1] * plan.x_slot_bytes)
            if cell == plan.cells - 1:
                is_full = channel.is_full(following)
            if cell == 0 and not plan.overlaps_steps:
                ptx.wait_for_wgmmas(0)
                channel.release(x[0], previous, previous >= 0)
            a = ptx.pin(decoder.decode(decoder, records[cell // decoder.cells], cell % decoder.cells, plan.half))
            if cell == 0:
                channel.release(weights[0] + zero_after(plan, records), weights[1], True)
            if cell == plan.cells - 1 and plan.overlaps_steps:  # with more cells, ptxas would serialise the MMAs
                records = _take(plan, following, my_weights, is_full, steps > 1)
            sums = _multiply(plan, sums, a, b + cell % plan.x_cells * 64)
            if cell < plan.cells - 1 or plan.overlaps_steps:  # the next cell decodes while this one multiplies
                ptx.wait_for_wgmmas(1)
            else:
                records = _take(plan, following, my_weights, is_full, steps > 1)
            if cell % plan.x_cells == 0 and plan.overlaps_steps:
                channel.release(x[0], previous, cell > 0 or previous >= 0)
            if (cell + 1) % plan.x_cells == 0:
                previous, x = x[1], channel.advance(x, plan.x_slots)
        steps, weights = steps - 1, following
    ptx.wait_for_wgmmas(0)
    channel.release(x[0], previous, True)
    return ptx.pin(sums), weights, x
