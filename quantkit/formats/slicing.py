"""Cut a rectangle out of a packed weight without unpacking it, whatever its format."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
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
    copies = {}
    for name, step in _steps(format, height).items():
        tensor = tensors[name]
        index = (bands[:, None] * step + torch.arange(step, device=bands.device)).flatten()
        copies[name] = tensor[index.clamp_max(len(tensor) - 1)] if step else tensor
    return copies


def concatenate(format: Format, parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The weights' rows, one after the other. Each but the last has a multiple of the granule's."""
    whole = {}
    for name, step in _steps(format, granule(format)[0]).items():
        tensors = [part[name] for part in parts]
        if not step and not all(torch.equal(tensor, tensors[0]) for tensor in tensors):
            raise QuantKitError(f"its parts differ in {name}, of which one matrix has only one")
        whole[name] = torch.cat(tensors if step else tensors[:1])
    return whole


@functools.cache
def _steps(format: Format, height: int) -> dict[str, int]:
    """The length that so many rows add to each tensor: none to one that belongs to the whole matrix."""
    one, two = format.empty((height, 1)), format.empty((2 * height, 1))
    return {name: len(two[name]) - len(one[name]) for name in one}


@functools.lru_cache(maxsize=4096)
def _bounds(format: Format, start: Shape, shape: Shape) -> dict[str, tuple[list[int], list[int]]]:
    inner, outer = format.empty(shape), format.empty((start[0] + shape[0], start[1] + shape[1]))
    return {
        name: ([end - size for end, size in zip(outer[name].shape, t.shape, strict=True)], list(t.shape))
        for name, t in inner.items()
    }
