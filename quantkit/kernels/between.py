"""A block's steps between its products, where the narrow loop cannot take them in.

torch's own kernels are slower at a few tokens, and keep the next product from starting early.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.launch import HALVES, Card, build, launch, load, pointer


@dataclass(frozen=True)
class Between:
    step: Literal["norm", "gate", "add"]
    half: str
    card: Card
    columns: int  # of the output

    block, warps = 4096, 8

    @property
    def blocks(self) -> int:
        return triton.cdiv(self.columns, self.block)

    def compile(self) -> Any:
        return build(between, self, self.card, self.warps, types=dict.fromkeys(("x", "other", "y"), pointer(self.half)))


def normalise(card: Card, x: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return _run("norm", card, x, gains, torch.empty_like(x), epsilon)


def gate(card: Card, x: Tensor) -> Tensor:
    """`silu(first half) * second half`."""
    return _run("gate", card, x, x, x.new_empty(len(x), x.shape[1] // 2))


def add(card: Card, x: Tensor, to: Tensor) -> Tensor:
    return _run("add", card, x, to, to)


def _run(step: Any, card: Card, x: Tensor, other: Tensor, y: Tensor, epsilon: float = 0.0) -> Tensor:
    plan = Between(step, HALVES[x.dtype], card, y.shape[1])
    launch(load(plan, x.device), len(x) * plan.blocks, x.device, x.data_ptr(), other.data_ptr(), y.data_ptr(), epsilon)
    return y


@triton.jit
def between(x: tl.tensor, other: tl.tensor, y: tl.tensor, epsilon: tl.float32, plan: tl.constexpr) -> None:
    """Values are rounded where transformers rounds them."""
    if plan.card.overlaps:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, lanes = (tl.program_id(0) // plan.blocks).to(tl.int64) * plan.columns, tl.arange(0, plan.block)
    at = tl.program_id(0) % plan.blocks * plan.block + lanes
    inside = at < plan.columns
    if plan.step == "norm":
        squares = tl.zeros([plan.block], tl.float32)
        for start in tl.static_range(0, plan.columns, plan.block):
            values = tl.load(x + row + start + lanes, start + lanes < plan.columns, 0.0).to(tl.float32)
            squares += values * values
        a, b = tl.load(x + row + at, inside), tl.load(other + at, inside)
        result = (a * tl.rsqrt(tl.sum(squares) / plan.columns + epsilon)).to(a.dtype) * b
    elif plan.step == "gate":
        a, b = tl.load(x + 2 * row + at, inside).to(tl.float32), tl.load(x + 2 * row + plan.columns + at, inside)
        result = (a * tl.sigmoid(a)).to(b.dtype) * b
    else:
        result = tl.load(x + row + at, inside) + tl.load(other + row + at, inside)
    tl.store(y + row + at, result, inside)
