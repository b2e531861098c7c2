"""Attention for one new token: q/k norms, RoPE, the write to the cache and the product, in one kernel.

Programs split the live part of the cache, so the cost follows the length and not the capacity. Each loads its first
keys and values while the kernel before still runs. The last to finish merges the parts, in order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from quantkit.kernels import scratch
from quantkit.kernels.launch import HALVES, Card, build, launch, load, pointer

MAX_SPLITS = 16


@dataclass(frozen=True)
class Attention:
    half: str
    card: Card
    heads: int  # of keys and values
    group: int  # query heads that share one of those
    width: int  # of a head
    scaling: float
    epsilon: float | None  # of the q/k norms, if there are any

    block = 64  # keys at a time
    max_splits = MAX_SPLITS

    @property
    def padded_width(self) -> int:
        return max(16, triton.next_power_of_2(self.width))

    @property
    def padded_group(self) -> int:
        return triton.next_power_of_2(self.group)

    @property
    def rows(self) -> int:
        return max(16, self.padded_group)

    def compile(self) -> Any:
        types = dict.fromkeys(("qkv", "keys", "values", "cos", "sin", "q_gains", "k_gains", "out"), pointer(self.half))
        return build(attention, self, self.card, 4, mask="*i8", length="*i64", parts="*fp32", counters="*i32", **types)


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    length: Tensor,
    rope: tuple[Tensor, Tensor],
    norms: tuple[Tensor, Tensor, float] | None,
    scaling: float,
    window: int | None,
) -> Tensor:
    """The twin of `quantkit.decode.attention.attend_in_torch`."""
    (batch, heads, capacity, width), device, card = keys.shape, keys.device, Card.of(keys.device)
    q_gains, k_gains, epsilon = norms or (qkv, qkv, None)
    plan = Attention(HALVES[qkv.dtype], card, heads, qkv.shape[1] // (heads * width) - 2, width, scaling, epsilon)
    splits = max(1, min(MAX_SPLITS, card.processors // (batch * heads)))
    out = qkv.new_empty(batch, heads * plan.group * width)
    parts = qkv.new_empty(batch * heads * splits, plan.padded_group, plan.padded_width + 16, dtype=torch.float32)
    tensors = qkv, keys, values, mask, length, *rope, q_gains, k_gains, out, parts
    pointers = *(tensor.data_ptr() for tensor in tensors), scratch.counters(device)
    launch(load(plan, device), batch * heads * splits, device, *pointers, capacity, window or capacity, splits)
    return out


@triton.jit
def _load_block(
    plan: tl.constexpr, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tuple:
    key, column = start + tl.arange(0, plan.block), tl.arange(0, plan.padded_width)[None, :]
    at, present = key[:, None] * plan.width + column, (key < end)[:, None] & (column < plan.width)
    return tl.load(keys + at, present, 0.0), tl.load(values + at, present, 0.0), tl.load(mask + key, key < end, 0)


@triton.jit
def _load_both_ways(plan: tl.constexpr, heads: tl.tensor, present: tl.tensor) -> tl.tuple:
    """[rows, width], and the same with its halves swapped."""
    HALF: tl.constexpr = plan.width // 2
    column = tl.arange(0, plan.padded_width)[None, :]
    present &= column < plan.width
    return tl.load(heads + column, present, 0.0), tl.load(
        heads + tl.where(column < HALF, column + HALF, column - HALF), present, 0.0
    )


@triton.jit
def _rotate(plan: tl.constexpr, heads: tl.tuple, gains: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    x, swapped = heads
    if plan.epsilon is not None:
        factor = tl.rsqrt(tl.sum(x.to(tl.float32) * x, 1, keep_dims=True) / plan.width + plan.epsilon)
        x, swapped = (x * factor).to(x.dtype) * gains[0], (swapped * factor).to(x.dtype) * gains[1]
    return (x * cos + swapped * sin).to(x.dtype)


@triton.jit
def _merge(plan: tl.constexpr, parts: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A part is, for each query head, its normalised result and then the log of its softmax's denominator."""
    split, row = tl.arange(0, plan.max_splits)[:, None, None], tl.arange(0, plan.padded_group)[None, :, None]
    parts += (split * plan.padded_group + row) * (plan.padded_width + 16)
    results = tl.load(parts + tl.arange(0, plan.padded_width)[None, None, :], split < count, 0.0, cache_modifier=".cg")
    logs = tl.load(parts + plan.padded_width, split < count, -float("inf"), cache_modifier=".cg")
    weights = tl.exp(logs - tl.max(logs, 0, keep_dims=True))
    return tl.sum(results * weights, 0) / tl.sum(weights, 0)


@triton.jit
def attention(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_gains: tl.tensor,
    k_gains: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    capacity: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    plan: tl.constexpr,
) -> None:
    head, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    sequence, own = head // plan.heads, head % plan.heads
    keys, values = keys + head.to(tl.int64) * capacity * plan.width, values + head.to(tl.int64) * capacity * plan.width
    mask += sequence * capacity
    row, column = tl.arange(0, plan.rows)[:, None], tl.arange(0, plan.padded_width)[None, :]
    real, always = column < plan.width, tl.full([1, 1], True, tl.int1)

    old = tl.load(length).to(tl.int32)
    first = tl.maximum(0, old - window + 1)
    share = tl.maximum(1, tl.cdiv(old - first, splits * plan.block)) * plan.block
    count = tl.maximum(1, tl.cdiv(old - first, share))
    begin = first + split * share
    end = tl.minimum(old, begin + share)
    k, v, visible = _load_block(plan, keys, values, mask, begin, end)
    cosine = tl.load(cos + sequence * plan.width + column, real, 0.0).to(tl.float32)
    sine = tl.load(sin + sequence * plan.width + column, real, 0.0) * tl.where(column < plan.width // 2, -1.0, 1.0)
    q_gain, k_gain = (0, 0), (0, 0)
    if plan.epsilon is not None:
        q_gain, k_gain = _load_both_ways(plan, q_gains, always), _load_both_ways(plan, k_gains, always)

    if plan.card.overlaps:  # in this order, the next kernel finds every processor equally free
        gdc_wait()
        gdc_launch_dependents()
    if split < count:
        qkv += sequence * ((plan.group + 2) * plan.heads * plan.width)
        q = _load_both_ways(plan, qkv + (own * plan.group + row) * plan.width, row < plan.group)
        new_k = _load_both_ways(plan, qkv + (plan.heads * plan.group + own) * plan.width, always)
        new_v = tl.load(qkv + (plan.heads * (plan.group + 1) + own) * plan.width + column, real, 0.0)
        queries, new_key = _rotate(plan, q, q_gain, cosine, sine), _rotate(plan, new_k, k_gain, cosine, sine)
        tl.store(keys + old * plan.width + column, new_key, real & (split == 0))
        tl.store(values + old * plan.width + column, new_v, real & (split == 0))

        # The running softmax starts from the new token, which every split sees with an equal share of its weight.
        peak = tl.sum(queries.to(tl.float32) * new_key, 1, keep_dims=True) * plan.scaling
        total = tl.zeros_like(peak) + 1 / count
        result = total * new_v
        for start in range(begin, end, plan.block):
            scores = tl.where(visible[None, :] != 0, tl.dot(queries, tl.trans(k)) * plan.scaling, -float("inf"))
            present = v
            k, v, visible = _load_block(plan, keys, values, mask, start + plan.block, end)
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, decay = tl.exp(scores - higher), tl.exp(peak - higher)
            result = tl.dot(weights.to(v.dtype), present, result * decay)
            total, peak = total * decay + tl.sum(weights, 1, keep_dims=True), higher

        out += head * (plan.group * plan.width)
        if count == 1:
            tl.store(out + row * plan.width + column, result / total, real & (row < plan.group))
        else:
            parts += head * splits * (plan.padded_group * (plan.padded_width + 16))
            mine = parts + (split * plan.padded_group + row) * (plan.padded_width + 16)
            tl.store(mine + column, result / total, row < plan.padded_group)
            tl.store(mine + plan.padded_width, peak + tl.log(total), row < plan.padded_group)
            tl.debug_barrier()
            if tl.atomic_add(counters + head, 1) == count - 1:
                kept = tl.arange(0, plan.padded_group)[:, None]
                tl.store(out + kept * plan.width + column, _merge(plan, parts, count), real & (kept < plan.group))
                tl.store(counters + head, 0)
