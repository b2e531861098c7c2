"""Model families as data: within a block, which norm or layer feeds which layers, channel by channel.

A family that is not listed is quantised all the same. It only goes without what needs these facts: scales folded
into the module before, and the norms' gains as a hint of importance.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Feed:
    """Scaling one of `source`'s outputs scales an input of each of `readers` alike, and changes nothing else.

    Of a source that is several layers in one, such as `gate_up_proj`, the last outputs are meant.
    """

    source: str
    readers: tuple[str, ...]
    offset: float = 0.0  # the gain of a norm is its weight plus this
    gate: str | None = None  # a layer that sets what each of the source's outputs is multiplied by
    by_heads: bool = False  # several query heads read each head of values

    def within(self, block: str) -> Self:
        readers = tuple(f"{block}.{name}" for name in self.readers)
        return replace(
            self, source=f"{block}.{self.source}", readers=readers, gate=self.gate and f"{block}.{self.gate}"
        )

    def channels(self, width: int, config: PreTrainedConfig) -> Tensor:
        """For each of a reader's `width` inputs, the output that it comes from."""
        if not self.by_heads:
            return torch.arange(width)
        heads = config.num_attention_heads
        shared = getattr(config, "num_key_value_heads", None) or heads
        outputs = torch.arange(width * shared // heads)
        return outputs.view(shared, -1).repeat_interleave(heads // shared, 0).flatten()


def _qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{letter}_proj" for letter in "qkv")


_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_VALUES = Feed("self_attn.v_proj", ("self_attn.o_proj",), by_heads=True)
_GATED = Feed("mlp.up_proj", ("mlp.down_proj",), gate="mlp.gate_proj")
_ATTENTION = (Feed("input_layernorm", _qkv("self_attn")), _VALUES)
_LLAMA = (*_ATTENTION, Feed("post_attention_layernorm", _GATE_UP), _GATED)


def _gemma(mlp_norm: str) -> tuple[Feed, ...]:
    return Feed("input_layernorm", _qkv("self_attn"), 1.0), _VALUES, Feed(mlp_norm, _GATE_UP, 1.0), _GATED


# By `model_type`, each in the order in which the block runs.
FAMILIES: dict[str, tuple[Feed, ...]] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "granite"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe"), _ATTENTION),  # their second norm feeds a router too
    "gemma": _gemma("post_attention_layernorm"),
    **dict.fromkeys(("gemma2", "gemma3_text"), _gemma("pre_feedforward_layernorm")),
    "olmo2": (_VALUES, _GATED),  # its norms come after the branches
    "phi": (
        Feed("input_layernorm", (*_qkv("self_attn"), "mlp.fc1")),
        Feed("self_attn.v_proj", ("self_attn.dense",), by_heads=True),
    ),
    "phi3": (
        Feed("input_layernorm", ("self_attn.qkv_proj",)),
        Feed("self_attn.qkv_proj", ("self_attn.o_proj",), by_heads=True),
        Feed("post_attention_layernorm", ("mlp.gate_up_proj",)),
        Feed("mlp.gate_up_proj", ("mlp.down_proj",)),
    ),
    "gpt2": (Feed("ln_1", ("attn.c_attn",)), Feed("attn.c_attn", ("attn.c_proj",)), Feed("ln_2", ("mlp.c_fc",))),
    "gpt_neox": (
        Feed("input_layernorm", ("attention.query_key_value",)),
        Feed("post_attention_layernorm", ("mlp.dense_h_to_4h",)),
    ),
}


def find_feeds(model: PreTrainedModel, block: str) -> list[Feed]:
    """A block's feeds, with their modules' full names."""
    feeds = (feed.within(block) for feed in FAMILIES.get(model.config.get_text_config().model_type, ()))
    return [feed for feed in feeds if all(_has_weight(model, name) for name in (feed.source, *feed.readers))]


def _has_weight(model: PreTrainedModel, name: str) -> bool:
    """A model's own code may borrow a family's name and not its parts."""
    try:
        return getattr(model.get_submodule(name), "weight", None) is not None
    except AttributeError:
        return False
