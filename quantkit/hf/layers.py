"""The matrices of a transformers model: how each kind is read and replaced, and which ones have to stay dense."""

import re
import types
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quantkit.checkpoint.manifest import Packed
from quantkit.errors import QuantKitError
from quantkit.formats import QuantWeight, Shape
from quantkit.hf import experts
from quantkit.hf.structure import find_blocks, inside, is_experts, language_parts, reads_weight_of
from quantkit.nn import PackedModule, PermutedLinear, QuantEmbedding, QuantLinear
from quantkit.nn.experts import QuantExperts, stack, unstack

ROUTER = re.compile(r"\.(gate|router)\.")


@dataclass
class Layer:
    """An `nn.Linear`, seen as a matrix [N, K]. Subclasses adapt the other kinds."""

    model: nn.Module
    name: str
    role: str | None = None  # see recipe.Candidate
    obstacle: str | None = None
    origin: str | None = None  # see recipe.Candidate

    @property
    def module(self) -> nn.Module:
        """The dense module that owns the weight."""
        return self.model.get_submodule(self.name)

    @property
    def key(self) -> str:
        """The dense weight's name in a state dict."""
        return f"{self.name}.weight"

    @property
    def weight(self) -> Tensor:
        """[N, K], whatever the module's own layout."""
        return self.as_matrix(self.model.get_parameter(self.key).data)

    @property
    def shape(self) -> Shape:
        n, k = self.as_matrix(self.model.get_parameter(self.key).to("meta")).shape
        return n, k

    def as_matrix(self, dense: Tensor) -> Tensor:
        return dense

    def as_dense(self, matrix: Tensor) -> Tensor:
        """The inverse of `as_matrix`."""
        return matrix

    def tensors(self, weight: QuantWeight, like: Tensor) -> dict[str, Tensor]:
        """What a checkpoint holds in place of the dense weight."""
        packed = weight.pack() | {"weight": like.new_empty(0)}
        return {f"{self.name}.{key}": tensor for key, tensor in packed.items()}

    def replace(self, packed: Packed) -> nn.Module:
        """Put a packed module in the model, with its tensors still on the meta device."""
        (n, k), kind = packed.shape, PermutedLinear if packed.permuted else QuantLinear
        layer = kind(k, n, packed.format, bias=False, device="meta", dtype=self.weight.dtype)
        layer.bias = self.module.bias  # type: ignore[assignment]
        return self._swap(layer)

    def _swap(self, layer: nn.Module) -> nn.Module:
        """The dense module is kept, without its weight and outside the model, for `model.dequantize()`."""
        vars(layer).update(_is_hf_initialized=True, replaced=(dense := self.module))
        self.model.set_submodule(self.name, layer)
        del dense.weight
        return layer

    def tie(self) -> None:
        """Put a packed module in the model whose tensors are those of `origin`, which is packed already."""
        origin: Any = self.model.get_submodule(str(self.origin))
        module, keys = self.replace(Packed(origin.format, origin.shape)), origin.format.empty(origin.shape)
        for key in ("weight", *keys):
            setattr(module, key, getattr(origin, key))
        self.model.all_tied_weights_keys.update({f"{self.name}.{key}": f"{self.origin}.{key}" for key in keys})  # type: ignore[operator, union-attr]


class Transposed(Layer):
    """GPT-2's Conv1D, which keeps [K, N]."""

    def as_matrix(self, dense: Tensor) -> Tensor:
        return dense.T

    def as_dense(self, matrix: Tensor) -> Tensor:
        return matrix.T


class Table(Layer):
    """An `nn.Embedding`: [tokens, width], which is also the [N, K] of a head that is tied to it."""

    def replace(self, packed: Packed) -> nn.Module:
        module: Any = self.module
        scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", 1.0))
        table = QuantEmbedding(*packed.shape, packed.format, module.padding_idx, scale, "meta", self.weight.dtype)
        return self._swap(table)


class Experts(Layer):
    """One projection of a mixture's experts, which transformers keeps in a 3-D Parameter. See `nn.experts.stack`."""

    @property
    def module(self) -> Any:
        return self.model.get_submodule(self.name.rpartition(".")[0])

    @property
    def key(self) -> str:
        return self.name

    @property
    def weights(self) -> Tensor:
        """[experts, N, K], a view of the Parameter."""
        return self._upright(self.model.get_parameter(self.key).data)

    def as_matrix(self, dense: Tensor) -> Tensor:
        return stack(self._upright(dense))

    def as_dense(self, matrix: Tensor) -> Tensor:
        return self._upright(unstack(matrix, *self.weights.shape[:2]))

    def inputs(self, hidden_states: Tensor, chosen: Tensor) -> Tensor:
        """What the experts of this projection see, [T, top_k, K], given the first two arguments of `module`."""
        if self.name.endswith(".down_proj"):
            return experts.activate(self.module, hidden_states, chosen)
        return hidden_states[:, None].expand(*chosen.shape, -1)

    def replace(self, packed: Packed) -> nn.Module:
        (count, n, k), module, leaf = self.weights.shape, self.module, self.name.rpartition(".")[2]
        layer = QuantExperts(count, k, n, packed.format, device="meta", dtype=self.weights.dtype)
        delattr(module, leaf)
        module.add_module(leaf, layer)
        module.forward = types.MethodType(experts.forward, module)
        module._is_hf_initialized = layer._is_hf_initialized = True  # type: ignore[assignment]
        return layer

    def _upright(self, dense: Tensor) -> Tensor:
        return dense.mT if self.module.is_transposed else dense


def find_layers(model: PreTrainedModel) -> dict[str, Layer]:
    """Every dense matrix that is multiplied or looked up, in the model's order."""
    experts.adapt(model)
    blocks, language = find_blocks(model), language_parts(model)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = {layer.name: layer for name, module in model.named_modules() for layer in _layers_of(model, name, module)}
    shared = _assign_roles(model, layers)
    for name, layer in layers.items():
        if name not in shared and (uses[id(model.get_parameter(layer.key))] > 1 or _is_tied(model, layer.key)):
            layer.obstacle = "tied to another layer"
        elif isinstance(layer, Table) and not layer.role:
            layer.obstacle = "a lookup table"
        elif not layer.role and not inside(name, language):
            layer.obstacle = "outside the language model"
        elif not layer.role and blocks and not inside(name, blocks):
            layer.obstacle = layer.obstacle or "outside the blocks"
    return layers


def other_weights(model: PreTrainedModel, layers: Mapping[str, Layer]) -> dict[str, str]:
    """The matrices in the blocks that are no kind of layer known here, each with the reason that it stays dense."""
    blocks, known = find_blocks(model), {layer.key for layer in layers.values()}
    return {
        key.removesuffix(".weight"): "a router" if ROUTER.search(key) else "not a linear layer"
        for key, parameter in model.named_parameters()
        if key not in known and not key.endswith("bias") and sum(side > 1 for side in parameter.shape) > 1
        if inside(key, blocks)
    }


def replace_layers(model: PreTrainedModel, packed: Mapping[str, Packed]) -> dict[str, nn.Module]:
    """Make a skeleton ready for a checkpoint's tensors."""
    layers = find_layers(model)
    for name, entry in packed.items():
        if name not in layers:
            raise QuantKitError(f"config.json lists {name} as quantised, but the model has no such layer")
        if entry.permuted and isinstance(layers[name], Table | Experts):
            raise QuantKitError(f"config.json says that {name} is permuted, which only a linear layer can be")
        if layers[name].shape != entry.shape:
            found, wanted = list(entry.shape), list(layers[name].shape)
            raise QuantKitError(f"{name} is stored as {found}, but the sizes in config.json make it {wanted}")
    replaced = {name: layers[name].replace(entry) for name, entry in packed.items()}
    for twin in twins(layers, packed):
        twin.tie()
    return replaced


def twins(layers: Mapping[str, Layer], packed: Collection[str]) -> list[Layer]:
    """The layers that have no tensors of their own, because they are tied to a packed one."""
    return [layer for name, layer in layers.items() if layer.origin in packed and name not in packed]


def _assign_roles(model: PreTrainedModel, layers: Mapping[str, Layer]) -> set[str]:
    """Mark the head and the token embeddings. Returns the layers that can share the embeddings' packed table."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        table = None
    head, ties = model.get_output_embeddings(), model.all_tied_weights_keys
    for layer in layers.values():
        if layer.module is head:
            layer.role = "head"
    key = next((layer.key for layer in layers.values() if layer.module is table and isinstance(layer, Table)), None)
    by_key, root = {layer.key: layer for layer in layers.values()}, ties.get(key, key)
    keys = [root, *(target for target, source in ties.items() if source == root)]
    group = [by_key[key] for key in keys if key in by_key]
    for layer in group:
        layer.role = layer.role or ("embeddings" if isinstance(layer, Table) else "head")
        layer.origin = None if layer is group[0] else group[0].name
        if layer.origin and getattr(layer.module, "bias", None) is not None:
            layer.obstacle = "it is tied and has a bias"  # which transformers cuts to the length of the tied `weight`
    return {layer.name for layer in group} if len(group) == len(keys) else set()


def _layers_of(model: nn.Module, name: str, module: nn.Module) -> Iterator[Layer]:
    if isinstance(module, PackedModule):
        return
    if isinstance(module, nn.Embedding):
        plain = type(module).forward is nn.Embedding.forward or type(module).__name__.endswith("ScaledWordEmbedding")
        yield Table(model, name, obstacle=None if plain and not module.max_norm else "not a plain table")
    elif isinstance(module, nn.Linear | Conv1D):
        kind = Transposed if isinstance(module, Conv1D) else Layer
        yield kind(model, name, obstacle=_obstacle(model, name, module))
    elif is_experts(module):
        dense = [leaf for leaf in experts.projections(module) if isinstance(getattr(module, leaf), Tensor)]
        yield from (Experts(model, f"{name}.{leaf}") for leaf in dense)


def _obstacle(model: nn.Module, name: str, module: nn.Module) -> str | None:
    parent_name, _, child = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    routes = child in ("gate", "router") and hasattr(parent, "experts")
    if routes or child == "shared_expert_gate" or any("Router" in type(m).__name__ for m in (module, parent)):
        return "a router"
    if reads_weight_of(type(parent), child) and getattr(parent, "slow_but_exact", True):  # BLOOM does only then
        return "the model reads its weight directly"
    ordinary = type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"
    if not ordinary or {key for key, _ in module.named_parameters()} - {"weight", "bias"}:
        return "not a plain linear layer"
    return None


def _is_tied(model: PreTrainedModel, key: str) -> bool:
    ties = model.all_tied_weights_keys
    return key in ties or key in ties.values()
