"""What a format is, and a weight stored in one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
from quantkit.formats.activations import ACTIVATIONS
from quantkit.formats.grid import Grid

Shape = tuple[int, int]  # (N, K): outputs, inputs
Params = dict[str, Tensor]  # what a format keeps beside the codes, in its storage dtypes

# Weights handled at a time: a CPU wants them in its cache, a GPU wants few launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**25


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A way to store a matrix as one code a weight and a few parameters a tile. Its fields are its options."""

    name: ClassVar[str]
    tile_rows: ClassVar[int] = 1  # rows that share parameters

    activations: str | None = None  # the format that a layer's inputs are rounded to, if any

    def __post_init__(self) -> None:
        if self.activations not in (None, *ACTIVATIONS):
            raise QuantKitError(f"unknown activation format {self.activations!r}; choose from {', '.join(ACTIVATIONS)}")

    @abstractmethod
    def fit_rows(self, weight: Tensor, importance: Tensor, shared: Params) -> Params:
        """The parameters of some whole tiles' rows. `weight` and `importance` are float32 and of one shape."""

    @abstractmethod
    def grid(self, params: Params, shape: Shape) -> Grid:
        """The values that `params` let each weight take."""

    @abstractmethod
    def pack(self, codes: Tensor, params: Params) -> dict[str, Tensor]:
        """The checkpoint's tensors, by name."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Params]:
        """The inverse of `pack`."""

    @abstractmethod
    def empty(self, shape: Shape) -> dict[str, Tensor]:
        """What `pack` returns for a weight of this shape, on the meta device."""

    def fit_shared(self, weight: Tensor) -> Params:
        """The parameters that belong to the whole matrix."""
        return {}

    def scheme(self) -> tuple[str, dict[str, Any]] | None:
        """compressed-tensors' name for `pack`'s layout and its arguments for the weights, if it has this format."""
        return None

    def for_shape(self, shape: Shape) -> Self:
        """This format with its options adapted to one layer."""
        return self

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Params:
        """Parameters that make `sum(importance * error**2)` small. `importance` broadcasts to [N, K]."""
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise QuantKitError("the weight holds NaN or infinite values")
        importance = weight.new_ones(()) if importance is None else importance
        shared = self.fit_shared(weight)
        step = self.chunk_rows(weight)
        chunks = zip(
            weight.split(step), importance.to(weight.device, torch.float32).expand_as(weight).split(step), strict=True
        )
        parts = [self.fit_rows(rows.float(), weights, shared) for rows, weights in chunks]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | shared

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> "QuantWeight":
        """Fit, then round each weight to the nearest value."""
        weight = weight.detach()
        params = self.fit(weight, importance)
        return QuantWeight(self, self.grid(params, _shape(weight)).encode(weight), params)

    def chunk_rows(self, matrix: Tensor) -> int:
        """How many rows of `matrix` to work on at a time."""
        chunk = CPU_CHUNK if matrix.is_cpu else GPU_CHUNK
        return max(1, chunk // matrix.shape[1] // self.tile_rows) * self.tile_rows

    def best_of(self, candidates: Iterable[Params], weight: Tensor, importance: Tensor, shared: Params) -> Params:
        """For each group, the candidate that rounds it best. Each parameter is [N, K / group]."""
        Scored = tuple[Tensor, Params]

        def better(a: Scored, b: Scored) -> Scored:
            wins = b[0] < a[0]
            return b[0].where(wins, a[0]), {name: b[1][name].where(wins, a[1][name]) for name in a[1]}

        scored = ((self.grid(c | shared, _shape(weight)).error(weight, importance), c) for c in candidates)
        return functools.reduce(better, scored)[1]

    def nbytes(self, shape: Shape) -> int:
        """The true size of a layer, padding included."""
        return sum(tensor.nbytes for tensor in self.empty(shape).values())

    def spec(self) -> dict[str, Any]:
        """JSON for which `get_format(**spec)` is this format."""
        return {"format": self.name} | asdict(self)


@dataclass(frozen=True)
class QuantWeight:
    """A quantised matrix: all that passes from an algorithm to a checkpoint, so that nothing is rounded twice."""

    format: Format
    codes: Tensor  # uint8 [N, K]: positions in the grid's ascending levels
    params: Params

    @classmethod
    def unpack(cls, format: Format, tensors: Mapping[str, Tensor], shape: Shape) -> Self:
        return cls(format, *format.unpack(tensors, shape))

    @property
    def shape(self) -> Shape:
        return _shape(self.codes)

    @property
    def grid(self) -> Grid:
        return self.format.grid(self.params, self.shape)

    def pack(self) -> dict[str, Tensor]:
        return {name: tensor.contiguous() for name, tensor in self.format.pack(self.codes, self.params).items()}

    def dequantize(self) -> Tensor:
        """float32 [N, K]."""
        return self.grid.decode(self.codes)


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _shape(matrix: Tensor) -> Shape:
    rows, columns = matrix.shape
    return rows, columns
