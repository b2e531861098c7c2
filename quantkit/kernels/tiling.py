"""How the wide loop covers a product: the tile and the shares that a small cost model finds fastest."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import Decoder
from quantkit.kernels.wide import Wide
from quantkit.kernels.work import POINT

# The tiles: for each (strips, groups), their tokens.
TILES = {
    (4, 1): (16, 32, 64),
    (4, 2): (*range(16, 209, 16),),
    (8, 1): (*range(96, 192, 8), *range(192, 289, 16)),
    (8, 2): (64,),
    (12, 1): (96, 128, 160, 176),
}
MAX_PARTS = 8  # of a shared tile
# Each tile is a kernel to compile. Up to the last of these token counts, a layer keeps to the few that serve them best.
COMMON_TOKENS, FEW = (9, 16, 32, 64, 128, 192, 208, 256, 300), 6


class Tiling(NamedTuple):
    """y as `rows` by `columns` tiles."""

    plan: Wide
    columns: int
    rows: int
    steps: int  # in a tile
    shared: int = 0  # tiles, whose steps go in equal shares to `sharers` programs. The rest they take in turns.
    sharers: int = 0

    @property
    def tiles(self) -> int:
        return self.columns * self.rows

    @property
    def programs(self) -> int:
        return max(self.sharers, min(self.tiles - self.shared, self.plan.places))

    @property
    def grid(self) -> tuple[int, ...]:
        share = -(-(self.shared * self.steps << POINT.value) // self.sharers) if self.sharers else 0
        return self.columns, self.rows, self.steps, self.shared, share

    @property
    def scratch_bytes(self) -> int:
        return self.sharers * self.plan.part_bytes

    @property
    def time(self) -> float:
        """Microseconds, fitted to timings on an H100."""
        plan, processors = self.plan, self.plan.card.processors
        share = self.shared / self.sharers if self.shared else 0.0  # in tiles
        is_ragged = self.shared > 0 and self.sharers % self.shared > 0  # shares cross from tile to tile
        turns, shares = math.ceil((self.tiles - self.shared) / processors), math.ceil(self.sharers / processors)
        steps = turns * self.steps + shares * math.ceil(share * self.steps)  # like those two, of the busiest processor
        busy = self.tiles * self.steps / (steps * processors)

        # The loop takes about as long as the slowest of arithmetic, memory and L2.
        cell = _slowest(3, 0.01 + 0.00025 * plan.decoder.instructions, 0.00036 * plan.tokens)  # decoding, multiplying
        arithmetic = steps * plan.warps * plan.cells * cell * (0.76 + 0.24 * busy)  # idle ones leave the others power
        arithmetic *= 1 + 0.3 * ((turns + shares) % plan.residents) / (turns + shares)  # four warps cannot fill one
        memory = self.steps * self.columns * plan.slot_bytes / 3.25e6
        memory += self.steps * self.rows * plan.x_step_bytes / 1e6
        strays = is_ragged * max(0.25, 1 - share) * self.shared / self.tiles  # they read x out of step with the rest
        cache = steps * (plan.slot_bytes + plan.x_step_bytes) / 128e3 * (1 + strays * busy)

        size = plan.sums_bytes / 2**16
        storing = (turns + shares * math.ceil(share)) * (0.37 + size * (0.17 if plan.stages_output else 0.57))
        helpers = max(1, 1 / share - 1 + is_ragged) if share else 0
        adding = 1.3 + size * (0.7 * helpers + (0.75 if share > 1 else 1.2)) if share else 0
        starting = 1.5 if plan.warps > 8 else 1
        return starting + _slowest(5, arithmetic, memory, cache) + storing + adding


def fastest(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Tiling:
    usable = plans(decoder, half, card, records)
    if tokens <= COMMON_TOKENS[-1]:
        usable = _few(usable, records, strips)
    return min(tilings(usable, records, strips, tokens), key=lambda tiling: tiling.time)


def tilings(plans: tuple[Wide, ...], records: int, strips: int, tokens: int) -> Iterator[Tiling]:
    """A last round of whole tiles may keep few processors busy, so its tiles can be shared instead."""
    for plan in plans:
        if plan.box_tokens > max(8, tokens):  # it would read past x
            continue
        steps = records // (plan.unroll * plan.groups)
        yield (whole := Tiling(plan, math.ceil(strips / plan.strips), math.ceil(tokens / plan.tokens), steps))
        if (rest := whole.tiles % plan.places) and steps > 1:
            parts = min(MAX_PARTS, steps)
            room = min(parts, plan.places // rest)
            for sharers in {room // 2 * rest, room * rest, min(parts * rest, plan.places)}:
                if sharers > rest:
                    yield whole._replace(shared=rest, sharers=sharers)
            if whole.tiles > rest:  # with the round before, so that no tile is cut in more than two
                yield whole._replace(shared=rest + plan.places, sharers=plan.places)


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
        plan: [min((t.time for t in tilings((plan,), records, strips, n)), default=math.inf) for n in COMMON_TOKENS]
        for plan in plans
    }

    def without(plan: Wide) -> float:
        return math.prod(map(min, zip(*(row for other, row in times.items() if other is not plan), strict=True)))

    while len(times) > FEW:
        del times[min(times, key=without)]
    return tuple(times)


def _slowest(power: int, *times: float) -> float:
    """Work that overlaps still hinders the rest, and the more so for a low `power`."""
    return math.pow(sum(time**power for time in times), 1 / power)
