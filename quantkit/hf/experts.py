"""Run transformers' fused experts when some of their projections are QuantExperts."""

import types
from typing import Any

import torch
from torch import Tensor

from quantkit.nn.experts import QuantExperts, route


def projections(module: Any) -> tuple[str, str]:
    """The names of the module's two 3-D weights, in the order of their use."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes the place of the module's own `forward`: [T, hidden] -> [T, hidden]."""
    out = project(module, "down_proj", activate(module, hidden_states, top_k_index), top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out.flatten(0, 1), top_k_index.flatten()).view_as(out)
    return (out * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def activate(module: Any, hidden_states: Tensor, chosen: Tensor) -> Tensor:
    """The inputs of `down_proj`, [T, top_k, K]."""
    up = project(module, projections(module)[0], hidden_states, chosen).flatten(0, 1)
    return (module._apply_gate(up) if module.has_gate else module.act_fn(up)).unflatten(0, chosen.shape)


def project(module: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    projection = getattr(module, name)
    if isinstance(projection, QuantExperts):
        out = projection(x, chosen)
    else:
        dense = projection.mT if module.is_transposed else projection
        out = route(x, chosen, dense.__getitem__, dense.shape[1])
    return out + getattr(module, f"{name}_bias")[chosen] if module.has_bias else out


def adapt(model: Any) -> None:
    """Give Llama 4's experts the interface that other families share. What the model computes stays the same."""
    for block in model.modules():
        if type(block).__name__ == "Llama4TextMoe" and not hasattr(module := block.experts, "has_gate"):
            vars(module).update(has_gate=True, has_bias=False, is_transposed=True)
            module._apply_gate, module.forward = types.MethodType(_gate, module), types.MethodType(forward, module)
            block.forward = types.MethodType(_llama4_forward, block)


def _gate(module: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The router's score scales an expert's input, not its output, so each choice goes in as a token of its own."""
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    scores, chosen = scores.topk(block.top_k)
    inputs = (tokens[:, None] * scores[..., None]).flatten(0, 1)
    routed = block.experts(inputs, chosen.view(-1, 1), torch.ones_like(scores).view(-1, 1))
    return block.shared_expert(tokens) + routed.unflatten(0, chosen.shape).sum(1), logits
