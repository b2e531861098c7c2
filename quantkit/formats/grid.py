"""The values that each weight may take. Algorithms see every format through this one type."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantkit.formats.packing import from_tiles, pad, to_tiles


@dataclass(frozen=True)
class Grid:
    """Weight (n, k) with code c is `(levels[c] - zero) * scale`. All tensors are float32.

    The last tile or group of a row may be partly filled.
    """

    levels: Tensor  # ascending: [L] for the whole matrix, or [N / tile rows, K / tile columns, L]
    scale: Tensor  # [N, K / group], of either sign
    group: int
    zero: Tensor | None = None  # like scale
    tile: tuple[int, int] | None = None  # set where each tile has its own levels
    uniform: bool = False  # the levels are consecutive integers, so rounding needs no search

    def encode(self, weight: Tensor) -> Tensor:
        """The uint8 code of the value nearest to each weight, [N, K]."""
        units = self._groups(weight) / self.scale.where(self.scale != 0, torch.inf)[..., None]
        if self.zero is not None:
            units += self.zero[..., None]
        units = units.flatten(1)[:, : weight.shape[1]]
        if self.uniform:
            return units.round_().sub_(self.levels[0]).clamp_(0, len(self.levels) - 1).to(torch.uint8)
        edges = (self.levels[..., 1:] + self.levels[..., :-1]) / 2
        if self.tile is None:
            return torch.bucketize(units.contiguous(), edges, out_int32=True).to(torch.uint8)
        tiles = to_tiles(units, *self.tile)
        codes = torch.zeros_like(tiles, dtype=torch.uint8)
        for edge in edges.split(1, 2):  # a tile has so few that counting them beats a search
            codes += tiles > edge
        return from_tiles(codes, self.tile[0], weight.shape)

    def decode(self, codes: Tensor) -> Tensor:
        """The value of each code, [N, K]. Differentiable in the levels, the scale and the zero."""
        if self.uniform:
            units = codes + self.levels[:1]
        elif self.tile is None:
            units = self.levels[codes.int()]
        else:
            units = from_tiles(self.levels.gather(2, to_tiles(codes, *self.tile).long()), self.tile[0], codes.shape)
        units = self._groups(units)
        if self.zero is not None:
            units = units - self.zero[..., None]
        return (units * self.scale[..., None]).flatten(1)[:, : codes.shape[1]]

    def round(self, weight: Tensor) -> Tensor:
        return self.decode(self.encode(weight))

    def columns(self, index: Tensor) -> "Grid":
        """The grid of `weight[:, index]`, for any choice and order of columns."""
        groups = index // self.group
        grid = replace(
            self, scale=self.scale[:, groups], zero=None if self.zero is None else self.zero[:, groups], group=1
        )
        if self.tile is None:
            return grid
        return replace(grid, levels=self.levels[:, index // self.tile[1]], tile=(self.tile[0], 1))

    def error(self, weight: Tensor, importance: Tensor) -> Tensor:
        """The weighted squared error of rounding, summed over each group: [N, K / group]."""
        return self._groups((self.round(weight) - weight).square_().mul_(importance)).sum(2)

    def _groups(self, matrix: Tensor) -> Tensor:
        return pad(matrix, 1, self.group).unflatten(1, (-1, self.group))
