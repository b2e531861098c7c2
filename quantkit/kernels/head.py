"""The last norm and an unquantised head for one token: the largest single read of a step, and cuBLAS's is slower."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.launch import HALVES, Card, build, launch, load, pointer


@dataclass(frozen=True)
class Head:
    half: str
    card: Card
    columns: int

    rows, block, warps = 4, 2048, 8

    def compile(self) -> Any:
        return build(
            head, self, self.card, self.warps, types=dict.fromkeys(("x", "gains", "weight", "y"), pointer(self.half))
        )


def normed_product(x: Tensor, gains: Tensor, epsilon: float, weight: Tensor) -> Tensor | None:
    """`rms_norm(x) @ weight.T`, or None where this kernel is not the one for it."""
    aligned = all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (x, gains, weight))
    if len(x) != 1 or x.dtype not in HALVES or weight.dtype != x.dtype or not aligned:
        return None
    plan, y = Head(HALVES[x.dtype], Card.of(x.device), x.shape[1]), x.new_empty(1, len(weight))
    pointers = map(torch.Tensor.data_ptr, (x, gains, weight, y))
    launch(load(plan, x.device), triton.cdiv(len(weight), plan.rows), x.device, *pointers, len(weight), epsilon)
    return y


@triton.jit
def head(
    x: tl.tensor,
    gains: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,
    epsilon: tl.float32,
    plan: tl.constexpr,
) -> None:
    if plan.card.overlaps:
        tl.extra.cuda.gdc_wait()
    row, at = tl.program_id(0) * plan.rows + tl.arange(0, plan.rows), tl.arange(0, plan.block)
    weight += tl.minimum(row, rows - 1).to(tl.int64)[:, None] * plan.columns + at
    sums, squares = tl.zeros([plan.rows, plan.block], tl.float32), tl.zeros([plan.block], tl.float32)
    for start in tl.static_range(0, plan.columns, plan.block):
        inside = start + at < plan.columns
        values = tl.load(x + start + at, inside, 0.0).to(tl.float32)
        squares += values * values
        values *= tl.load(gains + start + at, inside, 0.0)
        sums += tl.load(weight + start, inside[None, :], 0.0, eviction_policy="evict_first") * values[None, :]
    tl.store(y + row, tl.sum(sums, 1) * tl.rsqrt(tl.sum(squares) / plan.columns + epsilon), row < rows)
