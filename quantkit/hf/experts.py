"""Run transformers' fused experts when some of their projections are QuantExperts."""

from typing import Any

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
