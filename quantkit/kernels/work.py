"""Which pieces of the product each of the wide loop's programs takes.

A *grid* is (first strip, first token, columns of tiles, rows of tiles, steps in a tile, share). With the tiles' steps
laid end to end, each program takes `share` of them, a fixed-point number. Programs that have parts of one tile add them
up in global memory. Where the share is just one tile, the programs take turns at whole tiles until none is left.

A *piece* is (tile, first step, end of the program's share), with both steps counted from the start of that tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.ptx import Registers, Value

POINT = gl.constexpr(10)  # a share's fractional bits. Rounding it up adds less than a step over all programs.


@gluon.jit
def _divide(a: Value, b: Value) -> Registers:
    """`divmod`. Exact below 2**21 and much shorter than an integer division. The first copies wait for it."""
    quotient = ((a.to(gl.float32) + 0.5) * ptx.reciprocal(b.to(gl.float32))).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def first(plan: gl.constexpr, grid: Registers) -> Registers:
    _, _, _, _, steps, share = grid
    program = gl.program_id(0)
    if plan.shares_tiles:
        tile, begin = _divide(program * share >> POINT, steps)
        return tile, begin, ((program + 1) * share >> POINT) - tile * steps
    else:
        return program, gl.to_tensor(0), steps


@gluon.jit
def following(plan: gl.constexpr, piece: Registers, grid: Registers) -> Registers:
    _, _, columns, rows, steps, share = grid
    tile, _, end = piece
    if plan.shares_tiles:
        is_whole = share == steps << POINT
        tile = gl.where(is_whole, tile + gl.num_programs(0), gl.where(end > steps, tile + 1, columns * rows))
        return tile, gl.to_tensor(0), gl.where(is_whole, end, end - steps)
    else:
        return tile + gl.num_programs(0), gl.to_tensor(0), end


@gluon.jit
def exists(piece: Registers, grid: Registers) -> Value:
    return piece[0] < grid[2] * grid[3]


@gluon.jit
def locate(plan: gl.constexpr, piece: Registers, grid: Registers) -> Registers:
    """(first strip, first token, first step, end step)."""
    first_strip, first_token, columns, rows, steps, _ = grid
    tile, begin, end = piece
    # Four rows of tiles at a time go through the strips together, so that they share the weights in L2.
    band, within = _divide(tile, 4 * columns)
    column, row = _divide(within, gl.minimum(4, rows - 4 * band))
    return first_strip + column * plan.strips, first_token + (4 * band + row) * plan.tokens, begin, min(end, steps)


@gluon.jit
def wait_for_inputs(grid: Registers) -> None:
    """A product's second launch need not: the first lets it start only once they are ready."""
    if (grid[0] | grid[1]) == 0:
        ptx.wait_for_previous_kernel(True)


@gluon.jit
def sharers(piece: Registers, grid: Registers) -> Registers:
    """The first program that takes part in this piece's tile, and how many do."""
    _, _, _, _, steps, share = grid
    first = ((piece[0] * steps + 1 << POINT) - 1).to(gl.uint32) // share.to(gl.uint32)
    last = (((piece[0] + 1) * steps << POINT) - 1).to(gl.uint32) // share.to(gl.uint32)
    return first.to(gl.int32), (last - first + 1).to(gl.int32)
