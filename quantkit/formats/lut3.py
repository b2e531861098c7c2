"""lut3: NVIDIA Rubin's LUT-B with MXFP8 scaling, 3.375 bits a weight.

A tile of 8 rows by 64 columns shares a codebook of eight E4M3 values. Each weight is a 3-bit index into it,
and each block of 32 weights in a row has an E8M0 scale.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.base import Format, Params, Shape, meta
from quantkit.formats.floats import from_e8m0, to_e4m3, to_e8m0
from quantkit.formats.grid import Grid
from quantkit.formats.kmeans import Histogram
from quantkit.formats.packing import from_tiles, pack_bits, to_tiles, unpack_bits

ROWS, COLUMNS, BLOCK, LEVELS, BITS = 8, 64, 32, 8, 3
LINE = 64, 128  # the weights whose codebooks make one 128-byte line on Rubin

TYPICAL_EXPONENT = 5  # blocks are scaled to an RMS near 2**5, which leaves their extremes within E4M3's 448
ROUNDS = 3  # of codebooks, with a search of the exponents between them
STARTS = ((0.5, 0.5), (0.3, 0.5), (0.5, 0.3), (0.7, 0.7))  # where in its eighth the first and the last centre starts


@dataclass(frozen=True, kw_only=True)
class Lut3(Format):
    name = "lut3"
    tile_rows = ROWS

    def fit_rows(self, weight: Tensor, importance: Tensor, shared: Params) -> Params:
        tiles = to_tiles(weight, ROWS, COLUMNS)
        blocks = tiles.reshape(-1, ROWS * COLUMNS // BLOCK, BLOCK)  # [tiles, 16, 32]
        importance = to_tiles(importance, ROWS, COLUMNS).reshape(blocks.shape)  # padding has none

        peak = blocks.abs().amax(2, keepdim=True)
        exponent = _first_exponents(blocks, peak)
        book = _fit_codebooks(blocks, importance, exponent)
        for _ in range(ROUNDS - 1):
            exponent = _search_exponents(blocks, importance, exponent, book)
            book = _fit_codebooks(blocks, importance, exponent, book)

        # No scale is zero, so a block of zeros stays one only if its codebook has a zero.
        pruned = ((peak == 0) & (importance.amax(2, keepdim=True) > 0)).any(1)
        book = book.scatter(1, book.abs().argmin(1, keepdim=True), 0.0).where(pruned, book).sort().values
        scale = to_e8m0(exponent).view(*tiles.shape[:2], -1)
        return {
            "codebook": to_e4m3(book).view(*tiles.shape[:2], LEVELS),
            "scale": from_tiles(scale, ROWS, (len(weight), math.ceil(weight.shape[1] / BLOCK))),
        }

    def grid(self, params: Params, shape: Shape) -> Grid:
        return Grid(params["codebook"].float(), from_e8m0(params["scale"]), BLOCK, tile=(ROWS, COLUMNS))

    def pack(self, codes: Tensor, params: Params) -> dict[str, Tensor]:
        return {
            "weight_packed": pack_bits(to_tiles(codes, ROWS, COLUMNS), BITS),
            "weight_codebook": params["codebook"],
            "weight_scale": to_tiles(params["scale"], ROWS, COLUMNS // BLOCK),
        }

    def unpack(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Params]:
        codes = from_tiles(unpack_bits(tensors["weight_packed"], BITS), ROWS, shape)
        scale = from_tiles(tensors["weight_scale"], ROWS, (shape[0], math.ceil(shape[1] / BLOCK)))
        return codes, {"codebook": tensors["weight_codebook"], "scale": scale}

    def scheme(self) -> tuple[str, dict[str, Any]]:
        tiling = {"strategy": "block", "block_structure": [ROWS, COLUMNS], "sub_block_structure": [1, BLOCK]}
        return "lut-b", {"num_bits": BITS, "type": "codebook", "scale_dtype": "torch.uint8"} | tiling

    def empty(self, shape: Shape) -> dict[str, Tensor]:
        tiles = math.ceil(shape[0] / ROWS), math.ceil(shape[1] / COLUMNS)
        return {
            "weight_packed": meta(torch.uint8, *tiles, ROWS * COLUMNS * BITS // 8),
            "weight_codebook": meta(torch.float8_e4m3fn, *tiles, LEVELS),
            "weight_scale": meta(torch.uint8, *tiles, ROWS * COLUMNS // BLOCK),
        }


def codebook_lines(codebook: Tensor) -> Tensor:
    """Group codebooks [N / 8, K / 64, 8] as Rubin fetches them: uint8 [N / 64, K / 128, 128], padded with zeros.

    A line holds the 16 codebooks of 64 rows by 128 columns. Their order within it, row by row here, is unverified.
    """
    return to_tiles(codebook.view(torch.uint8).flatten(1), LINE[0] // ROWS, LINE[1] // COLUMNS * LEVELS).contiguous()


def _first_exponents(blocks: Tensor, peak: Tensor) -> Tensor:
    """Round each block's size relative to its tile's, so that blocks of like size get the same exponent."""
    size = (blocks / peak).square_().mean(2, keepdim=True).log2() / 2 + peak.log2()  # NaN for zeros
    typical = size.nanmedian(1, keepdim=True).values
    return ((size - typical).round() + typical.round() - TYPICAL_EXPONENT).nan_to_num(-math.inf).clamp(-126, 126)


def _fit_codebooks(blocks: Tensor, importance: Tensor, exponent: Tensor, previous: Tensor | None = None) -> Tensor:
    """[tiles, 8], ascending and already rounded to E4M3."""
    mass = importance * torch.exp2(2 * (exponent - exponent.amax(1, keepdim=True)))  # errors grow with the scale
    histogram = Histogram((blocks * torch.exp2(-exponent)).flatten(1), mass.flatten(1))
    quantiles = torch.stack([torch.linspace(first, LEVELS - last, LEVELS) for first, last in STARTS]) / LEVELS
    books = histogram.improve(histogram.spread(quantiles.to(blocks.device)), 6)
    if previous is not None:
        books = torch.cat([books, previous[:, None]], 1)
    return histogram.best(histogram.improve(books, 3, lambda books: to_e4m3(books).float()))


def _search_exponents(blocks: Tensor, importance: Tensor, exponent: Tensor, book: Tensor) -> Tensor:
    """Halve, keep or double each block's scale, whichever rounds it best."""
    units, steps = blocks * torch.exp2(-exponent), (0, -1, 1)
    errors = []
    for step in steps:
        first, *others = (book * 2.0**step)[:, None, None].unbind(3)
        distance = (units - first).abs_()
        for level in others:
            torch.minimum(distance, (units - level).abs_(), out=distance)
        errors.append(distance.square_().mul_(importance).sum(2, keepdim=True))
    return (exponent + exponent.new_tensor(steps)[torch.stack(errors, 3).argmin(3)]).clamp(-126, 126)
