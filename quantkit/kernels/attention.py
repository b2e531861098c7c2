"""Attention for one new token: q/k norms, RoPE, the write to the cache and the product, in one kernel.

Warps take turns at blocks of 16 keys from the live part of the cache, so the cost follows the length and not the
capacity, and they load their first block while the kernel before still runs. Their results meet in shared memory,
and those of a head's programs in global memory, where the last to finish merges them in order.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx, scratch
from quantkit.kernels.launch import HALVES, Card, address, build, launch, load
from quantkit.kernels.ptx import Registers, Value

MAX_SPLITS = 16
UNSEEN = gl.constexpr(-1e30)  # the score of a hidden key: finite, so that a difference of two is not NaN


@dataclass(frozen=True)
class Attention:
    half: str
    card: Card
    heads: int  # of keys and values
    group: int  # query heads that share one of those: at most 8, an MMA's columns
    width: int  # of a head: a multiple of 64, so that RoPE's partners are in one lane
    scaling: float
    epsilon: float | None  # of the q/k norms, if there are any

    warps = 4

    @property
    def head_bytes(self) -> int:
        """Of a part, for one query head: the weighted sum of values, the top score and the sum of the weights."""
        return 4 * self.width + 16

    @property
    def part_bytes(self) -> int:
        return self.group * self.head_bytes

    @property
    def kilobytes(self) -> int:
        return math.ceil(self.warps * self.part_bytes / 1024)

    def compile(self) -> Any:
        return build(attention, self, self.card, self.warps)


def fits(dtype: torch.dtype, group: int, width: int) -> bool:
    return dtype in HALVES and group <= 8 and width in (64, 128, 192, 256)


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    length: Tensor,
    rope: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    scaling: float,
    window: int | None,
) -> Tensor:
    """The twin of `quantkit.decode.attention.attend_in_torch`."""
    (batch, heads, capacity, width), device, card = keys.shape, keys.device, Card.of(keys.device)
    q_gains, k_gains, epsilon = norms or (None, None, None)
    plan = Attention(HALVES[qkv.dtype], card, heads, qkv.shape[1] // (heads * width) - 2, width, scaling, epsilon)
    splits = max(1, min(MAX_SPLITS, 3 * card.processors // (batch * heads)))
    out = qkv.new_empty(batch, heads * plan.group * width)
    parts = qkv.new_empty(batch * heads * splits, plan.part_bytes, dtype=torch.uint8)
    pointers = map(address, (qkv, keys, values, mask, length, rope, q_gains, k_gains, out, parts))
    launch(
        load(plan, device),
        len(parts),
        device,
        *pointers,
        scratch.counters(device),
        capacity,
        window or capacity,
        splits,
    )
    return out


@gluon.jit
def _load_row(row: Value, STRIDE: gl.constexpr, BYTES: gl.constexpr) -> Registers:
    """16 bytes of every STRIDE."""
    words = ()
    for at in gl.static_range(0, BYTES, STRIDE):
        words += ptx.load("global", row + at, 4)
    return words


@gluon.jit
def _store_row(row: Value, words: Registers, STRIDE: gl.constexpr, when: Value) -> None:
    for i in gl.static_range(0, len(words), 4):
        ptx.store("global", row + i // 4 * STRIDE, words[i : i + 4], when=when)


@gluon.jit
def _load_block(
    plan: gl.constexpr, keys: Value, values: Value, mask: Value, start: Value, last: Value, lane: Value
) -> Registers:
    """Lane 4g + t gets a quarter of keys g and g + 8, and an eighth of the values whose scores it will hold."""
    ROW: gl.constexpr = 2 * plan.width
    k = [_load_row(keys + gl.minimum(start + (lane >> 2) + i, last) * ROW + (lane & 3) * 16, 64, ROW) for i in (0, 8)]
    mine = [start + 2 * (lane & 3) + i for i in (0, 1, 8, 9)]
    v = [_load_row(values + gl.minimum(key, last) * ROW + (lane >> 2) * 16, 128, ROW) for key in mine]
    return k, v, [(ptx.load_byte(mask + gl.minimum(key, last)) != 0) & (key <= last) for key in mine]


@gluon.jit
def _rotate(plan: gl.constexpr, x: Registers, gains: Value, cos: Registers, sin: Registers, lane: Value) -> Registers:
    """The norm, if there is one, and RoPE, rounded where transformers rounds them."""
    if plan.epsilon is not None:
        squares = ptx.sum_of_squares(x, plan.half)
        for i in gl.static_range(2):
            squares += ptx.from_lane_xor(squares, 1 << i)
        factor = gl.rsqrt(squares * (1 / plan.width) + plan.epsilon)
        x = ptx.rescale(x, factor, _load_row(gains + (lane & 3) * 16, 64, 2 * plan.width), plan.half)
    first, second = (), ()
    for i in gl.static_range(len(cos)):
        a, b = x[i], x[len(cos) + i]
        first += (ptx.sub2(ptx.mul2(a, cos[i], plan.half), ptx.mul2(b, sin[i], plan.half), plan.half),)
        second += (ptx.add2(ptx.mul2(b, cos[i], plan.half), ptx.mul2(a, sin[i], plan.half), plan.half),)
    return first + second


@gluon.jit
def _absorb(plan: gl.constexpr, state: Registers, q: Registers, block: Registers, lane: Value) -> Registers:
    """One step of the running softmax. `peak` and `total` are query head g's, and `sums` those of 2t and 2t + 1."""
    sums, peak, total = state
    k, v, visible = block
    scores = ()
    for i in gl.static_range(2):
        products = ptx.zeros(4, None)
        for j in gl.static_range(0, len(q), 2):
            products = ptx.mma(products, (q[j], 0, q[j + 1], 0), k[i][j : j + 2], plan.half)
        scores += [gl.where(visible[2 * i + j], products[j] * plan.scaling, UNSEEN) for j in (0, 1)]
    top = gl.maximum(gl.maximum(gl.maximum(scores[0], scores[1]), gl.maximum(scores[2], scores[3])), peak)
    for i in gl.static_range(2):
        top = gl.maximum(top, ptx.from_lane_xor(top, 1 << i))
    decay, weights = gl.exp(peak - top), [gl.exp(score - top) for score in scores]
    decays = [ptx.from_lane(decay, 8 * (lane & 3) + i) for i in (0, 4)]
    b = (ptx.to_pair(weights[0], weights[1], plan.half), ptx.to_pair(weights[2], weights[3], plan.half))
    updated = ()
    for i in gl.static_range(len(v[0])):  # the values, transposed, are the left operand
        a = [ptx.permute(v[j // 2 * 2][i], v[j // 2 * 2 + 1][i], 0x7632 if j % 2 else 0x5410) for j in (0, 1, 2, 3)]
        updated += (ptx.mma([sums[i][j] * decays[j % 2] for j in (0, 1, 2, 3)], a, b, plan.half),)
    return updated, top, total * decay + (weights[0] + weights[1]) + (weights[2] + weights[3])


@gluon.jit
def _merge(
    plan: gl.constexpr, SPACE: gl.constexpr, head: Value, column: Value, count: Value, AT_ONCE: gl.constexpr
) -> Registers:
    """Four columns of one query head, over `count` parts: their sums, the top score and the sum of the weights."""
    sums, peak, total = ptx.zeros(4, None), gl.to_tensor(UNSEEN), 0.0
    for first in range(0, count, AT_ONCE):
        loaded, top = (), peak
        for i in gl.static_range(AT_ONCE):
            part = head + gl.minimum(first + i, count - 1) * plan.part_bytes
            loaded += (
                ptx.load(SPACE, part + 4 * column, 4, gl.float32)
                + ptx.load(SPACE, part + 4 * plan.width, 2, gl.float32),
            )
        for i in gl.static_range(AT_ONCE):
            top = gl.maximum(top, loaded[i][4])
        decay = gl.exp(peak - top)
        sums, peak, total = [value * decay for value in sums], top, total * decay
        for i in gl.static_range(AT_ONCE):
            weight = gl.where(first + i < count, gl.exp(loaded[i][4] - top), 0.0)
            sums, total = [sums[j] + weight * loaded[i][j] for j in (0, 1, 2, 3)], total + weight * loaded[i][5]
    return sums, peak, total


@gluon.jit
def attention(
    qkv: gl.int64,
    keys: gl.int64,
    values: gl.int64,
    mask: gl.int64,
    length: gl.int64,
    rope: gl.int64,
    q_gains: gl.int64,
    k_gains: gl.int64,
    out: gl.int64,
    parts: gl.int64,
    counters: gl.int64,
    capacity: gl.int32,
    window: gl.int32,
    splits: gl.int32,
    plan: gl.constexpr,
) -> None:
    ROW: gl.constexpr = 2 * plan.width
    warp, lane = ptx.warp_and_lane()
    head, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    sequence, own = head // plan.heads, head % plan.heads
    keys, values = keys + head.to(gl.int64) * capacity * ROW, values + head.to(gl.int64) * capacity * ROW
    mask, qkv = mask + sequence * capacity, qkv + sequence * ((plan.group + 2) * plan.heads * ROW)

    # Block -1 is the new token. The others are the old ones within the window.
    old = ptx.load("global", length, 1, gl.int32)[0]
    first = gl.maximum(0, old - window + 1)
    count = gl.minimum(splits, ((old - first + 15) // 16 + plan.warps) // plan.warps)
    if split >= count:
        return
    start = first + 16 * (split * plan.warps + warp - 1)
    block = _load_block(plan, keys, values, mask, gl.maximum(start, first), gl.maximum(old - 1, 0), lane)
    cos, sin = [_load_row(rope + (2 * sequence + i) * ROW + (lane & 3) * 16, 64, ROW // 2) for i in (0, 1)]

    ptx.wait_for_previous_kernel(plan.card.overlaps)
    q = _load_row(qkv + (own * plan.group + gl.minimum(lane >> 2, plan.group - 1)) * ROW + (lane & 3) * 16, 64, ROW)
    if start < first:
        k = _load_row(qkv + (plan.heads * plan.group + own) * ROW + (lane & 3) * 16, 64, ROW)
        v = _load_row(qkv + (plan.heads * (plan.group + 1) + own) * ROW + (lane >> 2) * 16, 128, ROW)
        k = _rotate(plan, k, k_gains, cos, sin, lane)
        _store_row(keys + old * ROW + (lane & 3) * 16, k, 64, lane < 4)
        _store_row(values + old * ROW + (lane >> 2) * 16, v, 128, lane & 3 == 0)
        block = (k, k), (v, v, v, v), [(lane & 3) + i == 0 for i in (0, 1, 8, 9)]
    q = _rotate(plan, q, q_gains, cos, sin, lane)
    ptx.let_next_kernel_start(plan.card.overlaps)  # any sooner, and q would queue behind that kernel's weights

    state = ((ptx.zeros(4, None),) * (plan.width // 16), gl.to_tensor(UNSEEN), gl.to_tensor(0.0))
    while start < old:
        state = _absorb(plan, state, q, block, lane)
        start += 16 * plan.warps * count
        if start < old:
            block = _load_block(plan, keys, values, mask, start, old - 1, lane)
    sums, peak, total = state
    for i in gl.static_range(2):
        total += ptx.from_lane_xor(total, 1 << i)

    memory = ptx.shared_memory(plan.kilobytes)
    mine = memory + warp * plan.part_bytes
    ptx.store(
        "shared",
        mine + (lane >> 2) * plan.head_bytes + 4 * plan.width,
        (peak, total),
        when=(lane & 3 == 0) & (lane >> 2 < plan.group),
    )
    for i in gl.static_range(0, len(sums), 2):
        for j in gl.static_range(2):
            at = mine + (2 * (lane & 3) + j) * plan.head_bytes + 4 * (i // 4 * 64 + (lane >> 2) * 8 + i % 4 * 2)
            ptx.store(
                "shared",
                at,
                (sums[i][j], sums[i][2 + j], sums[i + 1][j], sums[i + 1][2 + j]),
                when=2 * (lane & 3) + j < plan.group,
            )
    ptx.sync_threads(0, 32 * plan.warps)
    _finish(
        plan,
        memory,
        parts + head * splits * plan.part_bytes,
        counters + 4 * (head * plan.warps + warp),
        out + head * (plan.group * ROW),
        split,
        count,
    )


@gluon.jit
def _store_output(plan: gl.constexpr, out: Value, sums: Registers, total: Value) -> None:
    ptx.store("global", out, [ptx.to_pair(sums[i] / total, sums[i + 1] / total, plan.half) for i in (0, 2)])


@gluon.jit
def _finish(
    plan: gl.constexpr, memory: Value, parts: Value, counter: Value, out: Value, split: Value, count: Value
) -> None:
    """A thread takes four columns of a query head at a time, and a warp needs only what the same warp stored."""
    SIZE: gl.constexpr = plan.group * plan.width
    for at in range(4 * ptx.thread(), SIZE, 128 * plan.warps):
        head, column = at // plan.width * plan.head_bytes, at % plan.width
        sums, peak, total = _merge(plan, "shared", memory + head, column, plan.warps, plan.warps)
        if count == 1:
            _store_output(plan, out + 2 * at, sums, total)
        else:
            ptx.store("global.cg", parts + split * plan.part_bytes + head + 4 * column, sums)
            ptx.store("global.cg", parts + split * plan.part_bytes + head + 4 * plan.width, (peak, total))
    if count == 1:
        return
    if scratch.is_last(counter, count):
        for at in range(4 * ptx.thread(), SIZE, 128 * plan.warps):
            merged = _merge(plan, "global.cg", parts + at // plan.width * plan.head_bytes, at % plan.width, count, 8)
            _store_output(plan, out + 2 * at, merged[0], merged[2])
