"""How the wide loop covers a product: the tile and the split that a small cost model finds fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import Decoder
from quantkit.kernels.wide import Wide

# Microseconds on an H100 for a processor to multiply one cell of eight strips, by the tokens in the tile.
CELL_TIME = {16: 0.165, 32: 0.18, 64: 0.225, 128: 0.37, 192: 0.45, 256: 0.61}
CROWDING = {4: 1.45, 8: 1.15, 16: 1.0}  # by the warps on the processor: a few do not hide each other's waits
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
        return self.whole + self.cut * self.splits

    @property
    def scratch_floats(self) -> int:
        return self.cut * self.splits * self.plan.warps * 16 * self.plan.tokens

    @property
    def time(self) -> float:
        plan, processors = self.plan, self.plan.card.processors

        def waves(programs: int, steps: int) -> float:
            # Programs that start early take whichever places are free, so those that can share a processor will.
            crowding = CROWDING[plan.warps * plan.residents] if plan.tokens < 192 else 1
            each = steps * plan.cells * CELL_TIME[plan.tokens] * plan.warps * plan.residents / 8 * crowding
            return math.ceil(programs / (processors * plan.residents)) * (each + 1.5 + plan.tokens / 128)

        adding = 1 + plan.tokens * plan.warps / 1024 * (self.splits if self.splits > 2 else 1.5) if self.cut else 0
        return (
            waves(self.whole, self.steps) + waves(self.cut * self.splits, math.ceil(self.steps / self.splits)) + adding
        )


def choose_tiling(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Tiling:
    return min(tilings(decoder, half, card, strips, records, tokens), key=lambda tiling: tiling.time)


def tilings(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Iterator[Tiling]:
    for size, warps in itertools.product(CELL_TIME, (4, 8, 16)):
        plan = Wide(decoder, half, card, size, 2, warps)
        if records % 2 or plan.x_stages < 4 or plan.stages < 2 or plan.step_bytes > 2200:
            plan = Wide(decoder, half, card, size, 1, warps)
        if not (plan.x_stages >= 3 - (size == 256) and size * warps <= 2048 and (warps > 4 or size <= 128)):
            continue
        steps, tiles = records // plan.unroll, math.ceil(strips / warps) * math.ceil(tokens / size)
        yield Tiling(plan, steps, tiles, 0, 1)
        places = card.processors * plan.residents
        if cut := tiles % places:  # the last wave has room to spare
            for splits in range(2, min(MAX_SPLITS, steps, places // cut) + 1):
                yield Tiling(plan, steps, tiles - cut, cut, splits)
