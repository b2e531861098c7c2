"""Turn a loaded model's packed layers back into the dense ones that they stand for."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quantkit.errors import QuantKitError
from quantkit.nn import PackedModule, QuantEmbedding, QuantExperts


def dequantize(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """In place. Layers are found wherever they are, since an adapter may have wrapped them."""
    packed = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
    if any(parameter.is_meta for parameter in model.parameters()) or any(name.endswith(".local") for name in packed):
        raise QuantKitError("a model that is offloaded or split cannot be made dense; use `quantkit export --to dense`")
    shared: dict[PackedModule, nn.Parameter] = {}
    for name, layer in packed.items():
        owner, _, leaf = name.rpartition(".")
        parent: Any = model.get_submodule(owner)
        weight = shared.pop(layer, None)
        weight = nn.Parameter(layer.dequantize().to(dtype).contiguous()) if weight is None else weight
        shared |= dict.fromkeys(layer._twins, weight)
        delattr(parent, leaf)
        setattr(parent, leaf, _dense(layer, weight, parent))
    for key in [key for key in model.all_tied_weights_keys if key.rpartition(".")[2].startswith("weight_")]:
        del model.all_tied_weights_keys[key]
    model._weight_conversions = None  # save under the family's original names again
    return model


def _dense(layer: Any, weight: nn.Parameter, parent: Any) -> nn.Module | nn.Parameter:
    if isinstance(layer, QuantExperts):
        return nn.Parameter(weight.mT.contiguous()) if parent.is_transposed else weight
    module = layer.replaced
    if isinstance(module, Conv1D):
        weight = nn.Parameter(weight.T.contiguous())
        if hasattr(parent, "fan_in_fan_out"):  # a LoRA layer, which took it for a Linear
            parent.fan_in_fan_out = True
    module.weight = weight
    if not isinstance(layer, QuantEmbedding):
        module.bias = layer.bias
    elif "embed_scale" in module._buffers:
        module.embed_scale = torch.tensor(layer.scale, device=weight.device)
    return module.train(layer.training)
