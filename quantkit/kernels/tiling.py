"""How the wide loop covers a product: the tile and the split that a small cost model finds fastest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import Decoder
from quantkit.kernels.wide import Wide

# Microseconds on an H100 for one program to multiply one cell, by the tokens in its tile.
CELL_TIME = {16: 0.19, 32: 0.21, 64: 0.27, 128: 0.39, 192: 0.5, 256: 0.61}
SHARED_SLOWDOWN = 1.8  # for two programs on one processor
MAX_SPLITS = 16


@dataclass(frozen=True)
class Tiling:
    plan: Wide
    steps: int  # in a strip
    whole: int  # tiles that one program takes
    cut: int  # tiles that `splits` programs take
    splits: int

    @property
    def programs(self) -> int:
        """At least one a processor. An empty one would be handed two programs of the next kernel."""
        return max(self.whole + self.cut * self.splits, self.plan.card.processors)

    @property
    def scratch_floats(self) -> int:
        return self.cut * self.splits * self.plan.warps * 16 * self.plan.tokens

    @property
    def time(self) -> float:
        plan, processors = self.plan, self.plan.card.processors

        def waves(programs: int, steps: int) -> float:
            pairs, single = divmod(math.ceil(programs / processors), plan.residents)
            each = steps * plan.cells * CELL_TIME[plan.tokens] + 1 + plan.tokens / 128  # and to start and to store
            return each * (pairs * (SHARED_SLOWDOWN if plan.residents > 1 else 1) + single)

        adding = 1 + plan.tokens / 128 * (self.splits + (self.splits > 2)) if self.cut else 0
        return (
            waves(self.whole, self.steps) + waves(self.cut * self.splits, math.ceil(self.steps / self.splits)) + adding
        )


def choose_tiling(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Tiling:
    return min(tilings(decoder, half, card, strips, records, tokens), key=lambda tiling: tiling.time)


def tilings(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Iterator[Tiling]:
    for size in CELL_TIME:
        plan = Wide(decoder, half, card, size, unroll=2)
        if records % 2 or plan.x_stages < 4 or plan.stages < 3 or (size > 32 and plan.cells > 2):
            plan = Wide(decoder, half, card, size, unroll=1)
        steps, tiles = records // plan.unroll, math.ceil(strips / plan.warps) * math.ceil(tokens / size)
        yield Tiling(plan, steps, tiles, 0, 1)
        if cut := tiles % card.processors:  # the last wave has room to spare
            for splits in range(2, min(MAX_SPLITS, steps, plan.residents * card.processors // cut) + 1):
                yield Tiling(plan, steps, tiles - cut, cut, splits)
