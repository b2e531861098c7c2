"""A quadratic cost of errors along one side of a matrix, factorised for rounding in sequence."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Curvature:
    """A damped, block-diagonal matrix H. Each panel, taken in `order`, is `feedback.T @ diag(pivots) @ feedback`.

    So e^T H e is a sum of squares whose i-th term involves only the first i errors, and entries can be rounded in turn.
    """

    order: Tensor  # [panels, n]: indices into the whole side, those that matter most first
    feedback: Tensor  # [panels, n, n], lower triangular with ones on the diagonal
    pivots: Tensor  # [panels, n]: what a unit error costs once the later entries have made up for it
    unit: Tensor  # H is the given matrix divided by this

    @classmethod
    def of(cls, panels: Tensor, damping: float) -> Self:
        """From [panels, n, n]. Any matrix will do: one that is singular is damped more, one that is useless ignored.

        Damping follows each channel's own size and the median's, not the mean, which one huge channel would set.
        """
        count, n, _ = panels.shape
        diagonal = panels.diagonal(dim1=1, dim2=2)
        unit = diagonal.where(diagonal > 0, torch.nan).nanmedian()
        order = diagonal.argsort(dim=1, descending=True, stable=True)
        backwards, panel = order.flip(1), torch.arange(count, device=panels.device)[:, None]
        for strength in (damping, 4 * damping + 1e-4, 16 * damping + 1e-2, 1.0):
            matrix = take_columns(panels[panel, backwards], backwards[:, None]).div_(unit)
            matrix.diagonal(dim1=1, dim2=2).mul_(1 + strength).add_(strength)
            lower, failed = torch.linalg.cholesky_ex(matrix)
            del matrix  # each of these is 3 GB in a 70B model
            roots = lower.diagonal(dim1=1, dim2=2).clone()
            if not failed.any() and roots.isfinite().all():
                feedback = lower.div_(roots[:, None, :]).mT.flip(1, 2).contiguous()
                return cls(order + panel * n, feedback, roots.flip(1).square(), unit)
        identity = torch.eye(n, device=panels.device).expand_as(panels)
        return cls(order + panel * n, identity, torch.ones_like(diagonal), unit.new_tensor(torch.inf))

    @classmethod
    def flat(cls, size: int, device: torch.device) -> Self:
        """Every entry matters alike, and alone."""
        return cls.of(torch.ones(size, 1, 1, device=device), 0.0)

    def unsorted(self, values: Tensor) -> Tensor:
        """[panels, n] in `order` -> [panels * n] in the side's own order."""
        return values.flatten()[self.order.flatten().argsort()]

    def couplings(self) -> Tensor:
        """H in `order`, with each row divided by its diagonal entry."""
        matrix = self.feedback.mT * self.pivots[:, None] @ self.feedback
        return matrix.div_(matrix.diagonal(dim1=1, dim2=2).clone()[..., None])

    def solve(self, right: Tensor) -> Tensor:
        """`right @ inverse`, of the matrix as it was given, damped. For a single panel."""
        (order,), (feedback,), (pivots,) = self.order, self.feedback, self.pivots
        half = torch.linalg.solve_triangular(feedback, take_columns(right, order) / self.unit, upper=False, left=False)
        whole = torch.linalg.solve_triangular(feedback.T, half.div_(pivots), upper=True, left=False)
        return take_columns(whole, order.argsort()).nan_to_num_(0.0, 0.0, 0.0)


def take_columns(matrices: Tensor, order: Tensor) -> Tensor:
    """`matrices[..., order]` for a permutation, which a CPU does several times faster this way."""
    return matrices.gather(-1, order.expand_as(matrices))
