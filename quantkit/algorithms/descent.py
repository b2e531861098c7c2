"""Refine codes by coordinate descent. GPTQ rounds each weight knowing only those before it; here each sees them all."""

from dataclasses import replace

import torch
from torch import Tensor

from quantkit.algorithms.columns import round_columns
from quantkit.algorithms.curvature import take_columns
from quantkit.algorithms.gptq import Cost
from quantkit.formats import QuantWeight

BANDS = 32  # the rows of a band move at the same time, each as if the others stood still


def descend(weight: Tensor, fitted: QuantWeight, cost: Cost, sweeps: int) -> QuantWeight:
    """Sweep until the cost stops falling."""
    least = cost(weight - fitted.dequantize())
    for _ in range(sweeps):
        swept = replace(fitted, codes=_sweep(weight, fitted, cost))
        if not (reached := cost(weight - swept.dequantize())) < least:
            break
        fitted, least = swept, reached
    return fitted


def _sweep(weight: Tensor, fitted: QuantWeight, cost: Cost) -> Tensor:
    """With the others fixed, a weight's best value is its present one plus (G E H)[n, k] / (G[n, n] H[k, k])."""
    grid, values, codes = fitted.grid, fitted.dequantize(), torch.empty_like(fitted.codes)
    across = cost.outputs.couplings()
    for order, inputs in cost.parts():
        (columns,), (along,) = inputs.order, inputs.couplings()
        errors, back = take_columns(weight[order] - values[order], columns), columns.argsort()
        for start in range(min(BANDS, order.shape[1])):
            band = slice(start, None, BANDS)
            rows = order[:, band].flatten()
            present = take_columns(values[rows], columns).T
            ideal = present + along @ (across[:, band] @ errors).flatten(0, 1).T
            rounded = round_columns(present, along, grid, rows, columns, ideal)
            codes[rows] = rounded.codes[back].T
            errors[:, band] += rounded.errors.T.unflatten(0, (len(order), -1))
    return codes
