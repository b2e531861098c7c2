"""The number types that a single weight is stored in.

A QuantWeight's codes are ranks in the ascending levels. A file holds the type's own bits.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Element:
    """A table of 2**bits values, stored by rank."""

    values: tuple[float, ...]  # ascending

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @functools.cached_property
    def top(self) -> float:
        return max(filter(math.isfinite, self.values))

    def levels(self, device: torch.device) -> Tensor:
        return torch.tensor(self.values, dtype=torch.float32, device=device)

    def to_bits(self, ranks: Tensor) -> Tensor:
        """What is stored for each rank. Both are uint8."""
        return ranks

    def to_ranks(self, stored: Tensor) -> Tensor:
        """The inverse of `to_bits`."""
        return stored

    def distance(self, units: Tensor) -> Tensor:
        """From each float32 value to the nearest level. On a CPU this is many times faster than finding that level."""
        least, scratch = torch.full_like(units, torch.inf), torch.empty_like(units)
        for level in self.values:
            torch.minimum(least, torch.sub(units, level, out=scratch).abs_(), out=least)
        return least


@dataclass(frozen=True)
class Minifloat(Element):
    """A sign bit above a magnitude. -0 and +0 have a rank each, so every bit pattern round-trips."""

    mantissa_bits: int

    def distance(self, units: Tensor) -> Tensor:
        return self.round_(units.clone()).sub_(units).abs_()

    def round_(self, units: Tensor) -> Tensor:
        """Float32 values to the nearest level, in place. On a CPU this is faster than a cast there and back."""
        powers = (units.clamp_(-self.top, self.top).view(torch.int32) & 0x7F800000).view(torch.float32)
        step = powers.div_(2**self.mantissa_bits).clamp_min_(self.values[len(self.values) // 2 + 1])
        return units.div_(step).round_().mul_(step)

    def to_bits(self, ranks: Tensor) -> Tensor:
        sign = len(self.values) // 2
        return ranks ^ (2 * sign - 1 - ranks // sign * (sign - 1))

    def to_ranks(self, stored: Tensor) -> Tensor:
        sign = len(self.values) // 2
        return stored ^ (sign + stored // sign * (sign - 1))


def _minifloat(exponent_bits: int, mantissa_bits: int, has_nan: bool) -> Minifloat:
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        math.ldexp((exponent > 0) + mantissa / steps, max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    if has_nan:  # it has to sort somewhere, and no weight is nearest to infinity
        magnitudes[-1] = math.inf
    return Minifloat((*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes), mantissa_bits)


E2M1 = _minifloat(2, 1, has_nan=False)
E4M3 = _minifloat(4, 3, has_nan=True)
