"""Which pieces of the product each of the wide loop's programs takes.

A *grid* is (columns of tiles, rows of tiles, steps in a tile, shared tiles, share). The steps of the first tiles, the
shared ones, are laid end to end, and each program takes `share` of them, a fixed-point number. The programs then take
turns at the other tiles, whole.

A *piece* is (tile, first step, end step, steps of the share still to come). A program goes through its share's tiles
from last to first. With a share of 1.6 tiles:

    tile       0          1          2          3
    program    0000000000 0000001111 1111111111 1122222222
    piece      2nd        1st   3rd  2nd        1st

So a tile's early steps are done early, and the program that has its last step finds their sums ready. It waits only
for programs before it, which the card has started first. And all programs read nearly the same columns of x at a time,
which L2 serves much faster. For that, a whole tile in a share goes on from the step at which the piece before ended,
and wraps round.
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
def first(grid: Registers) -> Registers:
    _, _, steps, shared, share = grid
    program = gl.program_id(0)
    begin, end = program * share >> POINT, (program + 1) * share >> POINT
    tile, last = _divide(end - 1, steps)
    begin, has_share = begin - tile * steps, begin < shared * steps
    piece = (tile, max(begin, 0), last + 1, max(-begin, 0))
    return _choose(has_share, piece, (shared + program, 0, steps, 0))


@gluon.jit
def following(piece: Registers, grid: Registers) -> Registers:
    _, _, steps, shared, _ = grid
    tile, _, end, left = piece
    in_share = _choose(left >= steps, (tile - 1, end, end + steps, left - steps), (tile - 1, steps - left, steps, 0))
    turn = gl.where(tile < shared, shared + gl.program_id(0), tile + gl.num_programs(0))
    return _choose(left > 0, in_share, (turn, 0, steps, 0))


@gluon.jit
def _choose(condition: Value, a: Registers, b: Registers) -> Registers:
    return [gl.where(condition, a[i], b[i]) for i in (0, 1, 2, 3)]


@gluon.jit
def exists(piece: Registers, grid: Registers) -> Value:
    return piece[0] < grid[0] * grid[1]


@gluon.jit
def corner(plan: gl.constexpr, piece: Registers, grid: Registers) -> Registers:
    """(first strip, first token)."""
    columns, rows, _, _, _ = grid
    # Four rows of tiles at a time go through the strips together, so that they share the weights in L2.
    band, within = _divide(piece[0], 4 * columns)
    column, row = _divide(within, gl.minimum(4, rows - 4 * band))
    return column * plan.strips, (4 * band + row) * plan.tokens


@gluon.jit
def wrap(step: Value, grid: Registers) -> Value:
    return gl.where(step < grid[2], step, step - grid[2])


@gluon.jit
def ends_tile(piece: Registers, grid: Registers) -> Value:
    """Whether this program stores the tile."""
    return piece[2] >= grid[2]


@gluon.jit
def is_helped(piece: Registers, grid: Registers) -> Value:
    """Whether it stores a tile of which other programs have the steps before its own."""
    _, begin, end, _ = piece
    return (begin > 0) & (end == grid[2])


@gluon.jit
def help_is_early(grid: Registers) -> Value:
    """With shares of a tile or more, the sums that a piece needs were left before it begins."""
    _, _, steps, _, share = grid
    return share >= steps << POINT


@gluon.jit
def first_helper(piece: Registers, grid: Registers) -> Value:
    """The program that has the first step of this piece's tile."""
    _, _, steps, _, share = grid
    return (((piece[0] * steps + 1 << POINT) - 1).to(gl.uint32) // share.to(gl.uint32)).to(gl.int32)
