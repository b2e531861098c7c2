"""GPTQ's inner loop: round columns one after another, each nudged by the errors of those before it."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from quantkit.formats import Grid

CPU_STRIP = 32  # columns rounded between two matrix products


class Rounded(NamedTuple):
    codes: Tensor
    errors: Tensor  # the weights less the codes' values
    nudged: Tensor  # what was rounded


def round_columns(
    weight: Tensor, feedback: Tensor, grid: Grid, rows: Tensor, columns: Tensor, aim: Tensor | None = None
) -> Rounded:
    """Round column j to the value nearest to `aim[j] + sum(feedback[j, i] * error[i] for i < j)`.

    `weight` and the results are transposed, [K, n]: `weight[j, r]` stands at (`rows[r]`, `columns[j]`) in the grid.
    `aim` is the weight unless it is given.
    """
    aim = weight if aim is None else aim
    if weight.is_cuda and importlib.util.find_spec("triton"):
        from quantkit.kernels.gptq import STRIP, round_strip

        return in_strips(weight, feedback, grid, rows, columns, aim, round_strip, STRIP)
    results = in_strips(
        weight.cpu(), feedback.cpu(), grid, rows.cpu(), columns.cpu(), aim.cpu(), _round_strip, CPU_STRIP
    )
    return Rounded(*(tensor.to(weight.device) for tensor in results))


def in_strips(
    weight: Tensor,
    feedback: Tensor,
    grid: Grid,
    rows: Tensor,
    columns: Tensor,
    aim: Tensor,
    round_strip: Callable[..., None],
    strip: int,
) -> Rounded:
    """A compiled loop rounds `strip` columns at a time, and a matrix product brings it the errors from before."""
    grid = _flat(grid, weight.device)
    weight, feedback, rows, columns = (tensor.contiguous() for tensor in (weight, feedback, rows, columns))
    codes, errors = torch.empty_like(weight, dtype=torch.uint8), torch.empty_like(weight)
    nudged = aim.clone(memory_format=torch.contiguous_format)
    for start in range(0, len(weight), strip):
        span = slice(start, start + strip)
        nudged[span].addmm_(feedback[span, :start], errors[:start])
        round_strip(weight[span], nudged[span], errors[span], codes[span], feedback[span], start, grid, rows, columns)
    return Rounded(codes, errors, nudged)


def _flat(grid: Grid, device: torch.device) -> Grid:
    """The same grid with no optional part, so that one compiled loop serves every format."""
    whole = (len(grid.scale), grid.scale.shape[1] * grid.group)
    levels = grid.levels if grid.tile else grid.levels[None, None]
    zero = torch.zeros_like(grid.scale) if grid.zero is None else grid.zero
    levels, scale, zero = (tensor.to(device).contiguous() for tensor in (levels, grid.scale, zero))
    return replace(grid, levels=levels, scale=scale, zero=zero, tile=grid.tile or whole)


def _round_strip(
    weight: Tensor,
    nudged: Tensor,
    errors: Tensor,
    codes: Tensor,
    feedback: Tensor,
    start: int,
    grid: Grid,
    rows: Tensor,
    columns: Tensor,
) -> None:
    assert grid.tile is not None and grid.zero is not None
    arrays = (weight, nudged, errors, codes, feedback, grid.levels, grid.scale, grid.zero, rows, columns)
    _loop(*(tensor.numpy() for tensor in arrays), start, grid.group, *grid.tile, grid.uniform)  # type: ignore[call-arg]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _loop(  # type: ignore[no-untyped-def]
    weight, nudged, errors, codes, feedback, levels, scales, zeros, rows, columns, start, group, height, width, uniform
):
    count, n = weight.shape
    last, tile_rows = levels.shape[2] - 1, rows // height
    for j in range(count):
        out = nudged[j]
        for i in range(j):
            share, error = feedback[j, start + i], errors[i]
            for r in range(n):
                out[r] += share * error[r]
        g, t = columns[start + j] // group, columns[start + j] // width
        for r in range(n):  # as Grid.encode does it, to the bit
            scale, zero, tile = scales[rows[r], g], zeros[rows[r], g], tile_rows[r]
            units = (out[r] / scale if scale != 0 else np.float32(0)) + zero
            if uniform:
                code = int(min(last, max(0, np.rint(units) - levels[tile, t, 0])))
            else:
                code, step = 0, (last + 1) // 2
                while step:  # bisection: there are 2**bits levels
                    edge = (levels[tile, t, code + step - 1] + levels[tile, t, code + step]) * np.float32(0.5)
                    code, step = code + step * (edge < units), step // 2
            codes[j, r] = code
            errors[j, r] = weight[j, r] - (levels[tile, t, code] - zero) * scale
