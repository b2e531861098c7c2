"""Attention for one new token: q/k norms, RoPE, the write to the cache and the product, in one kernel.

Warps take turns at blocks of 16 keys from the live part of the cache, so the cost follows the length and not the
capacity, and they load their first block while the kernel before still runs. Their results meet in shared memory,
and those of a head's programs in global memory, where its last program waits for them and merges them in order.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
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


class Attend:
    """The twin of `quantkit.decode.attention.attend_in_torch`, for caches like `keys` and one stream at a time."""

    def __init__(self, keys: Tensor, group: int) -> None:
        batch, heads, _, width = keys.shape
        self.group, self.card = group, Card.of(keys.device)
        self.splits = max(1, min(MAX_SPLITS, 3 * self.card.processors // (batch * heads)))
        self.mailboxes = keys.new_zeros(batch * heads * self.splits, group * width, dtype=torch.float32)

    def __call__(
        self,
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
        batch, heads, capacity, width = keys.shape
        q_gains, k_gains, epsilon = norms or (None, None, None)
        kernel = load(Attention(HALVES[qkv.dtype], self.card, heads, self.group, width, scaling, epsilon), keys.device)
        out = qkv.new_empty(batch, heads * self.group * width)
        pointers = map(address, (qkv, keys, values, mask, length, rope, q_gains, k_gains, out, self.mailboxes))
        launch(kernel, len(self.mailboxes), keys.device, *pointers, capacity, window or capacity, self.splits)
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
        squares = ptx.sum_over_lanes(ptx.sum_of_squares(x, plan.half), 4)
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
def _merge(parts: Registers) -> Registers:
    """A part is four columns' weighted sums, the top score, and the sum of the weights. So is the result."""
    top = parts[0][4]
    for i in gl.static_range(1, len(parts)):
        top = gl.maximum(top, parts[i][4])
    sums = ptx.zeros(5, None)
    for i in gl.static_range(len(parts)):
        weight = gl.exp(parts[i][4] - top)
        sums = [sums[j] + weight * parts[i][j + j // 4] for j in (0, 1, 2, 3, 4)]
    return sums[0], sums[1], sums[2], sums[3], top, sums[4]


@gluon.jit
def _to_letter(plan: gl.constexpr, part: Registers) -> Registers:
    """A part in 16 bytes, which arrive whole: four results as two pairs, and two statistics. The last is never 0."""
    pairs = [ptx.to_pair(part[i] / part[5], part[i + 1] / part[5], plan.half) for i in (0, 2)]
    return pairs[0], pairs[1], part[4].to(gl.uint32, bitcast=True), part[5].to(gl.uint32, bitcast=True) | 1


@gluon.jit
def _from_letter(plan: gl.constexpr, letter: Registers, present: Value) -> Registers:
    peak, total = [letter[i].to(gl.float32, bitcast=True) for i in (2, 3)]
    sums = [value * total for value in ptx.from_pair(letter[0], plan.half) + ptx.from_pair(letter[1], plan.half)]
    return sums[0], sums[1], sums[2], sums[3], gl.where(present, peak, UNSEEN), total


@gluon.jit
def _collect(plan: gl.constexpr, part: Registers, mailbox: Value, senders: Value) -> Registers:
    """Wait for the letters of the programs before this one, merge them in order and empty their mailboxes.

    Watching for the data itself saves the fence and the atomic that a counter would take.
    """
    STRIDE: gl.constexpr = 4 * plan.group * plan.width
    for first in range(0, senders, 8):
        missing, letters = gl.to_tensor(True), (_to_letter(plan, part),) * 8
        while missing:
            missing, letters = gl.to_tensor(False), ()
            for i in gl.static_range(8):
                letters += (
                    ptx.load("relaxed.gpu.global", mailbox + (first + i) * STRIDE, 4, when=first + i < senders),
                )
            for i in gl.static_range(8):
                missing |= (first + i < senders) & (letters[i][3] == 0)
        parts = (part,)
        for i in gl.static_range(8):
            ptx.store("global", mailbox + (first + i) * STRIDE + 12, (0,), when=first + i < senders)
            parts += (_from_letter(plan, letters[i], first + i < senders),)
        part = _merge(parts)
    return part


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
    mailboxes: gl.int64,
    capacity: gl.int32,
    window: gl.int32,
    splits: gl.int32,
    plan: gl.constexpr,
) -> None:
    ROW: gl.constexpr = 2 * plan.width
    ptx.let_next_kernel_start(plan.card.overlaps)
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

    state = ((ptx.zeros(4, None),) * (plan.width // 16), gl.to_tensor(UNSEEN), gl.to_tensor(0.0))
    while start < old:
        state = _absorb(plan, state, q, block, lane)
        start += 16 * plan.warps * count
        if start < old:
            block = _load_block(plan, keys, values, mask, start, old - 1, lane)
    sums, peak, total = state
    total = ptx.sum_over_lanes(total, 4)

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
    ptx.sync_program()

    # From here on, a thread takes four columns of one query head at a time.
    for column in range(4 * ptx.thread(), plan.group * plan.width, 128 * plan.warps):
        parts = ()
        for other in gl.static_range(plan.warps):
            theirs = memory + other * plan.part_bytes + column // plan.width * plan.head_bytes
            columns = ptx.load("shared", theirs + column % plan.width * 4, 4, gl.float32)
            parts += (columns + ptx.load("shared", theirs + 4 * plan.width, 2, gl.float32),)
        part, mailbox = _merge(parts), mailboxes + 4 * (head * splits * (plan.group * plan.width) + column)
        if split < count - 1:
            ptx.store("relaxed.gpu.global", mailbox + split * (4 * plan.group * plan.width), _to_letter(plan, part))
        else:
            result = _to_letter(plan, _collect(plan, part, mailbox, split))[:2]
            ptx.store("global", out + head * (plan.group * ROW) + 2 * column, result)
