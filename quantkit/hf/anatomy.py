"""The parts of a Llama-like decoder, read off a transformers model, for the fused decoding step."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama."""

    window_in: Literal["config", "attention"] | None = None  # which object's `sliding_window` counts
    qk_norm: bool = False
    mixture: bool = False  # its feed-forward modules run as they are


FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(window_in="config"),
    "MixtralForCausalLM": Family(window_in="config", mixture=True),
    "Qwen2ForCausalLM": Family(window_in="attention"),
    "Qwen3ForCausalLM": Family(window_in="attention", qk_norm=True),
    "Qwen3MoeForCausalLM": Family(window_in="config", qk_norm=True, mixture=True),
}


class Norm(NamedTuple):
    gains: Tensor
    epsilon: float


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: tuple[nn.Module, ...]
    qk_norms: tuple[Tensor, Tensor, float] | None
    scaling: float
    window: int | None
    output: nn.Module
    mlp_norm: Norm
    mlp: nn.Module
    swiglu: tuple[nn.Module, nn.Module, nn.Module] | None  # gate, up and down, where `mlp` is no more than that


@dataclass(frozen=True)
class Anatomy:
    embeddings: nn.Module
    rotary: nn.Module
    fixed_rope: bool  # a position's angles do not depend on the length so far
    query_heads: int
    heads: int  # of keys and values
    blocks: tuple[Block, ...]
    norm: Norm
    head: nn.Module


def dissect(model: Any) -> Anatomy | None:
    """None for any other family, and for a model whose code is not transformers' own."""
    family = FAMILIES.get(type(model).__name__)
    own = all(
        type(module).__module__.startswith(("transformers.", "torch.", "quantkit.")) for module in model.modules()
    )
    if family is None or not own:
        return None
    body = model.model
    blocks = tuple(_block(layer, family, model.config) for layer in body.layers)
    fixed_rope = body.rotary_emb.rope_type in ("default", "linear", "llama3", "yarn")
    heads = model.config.num_attention_heads, model.config.num_key_value_heads
    return Anatomy(body.embed_tokens, body.rotary_emb, fixed_rope, *heads, blocks, _norm(body.norm), model.lm_head)


def _block(layer: Any, family: Family, config: Any) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    holder = {"config": config, "attention": attention, None: None}[family.window_in]
    return Block(
        attention_norm=_norm(layer.input_layernorm),
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        qk_norms=(attention.q_norm.weight, *_norm(attention.k_norm)) if family.qk_norm else None,
        scaling=attention.scaling,
        window=getattr(holder, "sliding_window", None),
        output=attention.o_proj,
        mlp_norm=_norm(layer.post_attention_layernorm),
        mlp=mlp,
        swiglu=(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        if config.hidden_act == "silu" and not family.mixture
        else None,
    )


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)
