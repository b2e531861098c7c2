"""How the wide loop covers a product: the tile and the split that a small cost model finds fastest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.kernels.launch import Card
from quantkit.kernels.layout import STRIP, Decoder
from quantkit.kernels.wide import Wide

# The tiles, as (tokens, strips), and the microseconds in which an H100's processor multiplies one cell of all it holds.
CELL_TIMES = {
    (16, 4): 0.19,
    (16, 16): 0.34,
    (32, 4): 0.22,
    (32, 16): 0.39,
    (64, 4): 0.3,
    (64, 16): 0.47,
    (96, 8): 0.31,
    (128, 8): 0.36,
    (160, 8): 0.42,
    (192, 8): 0.48,
    (224, 8): 0.56,
    (256, 8): 0.63,
}
MAX_SPLITS = 8


@dataclass(frozen=True)
class Tiling:
    plan: Wide
    steps: int  # in a strip
    whole: int  # tiles that one program takes
    cut: int  # tiles that `splits` programs take
    splits: int

    @property
    def pieces(self) -> int:
        return self.whole + self.cut * self.splits

    @property
    def programs(self) -> int:
        return min(self.pieces, self.plan.places)

    @property
    def scratch_floats(self) -> int:
        return self.cut * self.splits * self.plan.warps * STRIP * self.plan.tokens

    @property
    def time(self) -> float:
        plan = self.plan
        sums = plan.tokens * plan.warps / 1024  # in units of 64 kB
        step, store = plan.cells * CELL_TIMES[plan.tokens, plan.warps], 1.3 + 0.9 * sums
        time = math.ceil(self.whole / plan.places) * (self.steps * step + store)
        if self.cut:
            time += math.ceil(self.steps / self.splits) * step + store + 0.8 + sums * (1.5 + 0.7 * self.splits)
        return time


def choose_tiling(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Tiling:
    return min(tilings(decoder, half, card, strips, records, tokens), key=lambda tiling: tiling.time)


def tilings(decoder: Decoder, half: str, card: Card, strips: int, records: int, tokens: int) -> Iterator[Tiling]:
    for size, warps in CELL_TIMES:
        plan = Wide(decoder, half, card, size, 2, warps)
        if records % 2 or plan.x_stages < 4 or plan.step_bytes > 2200 or (warps == 8 and plan.cells > 2):
            plan = Wide(decoder, half, card, size, 1, warps)
        steps, tiles = records // plan.unroll, math.ceil(strips / warps) * math.ceil(tokens / size)
        yield Tiling(plan, steps, tiles, 0, 1)
        if cut := tiles % plan.places:  # the last round has room to spare
            for splits in range(2, min(MAX_SPLITS, steps, plan.places // cut) + 1):
                yield Tiling(plan, steps, tiles - cut, cut, splits)
