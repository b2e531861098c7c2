"""How the wide loop covers a product: the one or two launches that a small cost model finds fastest."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import STRIP, Decoder
from quantkit.kernels.wide import Wide

# The tiles, as (tokens, strips, groups), and the microseconds in which an H100's processor multiplies one cell of each.
CELL_TIMES = {
    (16, 4, 1): 0.086,
    (16, 4, 2): 0.09,
    (16, 16, 1): 0.32,
    (32, 4, 1): 0.093,
    (32, 4, 2): 0.1,
    (32, 16, 1): 0.36,
    (64, 4, 1): 0.124,
    (64, 4, 2): 0.13,
    (64, 8, 2): 0.225,
    (64, 16, 1): 0.44,
    (80, 4, 2): 0.145,
    (96, 4, 2): 0.158,
    (112, 4, 2): 0.172,
    (128, 4, 2): 0.186,
    (96, 8, 1): 0.295,
    (112, 8, 1): 0.32,
    (128, 8, 1): 0.345,
    (144, 8, 1): 0.375,
    (160, 8, 1): 0.405,
    (176, 8, 1): 0.45,
    (192, 8, 1): 0.49,
    (208, 8, 1): 0.53,
    (224, 8, 1): 0.555,
    (256, 8, 1): 0.63,
}
MAX_SPLITS = 8
# Each tile is a kernel to compile. Up to the last of these token counts, a layer keeps to the few that serve them best.
COMMON_TOKENS, FEW = (9, 16, 24, 32, 40, 48, 64, 96, 128, 160, 192, 256, 300), 6


class Tiling(NamedTuple):
    """One launch: a block of y that is `rows` by `columns` tiles, each in `splits` pieces."""

    plan: Wide
    steps: int  # in a strip
    first_strip: int
    first_token: int
    columns: int
    rows: int
    splits: int

    @property
    def pieces(self) -> int:
        return self.columns * self.rows * self.splits

    @property
    def programs(self) -> int:
        return min(self.pieces, self.plan.places)

    @property
    def area(self) -> int:
        """Strips times tokens."""
        return self.columns * self.plan.strips * self.rows * self.plan.tokens

    @property
    def scratch_floats(self) -> int:
        return self.pieces * self.plan.strips * STRIP * self.plan.tokens if self.splits > 1 else 0

    @property
    def time(self) -> float:
        """Microseconds, fitted to timings on an H100."""
        plan, processors = self.plan, self.plan.card.processors
        turns, size = math.ceil(self.pieces / processors), plan.tokens * plan.strips / 1024  # in 64 kB of sums
        cells = math.ceil(self.steps / self.splits) * plan.groups * plan.cells
        multiplying = turns * cells * CELL_TIMES[plan.tokens, plan.strips, plan.groups]
        multiplying *= 0.77 + 0.23 * self.pieces / (turns * processors)  # idle processors leave the others more power
        multiplying *= 1.7 if turns < plan.residents else 1  # four warps alone cannot fill a processor
        reading = self.columns * self.steps * plan.slot_bytes / 3e6
        adding = 0.7 + size * (3.3 + 0.55 * self.splits) if self.splits > 1 else 0
        return 1.6 + (multiplying**4 + reading**4) ** 0.25 + turns * (0.2 + 1.5 * size) + adding


def cover(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> tuple[Tiling, ...]:
    """Large tiles may leave a last round that keeps few processors busy. Smaller ones then take what is left."""
    usable = plans(decoder, half, card, records)
    usable = _few(usable, records, strips) if tokens <= COMMON_TOKENS[-1] else usable
    options = functools.partial(tilings, usable, records, strips, tokens)
    wholes = [*options()]
    best: tuple[Tiling, ...] = (min(wholes, key=_time),)
    for whole in reversed(wholes):
        plan, full = whole.plan, whole.pieces - whole.pieces % whole.plan.places
        columns, rows = full // whole.rows, full // whole.columns
        for most, corner in [
            (whole._replace(columns=columns), (columns * plan.strips, 0)),
            (whole._replace(rows=rows), (0, rows * plan.tokens)),
        ]:
            # The rest is at best as quick for its size. Skipping on that keeps a new prompt length cheap to plan.
            if 0 < most.pieces < whole.pieces and most.time * max(1, strips * tokens / most.area) < _time(*best):
                best = min(best, (most, min(options(*corner), key=_time)), key=lambda launches: _time(*launches))
    return best


def tilings(
    plans: tuple[Wide, ...], records: int, strips: int, tokens: int, first_strip: int = 0, first_token: int = 0
) -> Iterator[Tiling]:
    """The single launches that cover y from this corner on."""
    for plan in plans:
        if plan.box_tokens > max(8, tokens):  # it would read past x
            continue
        steps = records // (plan.unroll * plan.groups)
        columns, rows = math.ceil((strips - first_strip) / plan.strips), math.ceil((tokens - first_token) / plan.tokens)
        room = 1 if plan.stages_output or plan.tokens > 128 else min(MAX_SPLITS, steps, plan.places // (columns * rows))
        for splits in {1, max(1, room // 2), max(1, room)}:
            yield Tiling(plan, steps, first_strip, first_token, columns, rows, splits)


@functools.cache
def plans(decoder: Decoder, half: str, card: Card, records: int) -> tuple[Wide, ...]:
    found = []
    for tokens, strips, groups in CELL_TIMES:
        plan = Wide(decoder, half, card, tokens, 2, strips, groups)
        if (
            records % (2 * groups)
            or plan.x_slots < 4
            or plan.step_bytes > 2200
            or (plan.cells > 2 and (tokens > 32 or plan.warps > 8))
        ):
            plan = replace(plan, unroll=1)
        # With fewer steps than slots, a warp could stage two tiles before another has staged one.
        if (strips, groups) == (8, 1) and plan.cells == 2 and records // plan.unroll >= plan.x_slots:
            plan = replace(plan, stages_output=True)
        if decoder.operand == "s8" and plan.mma_tokens % 16:  # integer MMAs come in fewer widths
            continue
        if records % groups == 0 and min(plan.slots, plan.x_slots) >= 2 and plan.borrowed_bytes <= plan.x_slot_bytes:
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
