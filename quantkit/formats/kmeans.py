"""Weighted k-means in one dimension, for many small sets at once.

Each set is read once, into a histogram. With running sums over its bins, a step of Lloyd's algorithm costs
a few lookups a centre and nothing a value.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

BINS = 256
FIXED_POINT = 2.0**30  # integers add up the same in any order, so a GPU's atomics give the same bits each run


class Histogram:
    """Sets of values [T, n] with their masses. Centres are [T, starts, k], ascending: each start is a separate try."""

    def __init__(self, values: Tensor, mass: Tensor) -> None:
        tiny = torch.finfo(torch.float32).tiny
        self.low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        self.width = (high - self.low).clamp_min(1e-6) / (BINS - 1e-3)
        bins = ((values - self.low) / self.width).long()
        mass = mass / mass.amax(1, keepdim=True).clamp_min(tiny) * FIXED_POINT

        def running_sum(amounts: Tensor) -> Tensor:
            return F.pad(bins.new_zeros(len(bins), BINS).scatter_add_(1, bins, amounts.long()).cumsum(1), (1, 0))

        self.mass, self.moment = running_sum(mass), running_sum(mass * values)  # [T, BINS + 1]

    def spread(self, quantiles: Tensor) -> Tensor:
        """Centres at `quantiles` [starts, k] of the cube root of the density, where an ideal quantiser has them."""
        coarse = 8
        share = F.pad(self.mass[:, ::coarse].diff().float().pow(1 / 3).cumsum(1), (1, 0))
        wanted = quantiles.flatten() * share[:, -1:]
        above = torch.searchsorted(share, wanted).clamp(1, BINS // coarse)
        start, end = share.gather(1, above - 1), share.gather(1, above)
        position = above - 1 + ((wanted - start) / (end - start)).nan_to_num()
        return (self.low + position * coarse * self.width).unflatten(1, quantiles.shape)

    def improve(
        self, centres: Tensor, steps: int, snap: Callable[[Tensor], Tensor] = lambda centres: centres
    ) -> Tensor:
        """Lloyd's algorithm. `snap` rounds centres to what can be stored."""
        for _ in range(steps):
            mass, moment = self._clusters(centres)
            centres = snap((moment / mass).where(mass > 0, centres))
        return centres

    def best(self, centres: Tensor) -> Tensor:
        """Each set's start with the least squared error: [T, k]."""
        mass, moment = self._clusters(centres)
        error = (centres * (mass * centres - 2 * moment)).sum(2)  # less a term that all starts share
        return centres.take_along_dim(error.argmin(1)[:, None, None], 1)[:, 0]

    def _clusters(self, centres: Tensor) -> tuple[Tensor, Tensor]:
        """The mass and the first moment of the values nearest to each centre."""
        edges = ((centres[..., 1:] + centres[..., :-1]) / 2 - self.low[..., None]) / self.width[..., None]
        edges = F.pad(F.pad(edges.round_().clamp_(0, BINS).long(), (1, 0)), (0, 1), value=BINS)
        mass, moment = (
            sums.gather(1, edges.flatten(1)).view_as(edges).diff().float() for sums in (self.mass, self.moment)
        )
        return mass, moment
