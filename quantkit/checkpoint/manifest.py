"""The `quantization_config` of a checkpoint: its format version and the format and shape of every packed layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from quantkit.errors import QuantKitError, blame
from quantkit.formats import Format, Shape, get_format
from quantkit.formats.base import meta

METHOD = "quantkit"
VERSION = 1  # rises only when an older quantkit would misread a newer checkpoint
MAX_SIDE = 2**30
ORDER = "input_order"

# An empty tensor. A loader that lacks quantkit lists it as unexpected, which tells the user what to do.
MARKER = "import_quantkit_before_loading_this_model"


@dataclass(frozen=True)
class Packed:
    format: Format
    shape: Shape
    permuted: bool = False  # the tensor ORDER says which input each stored column multiplies

    def empty(self) -> dict[str, Tensor]:
        """The layer's tensors, on the meta device."""
        return self.format.empty(self.shape) | ({ORDER: meta(torch.int32, self.shape[1])} if self.permuted else {})

    def spec(self) -> dict[str, Any]:
        return self.format.spec() | {"shape": list(self.shape)} | ({"permuted": True} if self.permuted else {})

    @property
    def weights(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.empty().values())


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, Packed]
    recipe: dict[str, Any] = field(default_factory=dict)  # a record for people; loading never reads it

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        version, layers = stored.get("version"), stored.get("layers")
        if type(version) is not int or version < 1:
            raise QuantKitError(f"config.json has no valid quantkit format version, but {version!r}")
        if version > VERSION:
            raise QuantKitError(f"config.json has format version {version}; upgrade quantkit, which reads {VERSION}")
        if not isinstance(layers, Mapping) or not layers:
            raise QuantKitError("config.json lists no quantised layers")
        return cls({name: _packed(name, entry) for name, entry in layers.items()}, stored.get("recipe") or {})

    def to_dict(self) -> dict[str, Any]:
        layers = {name: layer.spec() for name, layer in self.layers.items()}
        return {"quant_method": METHOD, "version": VERSION, "recipe": self.recipe, "layers": layers}

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers.values())

    @property
    def bits(self) -> float:
        """The true bits a weight of the packed layers, scales and padding included."""
        return 8 * self.nbytes / sum(layer.weights for layer in self.layers.values())

    def check(self, headers: Mapping[str, Tensor]) -> None:
        """Make sure that the files hold just the tensors that each layer's format calls for."""
        expected = {
            f"{name}.{key}": tensor for name, layer in self.layers.items() for key, tensor in layer.empty().items()
        }
        for key, tensor in expected.items():
            if key not in headers:
                raise QuantKitError(f"the checkpoint lacks the tensor {key}")
            if (headers[key].shape, headers[key].dtype) != (tensor.shape, tensor.dtype):
                raise QuantKitError(f"{key} is {_describe(headers[key])}, but config.json implies {_describe(tensor)}")
        for key in headers.keys() - expected.keys():
            layer, _, leaf = key.rpartition(".")
            if leaf == "weight_packed" or (layer in self.layers and leaf.startswith(("weight_", ORDER))):
                raise QuantKitError(f"config.json does not account for the tensor {key}")


def _packed(name: str, entry: Any) -> Packed:
    with blame(f"config.json, layer {name}"):
        match entry:
            case {"format": str(), "shape": [int(n), int(k)]} if min(n, k) > 0 and max(n, k) <= MAX_SIDE:
                spec = {key: value for key, value in entry.items() if key not in ("shape", "permuted")}
                return Packed(get_format(**spec), (n, k), entry.get("permuted") is True)
        raise QuantKitError("it needs a format and a shape of two positive numbers")


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
