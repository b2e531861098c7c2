"""Rounding each token's activations to INT8 or E4M3, for the 8-bit tensor cores."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice

from quantkit.kernels.launch import Card, build, pointer

MAX_BLOCK = 2**14  # a row up to this long is read once


@dataclass(frozen=True)
class RoundTokens:
    operand: str
    half: str
    card: Card
    columns: int

    @property
    def block(self) -> int:
        return min(MAX_BLOCK, triton.next_power_of_2(self.columns))

    def compile(self) -> Any:
        types = {"x": pointer(self.half), "out": "*i8" if self.operand == "s8" else "*fp8e4nv", "scales": "*fp32"}
        return build(round_tokens, self, self.card, 8 if self.block > 2048 else 4, types=types)


@triton.jit
def round_tokens(x: tl.tensor, out: tl.tensor, scales: tl.tensor, plan: tl.constexpr) -> None:
    gdc_wait()
    gdc_launch_dependents()
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, plan.block)
    x, out = x + token * plan.columns, out + token * plan.columns
    values = tl.load(x + at, at < plan.columns, 0.0)
    peak = tl.max(tl.abs(values.to(tl.float32)))
    for start in tl.static_range(plan.block, plan.columns, plan.block):
        peak = tl.maximum(peak, tl.max(tl.abs(tl.load(x + start + at, start + at < plan.columns, 0.0).to(tl.float32))))
    scale = tl.maximum(peak / (127.0 if plan.operand == "s8" else 448.0), 2.0**-126)
    tl.store(scales + token, scale)
    for start in tl.static_range(0, plan.columns, plan.block):
        if start > 0:
            values = tl.load(x + start + at, start + at < plan.columns, 0.0)
        units = values.to(tl.float32) * (1 / scale)
        units = libdevice.float2int_rn(units) if plan.operand == "s8" else units
        tl.store(out + start + at, units.to(out.dtype.element_ty), start + at < plan.columns)
