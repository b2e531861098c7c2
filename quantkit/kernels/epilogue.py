"""From float32 sums to 16-bit outputs, for both loops. A lane has two neighbouring rows of two neighbouring tokens."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def load_bias(bias: Value, strip: Value, lane: Value) -> Value:
    """The pair for a lane's rows. A null address stands for zeros."""
    return ptx.load("global", bias + (strip * 32 + (lane >> 2) * 4), 1, when=bias != 0)[0]


@gluon.jit
def as_floats(sums: Registers) -> Registers:
    return [value.to(gl.float32) for value in sums]


@gluon.jit
def add(a: Registers, b: Registers) -> Registers:
    total = ()
    for i in gl.static_range(len(a)):
        total += (a[i] + b[i],)
    return total


@gluon.jit
def load_token_scales(plan: gl.constexpr, scales: Value, token: Value, tokens: Value) -> Registers:
    """What 8-bit activations were divided by."""
    if plan.decoder.operand is None:
        return 1.0, 1.0
    else:
        return [
            ptx.load("global.nc", scales + 4 * (token + i), 1, gl.float32, when=token + i < tokens)[0] for i in (0, 1)
        ]


@gluon.jit
def outputs(sums: Registers, gains: Registers, token_scales: Registers, bias: Value, HALF: gl.constexpr) -> Registers:
    """For each of the two tokens, the pair of its rows."""
    shifts = ptx.from_pair(bias, HALF)
    pairs = ()
    for i in gl.static_range(2):
        upper, lower = sums[i] * token_scales[i], sums[2 + i] * token_scales[i]
        pairs += (ptx.to_pair(upper * gains[0] + shifts[0], lower * gains[1] + shifts[1], HALF),)
    return pairs


@gluon.jit
def silu_times(gate: Value, up: Value, HALF: gl.constexpr) -> Value:
    a, b = ptx.from_pair(gate, HALF)
    return ptx.mul2(ptx.to_pair(a / (1 + gl.exp(-a)), b / (1 + gl.exp(-b)), HALF), up, HALF)
