"""int4 and int8: `(code - zero) * scale`, with a 16-bit scale for each group of inputs or each row."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
from quantkit.formats.base import Format, Params, Shape, meta
from quantkit.formats.floats import SCALE_DTYPES, scale_type
from quantkit.formats.grid import Grid
from quantkit.formats.packing import pack_bits, pad, to_tiles, unpack_bits

MIN_GROUP = 16  # one tensor-core step


@dataclass(frozen=True, kw_only=True)
class Integer(Format):
    bits: ClassVar[int]
    ranges: ClassVar[tuple[float, ...]]  # the fractions of a group's range that the search tries to cover

    group_size: int | None = None  # None: a scale per row
    zero_point: bool = False  # False: the zero is the middle code
    scale_dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.group_size
        if size is not None and (type(size) is not int or size < MIN_GROUP or size.bit_count() != 1):
            raise QuantKitError(f"the group size must be a power of two, {MIN_GROUP} or more, not {size!r}")
        if type(self.zero_point) is not bool:
            raise QuantKitError(f"zero_point must be true or false, not {self.zero_point!r}")
        if scale_type(self.scale_dtype) == torch.float32 and (size or self.zero_point):
            raise QuantKitError("scale_dtype must be bfloat16 or float16 where there are groups or zero points")

    def for_shape(self, shape: Shape) -> Self:
        """Other engines need whole groups, so a width of 576 takes groups of 64 in place of 128."""
        if self.group_size is None or shape[1] % self.group_size == 0:
            return self
        if self.group_size > shape[1]:
            return replace(self, group_size=None)
        whole = math.gcd(self.group_size, shape[1])
        return replace(self, group_size=whole) if whole >= 32 else self

    def group(self, shape: tuple[int, ...]) -> int:
        return self.group_size or shape[1]

    def fit_rows(self, weight: Tensor, importance: Tensor, shared: Params) -> Params:
        return self.best_of(self._candidates(weight), weight, importance, shared)

    def _candidates(self, weight: Tensor) -> Iterator[Params]:
        low, high = to_tiles(weight, 1, self.group(weight.shape)).aminmax(dim=2)
        low, high = low.clamp_max(0), high.clamp_min(0)
        dtype, top, middle = SCALE_DTYPES[self.scale_dtype], 2**self.bits - 1, 2 ** (self.bits - 1)
        for fraction in self.ranges:
            if self.zero_point:
                zero = (-low / (high - low) * top).nan_to_num().round()
                yield {"scale": ((high - low) * (fraction / top)).to(dtype), "zero": zero.to(torch.uint8)}
            else:  # the codes reach one step further below zero, so the scale's sign turns that side to the extreme
                yield {"scale": (low.where(-low >= high, high) * (-fraction / middle)).to(dtype)}

    def grid(self, params: Params, shape: Shape) -> Grid:
        scale = params["scale"].float()
        levels = torch.arange(2**self.bits, dtype=torch.float32, device=scale.device)
        if self.zero_point:
            return Grid(levels, scale, self.group(shape), params["zero"].float(), uniform=True)
        return Grid(levels - 2 ** (self.bits - 1), scale, self.group(shape), uniform=True)

    def pack(self, codes: Tensor, params: Params) -> dict[str, Tensor]:
        tensors = {"weight_packed": self._to_words(codes), "weight_scale": params["scale"]}
        if self.zero_point:  # packed down the rows
            tensors["weight_zero_point"] = self._to_words(params["zero"].T).T
        return tensors

    def unpack(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Params]:
        params = {"scale": tensors["weight_scale"]}
        if self.zero_point:
            params["zero"] = self._from_words(tensors["weight_zero_point"].T, shape[0]).T
        return self._from_words(tensors["weight_packed"], shape[1]), params

    def empty(self, shape: Shape) -> dict[str, Tensor]:
        (n, k), groups = shape, math.ceil(shape[1] / self.group(shape))
        tensors = {
            "weight_packed": meta(torch.int32, n, math.ceil(k * self.bits / 32)),
            "weight_scale": meta(SCALE_DTYPES[self.scale_dtype], n, groups),
        }
        if self.zero_point:
            tensors["weight_zero_point"] = meta(torch.int32, math.ceil(n * self.bits / 32), groups)
        return tensors

    def scheme(self) -> tuple[str, dict[str, Any]]:
        tiling = {"strategy": "group" if self.group_size else "channel", "group_size": self.group_size}
        return "pack-quantized", {"num_bits": self.bits, "type": "int", "symmetric": not self.zero_point} | tiling

    def _to_words(self, codes: Tensor) -> Tensor:
        data = pack_bits(pad(codes, 1, 32 // self.bits), self.bits)
        return data.flatten().view(torch.int32).view(len(codes), -1)

    def _from_words(self, words: Tensor, count: int) -> Tensor:
        data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
        return unpack_bits(data, self.bits)[:, :count]


@dataclass(frozen=True, kw_only=True)
class Int4(Integer):
    name = "int4"
    bits = 4
    ranges = tuple(1.12 - 0.03 * step for step in range(16))

    group_size: int | None = 128


@dataclass(frozen=True, kw_only=True)
class Int8(Integer):
    name = "int8"
    bits = 8
    ranges = (1.01, 0.97, 0.93, 0.88)
