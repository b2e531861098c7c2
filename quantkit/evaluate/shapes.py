"""Models of well-known shapes with random weights, which run as fast as the real ones and need no download."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from quantkit.nn import QuantLinear

# Llama 3's: width, feed-forward width, blocks, query heads.
SHAPES = {"1b": (2048, 8192, 16, 32), "8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}


def random_layer(shape: tuple[int, int], format: str | None, device: str = "cuda") -> nn.Linear:
    """bf16 where `format` is None."""
    dense = nn.Linear(shape[1], shape[0], bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    return dense if format is None else QuantLinear.from_linear(dense, format)


def random_model(shape: str, format: str | None, head: str | None = None, device: str = "cuda") -> Any:
    width, inner, blocks, heads = SHAPES[shape]
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
    }
    config = LlamaConfig.from_dict(
        sizes | {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    first_of = functools.cache(random_layer)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            layer = first_of(tuple(module.weight.shape), head if module is model.lm_head else format, device)
            model.set_submodule(name, copy.deepcopy(layer))
        elif not [*module.children()]:
            model._init_weights(module.to_empty(device=device))
    return model
