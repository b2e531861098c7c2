"""Tensor parallelism through transformers' `tp_plan`.

transformers would split every stored tensor along one dimension, which cuts tiles apart. So it gets to split only a
stand-in for the dense weight, and each rank then reads that same rectangle from the packed one.
"""

import re
import types
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import Packed
from quantkit.errors import QuantKitError
from quantkit.formats import QuantWeight, Shape
from quantkit.formats.slicing import cut, granule
from quantkit.hf import experts
from quantkit.hf.structure import is_experts
from quantkit.hf.weights import Weights
from quantkit.nn import PackedModule, QuantExperts, QuantLinear


class ShardedLinear(nn.Linear):
    """A rank's share of a QuantLinear. `local` covers whole tiles, so it may reach a little past the share."""

    _hf_quantized_needs_local_tp = True  # asks transformers for plain tensors in place of DTensors
    _is_hf_initialized = True

    def __init__(self, whole: QuantLinear) -> None:
        super().__init__(whole.in_features, whole.out_features, bias=False, device="meta", dtype=whole.weight.dtype)
        self.format, self.bias = whole.format, whole.bias

    def fill(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        whole = self.out_features, self.in_features
        shape, start = whole, (0, 0)
        if isinstance(weight := self.weight, DTensor):
            if not all(type(placement).__name__ in ("Shard", "Replicate") for placement in weight.placements):
                raise QuantKitError("a quantised layer can be split into plain runs of rows or columns only")
            shape, start = compute_local_shape_and_global_offset(whole, weight.device_mesh, weight.placements)  # type: ignore[assignment]
        (top, n), (left, k) = map(_widen, start, shape, granule(self.format), whole)
        tensors = {name: t.to(device, copy=True) for name, t in cut(self.format, stored, (top, left), (n, k)).items()}
        self.local = QuantLinear.from_weight(QuantWeight.unpack(self.format, tensors, (n, k)), None, weight.dtype)
        self.rows = slice(start[0] - top, start[0] - top + shape[0])
        self.padding = start[1] - left, left + k - start[1] - shape[1]
        self.weight = self.local.weight

    def forward(self, x: Tensor) -> Tensor:
        out = self.local(F.pad(x, self.padding) if any(self.padding) else x)[..., self.rows]
        return out.contiguous() if self.bias is None else out + self.bias

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The stand-in is left out, so that the loader neither looks for it nor allocates it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "weight"]


class TensorParallel:
    """Takes the packed layers out of transformers' hands before loading, and fills in this rank's shares after."""

    def __init__(self, model: PreTrainedModel, layers: Mapping[str, Packed], weights: Weights) -> None:
        if permuted := [name for name, layer in layers.items() if layer.permuted]:
            raise QuantKitError(f"tensor parallelism cannot split {permuted[0]}, whose inputs are permuted (desc_act)")
        self.model, self.weights = model, weights
        self.layers = {name: model.get_submodule(name) for name in layers}
        self.layers = {name: layer for name, layer in self.layers.items() if type(layer) in (QuantLinear, QuantExperts)}
        for name, layer in self.layers.items():
            model.set_submodule(name, _Absent() if isinstance(layer, QuantExperts) else ShardedLinear(layer))
        model._keys_to_ignore_on_load_unexpected |= {re.escape(f"{name}.weight") for name in self.layers}

        # Experts are dealt out whole, below. Any other kind of packed layer is replicated.
        owners = [name for name, module in model.named_modules() if is_experts(module)]
        owners += [name for name, module in model.named_modules() if isinstance(module, PackedModule)]
        globs = tuple({re.sub(r"\.\d+(?=\.|$)", ".*", name) + "." for name in owners})
        model._tp_plan = {key: style for key, style in model._tp_plan.items() if not f"{key}.".startswith(globs)}

    def fill(self) -> None:
        device = next(parameter.device for parameter in self.model.parameters() if not parameter.is_meta)
        for name, whole in self.layers.items():
            stored = self.weights.read(f"{name}.{key}" for key in whole.format.empty(whole.shape))
            stored = {key.rpartition(".")[2]: tensor for key, tensor in stored.items()}
            if isinstance(whole, QuantExperts):
                self.model.set_submodule(name, _ShardedExperts(whole, stored, device))
                owner = self.model.get_submodule(name.rpartition(".")[0])
                owner.forward = types.MethodType(_forward_over_ranks, owner)
            else:
                self.model.get_submodule(name).fill(stored, device)


class _Absent(nn.Module):
    _is_hf_initialized = True


class _ShardedExperts(QuantExperts):
    """This rank's run of a layer's experts. They keep their numbers."""

    def __init__(self, whole: QuantExperts, stored: Mapping[str, Tensor], device: torch.device) -> None:
        self.first, end = _my_experts(whole.experts)
        sizes = end - self.first, whole.in_features, whole.expert_features
        super().__init__(*sizes, whole.format, device, whole.weight.dtype)
        share = cut(self.format, stored, (self.first * self.stride, 0), self.shape)
        self._store({name: tensor.to(device, copy=True) for name, tensor in share.items()})
        self.prepare()

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, chosen - self.first)


def _forward_over_ranks(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """A choice of another rank's expert goes to one of this rank's, with a weight of zero."""
    first, end = _my_experts(module.num_experts)
    mine = (first <= top_k_index) & (top_k_index < end)
    out = experts.forward(module, hidden_states, top_k_index.clamp(first, end - 1), top_k_weights * mine)
    dist.all_reduce(out)
    return out


def _my_experts(count: int) -> Shape:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if count < ranks:
        raise QuantKitError(f"{count} experts cannot be shared among {ranks} ranks")
    return count * rank // ranks, count * (rank + 1) // ranks


def _widen(start: int, length: int, step: int, limit: int) -> tuple[int, int]:
    """The start and length of the least run of whole steps that holds this one."""
    first = start - start % step
    return first, min(limit, start + length + -(start + length) % step) - first
