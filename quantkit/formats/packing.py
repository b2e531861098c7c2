"""Bit packing and padding, shared by every format."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Append zeros to the last two dimensions until they are multiples of `rows` and `columns`."""
    extra = (0, -matrix.shape[-1] % columns, 0, -matrix.shape[-2] % rows)
    return F.pad(matrix, extra) if any(extra) else matrix


def to_tiles(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """[N, K] -> [N / rows, K / columns, rows * columns], zero padded, each tile in row-major order."""
    return pad(matrix, rows, columns).unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def from_tiles(tiles: Tensor, rows: int, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `to_tiles`, cut back to `shape`."""
    return tiles.unflatten(2, (rows, -1)).transpose(1, 2).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., n] -> bytes [..., n * bits / 8], the first code in the lowest bits."""
    return _regroup(codes, bits, 8)


def unpack_bits(data: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`."""
    return _regroup(data, 8, bits)


def _regroup(fields: Tensor, old: int, new: int) -> Tensor:
    """Cut a little-endian stream of `old`-bit fields into `new`-bit ones."""
    period = math.lcm(old, new)
    columns = fields.unflatten(-1, (-1, period // old)).unbind(-1)
    out = []
    for start in range(0, period, new):
        first, offset = divmod(start, old)
        field = columns[first] >> offset
        for i in range(first + 1, math.ceil((start + new) / old)):
            field |= columns[i] << (i * old - start)
        out.append(field & (2**new - 1))
    return torch.stack(out, -1).flatten(-2)
