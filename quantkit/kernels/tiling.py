"""How the wide loop covers a product: the one or two launches that a small cost model finds fastest."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import Decoder
from quantkit.kernels.wide import Wide
from quantkit.kernels.work import POINT

# The tiles: for each (strips, groups), their tokens.
TILES = {
    (4, 1): (16, 32, 64),
    (4, 2): (*range(16, 257, 16),),
    (8, 1): (*range(88, 192, 8), *range(192, 289, 16)),
    (8, 2): (16, 32, 64),
    (12, 1): (*range(96, 177, 16),),
}
MAX_PARTS = 8  # of a shared tile
MAX_ROUNDS = 8  # of tiles, past which sharing them gains too little
MAX_RAGGED_BYTES = 2**24  # of x, where shares cross from tile to tile. More would not stay in L2.
MAX_TRIES = 8  # of ways to make two launches
# Each tile is a kernel to compile. Up to the last of these token counts, a layer keeps to the few that serve them best.
COMMON_TOKENS, FEW = (9, 16, 32, 64, 128, 192, 256, 300), 6


class Tiling(NamedTuple):
    """One launch: a block of y that is `rows` by `columns` tiles."""

    plan: Wide
    first_strip: int
    first_token: int
    columns: int
    rows: int
    steps: int  # in a tile
    sharers: int = 0  # programs that take equal shares of all the steps. With none, they take turns at whole tiles.

    @property
    def tiles(self) -> int:
        return self.columns * self.rows

    @property
    def shares(self) -> int:
        """Into which the steps are cut: one for each sharer, or else one for each tile."""
        return self.sharers or self.tiles

    @property
    def programs(self) -> int:
        return min(self.shares, self.plan.places)

    @property
    def grid(self) -> tuple[int, ...]:
        share = -(-(self.tiles * self.steps << POINT.value) // self.shares)
        return *self[1:-1], share

    @property
    def area(self) -> int:
        """Strips times tokens."""
        return self.tiles * self.plan.strips * self.plan.tokens

    @property
    def scratch_floats(self) -> int:
        return 2 * self.sharers * self.plan.sums_bytes // 4

    @property
    def time(self) -> float:
        """Microseconds, fitted to timings on an H100."""
        plan, tiles, shares = self.plan, self.tiles, self.shares
        turns = math.ceil(shares / plan.card.processors)
        is_ragged = self.sharers % tiles > 0  # shares cross from tile to tile

        # The loop takes about as long as the slowest of arithmetic, memory and L2.
        decoding, multiplying = 0.02 if plan.decoder.is_quick else 0.024, 0.00031 * plan.tokens  # a cell of one strip
        cells = turns * math.ceil(self.steps * tiles / shares) * plan.groups * plan.cells * plan.strips
        arithmetic = cells * math.hypot(decoding, multiplying)
        arithmetic *= 0.92 + 0.08 * shares / (turns * plan.card.processors)  # idle ones leave the others more power
        arithmetic *= 1 + 0.75 * (turns % plan.residents) / turns  # four warps alone cannot fill a processor
        memory = self.columns * self.steps * plan.slot_bytes / 3e6
        rate = 10e6 if is_ragged else 16e6  # programs that read the same columns of x together are served together
        cache = tiles * self.steps * (plan.slot_bytes + plan.x_step_bytes) / rate

        size = plan.sums_bytes / 2**16
        pieces = turns * max(1, tiles / shares + is_ragged)
        storing = pieces * (0.28 + size * (0.15 if plan.stages_output else 0.5))
        adding = 1.2 + size * (1.2 + 0.7 * max(2, shares / tiles)) + is_ragged * (0.4 + 0.9 * size)
        starting = 1.1 + 0.02 * plan.all_warps
        return starting + (arithmetic**4 + memory**4 + cache**4) ** 0.25 + storing + (adding if self.sharers else 0)


def cover(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> tuple[Tiling, ...]:
    """Large tiles may leave a last round that keeps few processors busy. Smaller ones then take what is left."""
    usable = plans(decoder, half, card, records)
    if tokens <= COMMON_TOKENS[-1]:
        usable = for_rest = _few(usable, records, strips)
    else:  # the rest is too little to be worth many kernels
        for_rest = tuple(plan for plan in usable if plan.tokens % 64 == 0 or plan.tokens in (16, 32, 96))
    wholes = [*tilings(usable, records, strips, tokens)]
    best: tuple[Tiling, ...] = (min(wholes, key=_time),)
    starts = [start for whole in wholes if not whole.sharers for start in _full_rounds(whole)]
    # The rest is at best as quick for its size. Stopping on that keeps a new prompt length cheap to plan.
    bounds = [most.time * max(1, strips * tokens / most.area) for most, _ in starts]
    for bound, (most, corner) in sorted(zip(bounds, starts, strict=True), key=itemgetter(0))[:MAX_TRIES]:
        if bound < _time(*best):
            rest = min(tilings(for_rest, records, strips, tokens, *corner), key=_time)
            best = min(best, (most, rest), key=lambda launches: _time(*launches))
    return best


def _full_rounds(whole: Tiling) -> Iterator[tuple[Tiling, tuple[int, int]]]:
    """As many of its columns, or of its rows, as leave out the last round, and the corner at which the rest begins."""
    full = whole.tiles - whole.tiles % whole.plan.places
    if 0 < (columns := full // whole.rows) < whole.columns:
        yield whole._replace(columns=columns), (columns * whole.plan.strips, 0)
    if 0 < (rows := full // whole.columns) < whole.rows:
        yield whole._replace(rows=rows), (0, rows * whole.plan.tokens)


def tilings(
    plans: tuple[Wide, ...], records: int, strips: int, tokens: int, first_strip: int = 0, first_token: int = 0
) -> Iterator[Tiling]:
    """The single launches that cover y from this corner on."""
    for plan in plans:
        if plan.box_tokens > max(8, tokens):  # it would read past x
            continue
        steps = records // (plan.unroll * plan.groups)
        columns, rows = math.ceil((strips - first_strip) / plan.strips), math.ceil((tokens - first_token) / plan.tokens)
        whole, tiles = Tiling(plan, first_strip, first_token, columns, rows, steps), columns * rows
        yield whole
        if plan.shares_tiles and tiles < MAX_ROUNDS * plan.places:
            parts = min(MAX_PARTS, steps)
            room = min(parts, plan.places // tiles)
            may_cross = rows * steps * plan.x_step_bytes <= MAX_RAGGED_BYTES
            for sharers in {room // 2 * tiles, room * tiles, may_cross * min(parts * tiles, plan.places)}:
                if sharers and tiles % sharers:
                    yield whole._replace(sharers=sharers)


@functools.cache
def plans(decoder: Decoder, half: str, card: Card, records: int) -> tuple[Wide, ...]:
    found = []
    for tokens, strips, groups in [(tokens, *warps) for warps, counts in TILES.items() for tokens in counts]:
        plan = Wide(decoder, half, card, tokens, 2, strips, groups)
        if (
            records % (2 * groups)
            or plan.x_slots < 3 * plan.x_gap
            or plan.step_bytes > 2200
            or (plan.cells > 2 and tokens > 32)
        ):
            plan = replace(plan, unroll=1)
        # With fewer cells than slots, a warp could stage two tiles before another has staged one.
        if plan.sums_bytes > 2**16 and records * decoder.cells >= plan.x_slots:
            plan = replace(plan, stages_output=True)
        if decoder.operand == "s8" and plan.mma_tokens % 16:  # integer MMAs come in fewer widths
            continue
        if groups > 1 and (records % groups or plan.sums_bytes > plan.x_slot_bytes):  # they add up through one slot
            continue
        if plan.slots >= 2 and plan.x_slots > max(1, plan.borrowed_slots):
            found.append(plan)
    return tuple(found)


@functools.cache
def _few(plans: tuple[Wide, ...], records: int, strips: int) -> tuple[Wide, ...]:
    """Drop the tile that is missed least, until few are left."""
    times = {
        plan: [min(map(_time, tilings((plan,), records, strips, n)), default=math.inf) for n in COMMON_TOKENS]
        for plan in plans
    }

    def without(plan: Wide) -> float:
        return math.prod(map(min, zip(*(row for other, row in times.items() if other is not plan), strict=True)))

    while len(times) > FEW:
        del times[min(times, key=without)]
    return tuple(times)


def _time(*launches: Tiling) -> float:
    return sum(launch.time for launch in launches)
