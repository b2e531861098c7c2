"""GPTQ, with errors fed forward along both sides of the matrix.

An error E = W - Q costs trace(G E H E^T), where H sums the layer's inputs and G the gradients at its outputs.
Columns are rounded in turn, those that matter most first, each making up for those before it. Bands of rows do the
same through G. With G the identity, this is plain GPTQ with activation order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.algorithms.columns import round_columns
from quantkit.algorithms.curvature import Curvature, take_columns
from quantkit.formats import Format, Grid, QuantWeight

BANDS = 8  # rows in a band are rounded side by side, and so cannot make up for each other
SAMPLE_ROWS = 32
SLACK = 1.3  # a pass that costs no more than this times what its importances predict has had room for its nudges


@dataclass(frozen=True)
class Cost:
    """What an error in a matrix costs. Stacked experts are equal parts of its rows, each with inputs of its own."""

    inputs: Sequence[Curvature]  # H of each part
    outputs: Curvature  # G within a part

    def __call__(self, error: Tensor, limit: float = math.inf) -> float:
        """It is a sum of squares, so the count can stop at the first band that takes it past `limit`."""
        side, total = self.outputs, 0.0
        for rows, inputs in self.parts():
            ordered = take_columns(error[rows], inputs.order[0])
            for band in self.bands():
                terms = side.feedback[:, band, : band.stop] @ ordered[:, : band.stop] @ inputs.feedback[0].T
                total += (terms.square_() @ inputs.pivots[0] * side.pivots[:, band]).sum().item()
                if total > limit:
                    return total
        return total

    def of_misses(self, misses: Tensor) -> float:
        """The same for a result of `round_with_feedback`, from its nudged weights less their values.

        Those hold the feedback already, but for that within a band, so the large products are not needed again.
        """
        side, total = self.outputs, misses.new_zeros(())
        for rows, inputs in self.parts():
            pivots = inputs.unsorted(inputs.pivots)
            for band in self.bands():
                terms = side.feedback[:, band, band] @ misses[rows[:, band]]
                total += (terms.square_() @ pivots * side.pivots[:, band]).sum()
        return total.item()

    def relative(self, error: Tensor, weight: Tensor) -> float:
        """The size of the error in the layer's outputs over that of the outputs, on a sample of the rows."""
        sizes = error.new_zeros(2)
        for rows, inputs in self.parts():
            sample = rows.flatten()[:: -(-rows.numel() // SAMPLE_ROWS)]
            both = take_columns(torch.stack([error[sample], weight[sample]]), inputs.order[0])
            sizes += ((both @ inputs.feedback[0].T).square_() @ inputs.pivots[0]).sum(1)
        return (sizes[0] / sizes[1]).sqrt().nan_to_num().item()

    def parts(self) -> Iterator[tuple[Tensor, Curvature]]:
        """Each part's rows, [panels, n] in the order of their rounding, and its H."""
        for index, inputs in enumerate(self.inputs):
            yield self.outputs.order + index * self.outputs.order.numel(), inputs

    def bands(self) -> list[slice]:
        """Of each panel's rows."""
        n = self.outputs.order.shape[1]
        size = -(-n // BANDS)
        return [slice(start, start + size) for start in range(0, n, size)]

    def importance(self) -> Tensor:
        """What a unit error in each weight still costs once later columns and bands have made up for it: [N, K]."""
        side = self.outputs
        rows = [(side.pivots[:, band, None] * side.feedback[:, band, band].square()).sum(1) for band in self.bands()]
        columns = torch.stack([inputs.unsorted(inputs.pivots) for inputs in self.inputs])
        return (side.unsorted(torch.cat(rows, 1))[:, None] * columns[:, None]).flatten(0, 1)


def gptq(weight: Tensor, format: Format, cost: Cost, passes: int) -> QuantWeight:
    """The best of up to `passes` tries and of rounding to nearest.

    Where nudges carry weights past the ends of their grid, the next pass fits the grid to the nudged weights.
    """
    importance, (n, k) = cost.importance(), weight.shape
    best = nearest = format.quantize(weight, importance)
    params, least = nearest.params, math.inf
    expected = (weight - nearest.dequantize()).square_().mul_(importance).sum().item()
    for attempt in range(passes):
        codes, nudged = round_with_feedback(weight, format.grid(params, (n, k)), cost)
        fitted = QuantWeight(format, codes, params)
        if (reached := cost.of_misses(nudged - fitted.dequantize())) < least:
            best, least = fitted, reached
        if attempt == 0 and (plain := cost(weight - nearest.dequantize(), least)) <= least:
            best, least = nearest, plain
        if attempt == passes - 1 or least <= SLACK * expected or not nudged.isfinite().all():
            break
        params = format.fit(nudged, importance)
    return best


def round_with_feedback(weight: Tensor, grid: Grid, cost: Cost) -> tuple[Tensor, Tensor]:
    """The codes, and the nudged weights to which their values are nearest. Both are [N, K]."""
    codes, nudged = torch.empty_like(weight, dtype=torch.uint8), torch.empty_like(weight)
    across = cost.outputs.feedback
    for order, inputs in cost.parts():
        (columns,), (along,) = inputs.order, inputs.feedback
        back = columns.argsort()
        errors = take_columns(weight[order], columns)  # [panels, n, K]: a band holds its weights until it is rounded
        for band in cost.bands():
            done, rows = slice(band.start), order[:, band].flatten()
            shares = torch.linalg.solve_triangular(across[:, band, band], across[:, band, done], upper=False)
            nudge = shares @ errors[:, done]
            target = (errors[:, band] + nudge).flatten(0, 1)
            band_codes, band_errors, band_nudged = round_columns(target.T, along, grid, rows, columns)
            codes.index_copy_(0, rows, band_codes.index_select(0, back).T)
            nudged.index_copy_(0, rows, band_nudged.index_select(0, back).T)
            errors[:, band] = band_errors.T.unflatten(0, nudge.shape[:2]) - nudge
    return codes, nudged
