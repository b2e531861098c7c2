"""Looking up 16-bit floats in registers: `prmt` picks four of eight bytes, so tables are split by byte."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value


@gluon.jit
def four_of(nibbles: Value, UPPER: gl.constexpr) -> Value:
    """The lower or the upper four of eight nibbles below 8, where `prmt` reads them.

    Read as fp16 they are a finite number, so a multiply by one moves them down and spares the integer pipe a shift.
    """
    return ptx.mul2(ptx.high_twice(nibbles), 0x3C003C00, "f16") if UPPER else nibbles


@gluon.jit
def to_pairs(low: Value, high: Value) -> Registers:
    """The upper row's pair and the lower row's, from four values' low and high bytes."""
    return ptx.permute(low, high, 0x5140), ptx.permute(low, high, 0x7362)
