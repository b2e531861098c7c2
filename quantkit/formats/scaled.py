"""What the formats of the form `element * scale` share. Each adds its element type and its kind of scale."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from quantkit.formats.base import Format, Params, Shape, meta
from quantkit.formats.elements import Element
from quantkit.formats.grid import Grid
from quantkit.formats.packing import pack_bits, pad, to_tiles, unpack_bits


@dataclass(frozen=True, kw_only=True)
class ElementGrid(Grid):
    """The search of the scales needs only errors, which an element type knows without codes."""

    element: Element

    def error(self, weight: Tensor, importance: Tensor) -> Tensor:
        groups, scale = self._groups(weight), self.scale[..., None]
        error = self.element.distance(groups / scale).mul_(scale)
        error = error.where(error.abs() < torch.inf, groups)  # under a scale of zero, every weight becomes zero
        return error.square_().mul_(self._groups(importance.expand_as(weight))).sum(2)


@dataclass(frozen=True, kw_only=True)
class Scaled(Format):
    element: ClassVar[Element]
    block: ClassVar[int | None]  # weights in a row that share a scale; None: all of them
    packed_dtype: ClassVar[torch.dtype] = torch.uint8

    @property
    @abstractmethod
    def scale_type(self) -> torch.dtype: ...

    @abstractmethod
    def candidates(self, extreme: Tensor, shared: Params) -> Iterable[Tensor]:
        """Stored scales to try, given each block's weight of the largest magnitude. Ties go to the first."""

    def scales(self, params: Params) -> Tensor:
        """What multiplies each block's elements, as float32."""
        return params["scale"].float()

    def group(self, shape: tuple[int, ...]) -> int:
        return self.block or shape[1]

    def fit_rows(self, weight: Tensor, importance: Tensor, shared: Params) -> Params:
        low, high = to_tiles(weight, 1, self.group(weight.shape)).aminmax(dim=2)
        scales = self.candidates(low.where(-low > high, high), shared)
        return self.best_of(({"scale": scale} for scale in scales), weight, importance, shared)

    def grid(self, params: Params, shape: Shape) -> Grid:
        scale = self.scales(params)
        return ElementGrid(self.element.levels(scale.device), scale, self.group(shape), element=self.element)

    def pack(self, codes: Tensor, params: Params) -> dict[str, Tensor]:
        bits = self.element.bits
        packed = pack_bits(pad(self.element.to_bits(codes), 1, 8 // bits), bits).view(self.packed_dtype)
        return {"weight_packed": packed} | {f"weight_{name}": tensor for name, tensor in params.items()}

    def unpack(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Params]:
        params = {name.removeprefix("weight_"): tensor for name, tensor in tensors.items()}
        stored = unpack_bits(params.pop("packed").view(torch.uint8), self.element.bits)
        return self.element.to_ranks(stored[:, : shape[1]]), params

    def empty(self, shape: Shape) -> dict[str, Tensor]:
        n, k = shape
        return {
            "weight_packed": meta(self.packed_dtype, n, math.ceil(k * self.element.bits / 8)),
            "weight_scale": meta(self.scale_type, n, math.ceil(k / self.group(shape))),
        }
