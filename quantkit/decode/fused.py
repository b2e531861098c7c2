"""A Llama-like model with its layers grouped: a step in five kernels a block, and a prompt in few calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from quantkit.decode import attention
from quantkit.decode.projection import Projection
from quantkit.decode.step import Step
from quantkit.hf.anatomy import Anatomy, Block
from quantkit.nn.engine import has_kernels


class FusedStep(Step):
    def __init__(self, model: Any, batch: int, capacity: int, parts: "FusedModel") -> None:
        super().__init__(model, batch, capacity)
        self.parts = parts
        self.rope: Tensor | None = None  # [B, capacity, 2, D], by place in the cache

    def seek(self, positions: Tensor) -> None:
        super().seek(positions)
        if self.parts.anatomy.fixed_rope:
            offsets = torch.arange(-self.length, self.capacity - self.length, device=positions.device)
            table = self.parts.rope(self.positions + offsets)
            self.rope = table if self.rope is None else self.rope.copy_(table)

    @functools.cached_property
    def _attend(self) -> Callable[..., Tensor]:
        return attention.choose(self.layers[0].keys, self.parts.anatomy.query_heads)

    def forward(self) -> Tensor:
        anatomy, attend = self.parts.anatomy, self._attend
        rope = self.parts.rope(self.positions) if self.rope is None else self.rope.index_select(1, self.index[None])
        hidden, rope = anatomy.embeddings(self.tokens[:, 0]), rope[:, 0]
        for block, cache in zip(self.parts.blocks, self.layers, strict=True):
            settings = block.parts.qk_norms, block.parts.scaling, block.parts.window
            mixed = attend(block.qkv(hidden), cache.keys, cache.values, self.mask, self.index, rope, *settings)
            hidden = block.feed_forward(block.output(mixed, residual=hidden))
        return self.parts.logits(hidden)


class FusedBlock:
    def __init__(self, parts: Block) -> None:
        self.parts = parts
        self.qkv, self.output = Projection(parts.qkv, parts.attention_norm), Projection([parts.output])
        if parts.swiglu is not None:
            self.gate_up, self.down = (
                Projection(parts.swiglu[:2], parts.mlp_norm, gated=True),
                Projection(parts.swiglu[2:]),
            )

    def feed_forward(self, hidden: Tensor) -> Tensor:
        if self.parts.swiglu is not None:
            return self.down(self.gate_up(hidden), residual=hidden)
        return hidden.add_(self.parts.mlp(attention.rms_norm(hidden, *self.parts.mlp_norm)[:, None])[:, 0])


class FusedModel:
    """The model's own weights, grouped for the step."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.blocks = [FusedBlock(block) for block in anatomy.blocks]
        self.head = Projection([anatomy.head], anatomy.norm)

    def rope(self, positions: Tensor) -> Tensor:
        """[B, T] -> [B, T, 2, D]."""
        return torch.stack(self.anatomy.rotary(self.anatomy.norm.gains, positions), 2)

    def prefill(self, tokens: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The logits after `tokens`, [B, T], each of which sees all before it. They go into the empty `cache`."""
        hidden, rope = self.anatomy.embeddings(tokens.flatten()), self.rope(positions)
        for index, block in enumerate(self.blocks):
            qkv = block.qkv(hidden).unflatten(0, tokens.shape)
            heads = attention.split_heads(qkv, self.anatomy.heads, rope, block.parts.qk_norms)
            q, k, v = (x.transpose(1, 2) for x in heads)
            cache.update(k, v, index)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=block.parts.scaling, enable_gqa=True)
            hidden = block.feed_forward(block.output(mixed.transpose(1, 2).reshape(len(hidden), -1), residual=hidden))
        return self.logits(hidden.unflatten(0, tokens.shape)[:, -1].contiguous())

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.anatomy.head
        if (hidden.is_cpu or has_kernels(hidden.device)) and type(head) is nn.Linear and head.bias is None:
            if hidden.is_cpu:
                from quantkit.cpu.head import normed_product
            else:
                from quantkit.kernels.head import normed_product

            if (logits := normed_product(hidden, *self.anatomy.norm, head.weight)) is not None:
                return logits
        return self.head(hidden)
