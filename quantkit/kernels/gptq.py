"""GPTQ's column loop on a GPU. `algorithms.columns` has its twin for the CPU, and says what the arguments mean.

Rows do not depend on each other, so each warp takes a few of them through a whole strip of columns, with their
errors in registers. Every format comes as a Grid, so none has code here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.formats import Grid

STRIP = 128  # columns in one launch; a matrix product carries errors from one strip to the next
ROWS = 4  # for each warp. The loop is bound by latency, so many small programs beat a few large ones


def round_strip(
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
    assert grid.tile is not None
    count, n = weight.shape
    _, tiles, levels = grid.levels.shape
    with torch.cuda.device_of(weight):
        round_strip_kernel[(triton.cdiv(n, ROWS),)](
            *(weight, nudged, errors, codes, feedback, grid.levels, grid.scale, grid.zero, rows, columns),
            *(start, count, n, feedback.stride(0), grid.group, grid.scale.shape[1], *grid.tile, tiles),
            LEVELS=levels,
            SLOTS=triton.next_power_of_2(levels),
            UNIFORM=grid.uniform,
            STRIP=STRIP,
            ROWS=ROWS,
            num_warps=1,
            enable_fp_fusion=False,  # values must be those of Grid.decode, to the bit
        )


@triton.jit(do_not_specialize=["start", "count", "n", "k", "group", "groups", "height", "width", "tiles"])
def round_strip_kernel(  # type: ignore[no-untyped-def]
    weight, nudged, errors, codes, feedback, levels, scales, zeros, rows, columns,
    start, count, n, k, group, groups, height, width, tiles,
    LEVELS: tl.constexpr, SLOTS: tl.constexpr, UNIFORM: tl.constexpr, STRIP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = r < n
    row = tl.load(rows + r, live, 0)
    earlier, slot = tl.arange(0, STRIP), tl.arange(0, SLOTS)[None, :]
    so_far = tl.zeros((ROWS, STRIP), tl.float32)  # the errors of this strip's finished columns

    j = 0
    while j < count:  # Triton 3.6's interpreter cannot make a range of an argument
        column, at = tl.load(columns + start + j), j * n + r
        shares = tl.load(feedback + j * k + start + earlier, earlier < j, 0.0)
        value = tl.load(nudged + at, live, 0.0) + tl.sum(so_far * shares[None, :], 1)
        scale = tl.load(scales + row * groups + column // group)
        zero = tl.load(zeros + row * groups + column // group)
        units = tl.where(scale != 0, tl.div_rn(value, tl.where(scale != 0, scale, 1.0)), 0.0) + zero

        book = levels + (row // height * tiles + column // width) * LEVELS
        if UNIFORM:
            lowest = tl.load(book)
            whole = units + 12582912.0 - 12582912.0  # 1.5 * 2**23 leaves no bit for a fraction: ties go to even
            level = tl.minimum(tl.maximum(whole, lowest), lowest + (LEVELS - 1))
            code = (level - lowest).to(tl.int32)
        else:
            below = tl.load(book[:, None] + slot, slot < LEVELS, 0.0)
            above = tl.load(book[:, None] + slot + 1, slot + 1 < LEVELS, float("inf"))
            code = tl.sum(((below + above) * 0.5 < units[:, None]).to(tl.int32), 1)
            level = tl.sum(tl.where(slot == code[:, None], below, 0.0), 1)

        error = tl.load(weight + at, live, 0.0) - (level - zero) * scale
        so_far = tl.where(earlier[None, :] == j, error[:, None], so_far)
        tl.debug_barrier()  # every lane has read `nudged` before one overwrites it
        tl.store(nudged + at, value, live)
        tl.store(errors + at, error, live)
        tl.store(codes + at, code.to(tl.uint8), live)
        j += 1
