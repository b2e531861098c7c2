"""Cut a rectangle out of a packed weight without unpacking it, whatever its format."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from quantkit.formats.base import Format, Shape

HUGE = 2**30


@functools.cache
def granule(format: Format) -> Shape:
    """The least rectangle whose stored elements hold nothing of its neighbours'."""

    def sizes(side: int, axis: int) -> list[int]:
        shape = (side, HUGE) if axis == 0 else (HUGE, side)
        return [size for tensor in format.empty(shape).values() for size in tensor.shape]

    def least(axis: int) -> int:
        """Every dimension of a stored tensor is then either constant or in proportion to the side."""
        side, wholes = 1, sizes(HUGE, axis)
        while any(
            whole not in (size, size * HUGE // side) for size, whole in zip(sizes(side, axis), wholes, strict=True)
        ):
            side *= 2
        return side

    return least(0), least(1)


def cut(format: Format, tensors: Mapping[str, Tensor], start: Shape, shape: Shape) -> dict[str, Tensor]:
    """Views that hold the rectangle of `shape` at `start`, which must be a multiple of the format's granule."""
    views = {}
    for name, (offsets, sizes) in _bounds(format, start, shape).items():
        views[name] = tensors[name][tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))]
    return views


def select(format: Format, tensors: Mapping[str, Tensor], bands: Tensor, height: int) -> dict[str, Tensor]:
    """Copies that hold these bands of `height` rows, a multiple of the granule's. Rows past the end are filler."""
    one, two, copies = format.empty((height, 1)), format.empty((2 * height, 1)), {}
    for name, tensor in tensors.items():
        step = len(two[name]) - len(one[name])  # 0 for what belongs to the whole matrix
        index = (bands[:, None] * step + torch.arange(step, device=bands.device)).flatten()
        copies[name] = tensor[index.clamp_max(len(tensor) - 1)] if step else tensor
    return copies


@functools.lru_cache(maxsize=4096)
def _bounds(format: Format, start: Shape, shape: Shape) -> dict[str, tuple[list[int], list[int]]]:
    inner, outer = format.empty(shape), format.empty((start[0] + shape[0], start[1] + shape[1]))
    return {
        name: ([end - size for end, size in zip(outer[name].shape, t.shape, strict=True)], list(t.shape))
        for name, t in inner.items()
    }
