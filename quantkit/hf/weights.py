"""A checkpoint's tensors under the names and in the layouts that a model uses for them."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from quantkit.checkpoint.shards import Shards
from quantkit.errors import QuantKitError, blame


@dataclass(eq=False)
class _Origin:
    """The stored tensors from which transformers makes one or more of the model's, such as a layer's fused experts."""

    target: str
    converter: WeightConverter | None
    patterns: dict[str, str | None] = field(default_factory=dict)  # by stored key

    def build(self, stored: Mapping[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: stored[next(iter(self.patterns))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.target, key, pattern, stored[key])  # type: ignore[arg-type]
        with blame(f"the stored tensors do not make up {self.target}", RuntimeError, ValueError, KeyError):
            built = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in built.items()}


class Names:
    """Follows the renamings with which transformers loads old checkpoints, or a base model from a full one."""

    def __init__(self, model: PreTrainedModel, convert: bool) -> None:
        transforms = get_model_conversion_mapping(model)
        self.prefix, self.known = model.base_model_prefix, model.state_dict()
        self.renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self.converters = [t for t in transforms if convert and isinstance(t, WeightConverter)]

    def find(self, key: str) -> tuple[str | None, str | None]:
        """The model's name for a stored key, and the pattern of the converter that it goes through."""
        name, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.known)
        if name in self.known:
            return name, pattern
        return (key if key in self.known else None), None


class Weights:
    """`headers` has the model's tensors that the files provide. `extras` are the stored keys that it has no use for.

    quantkit's own checkpoints have the model's layouts already, and are read with `convert=False`.
    """

    def __init__(self, model: PreTrainedModel, shards: Shards, convert: bool = True) -> None:
        self.model, self.shards = model, shards
        self.extras: list[str] = []
        names = Names(model, convert)
        converters = {pattern: c for c in names.converters for pattern in c.source_patterns}
        origins: dict[str, _Origin] = {}
        for key in sorted(shards.headers, key=dot_natural_key):
            name, pattern = names.find(key)
            if name is None:
                self.extras.append(key)
            else:
                origins.setdefault(name, _Origin(name, converters.get(pattern or ""))).patterns[key] = pattern

        self.headers: dict[str, Tensor] = {}
        self._origins: dict[str, _Origin] = {}
        for origin in origins.values():
            built = origin.build(shards.headers, model)
            self.headers |= built
            self._origins |= dict.fromkeys(built, origin)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        origins = dict.fromkeys(self._origins[name] for name in names)
        stored = self.shards.read(key for origin in origins for key in origin.patterns)
        built = {name: tensor for origin in origins for name, tensor in origin.build(stored, self.model).items()}
        return {name: built[name] for name in names}

    def check(self, required: Iterable[str]) -> None:
        """Compare the files with the model's skeleton, before any memory is spent on either."""
        expected, ties = self.model.state_dict(), self.model.all_tied_weights_keys
        for name, header in self.headers.items():
            if name in expected and header.shape != expected[name].shape:
                found, wanted = list(header.shape), list(expected[name].shape)
                raise QuantKitError(f"{name} is stored as {found}, but the sizes in config.json make it {wanted}")
        provided = {ties.get(name, name) for name in self.headers}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        for name in required:
            if ties.get(name, name) not in provided and not any(re.search(pattern, name) for pattern in optional):
                raise QuantKitError(f"the checkpoint lacks the tensor {name}")
