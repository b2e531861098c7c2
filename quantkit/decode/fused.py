"""The step of a Llama-like model in five kernels a block."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.decode import attention
from quantkit.decode.projection import Projection
from quantkit.decode.step import Step
from quantkit.hf.anatomy import Anatomy, Block
from quantkit.nn.engine import has_kernels


class FusedStep(Step):
    def __init__(self, model: Any, batch: int, capacity: int, parts: "FusedModel") -> None:
        super().__init__(model, batch, capacity)
        self.parts, self.query_heads = parts, model.config.num_attention_heads
        self.rope: Tensor | None = None  # [B, capacity, 2, D], by place in the cache

    def seek(self, positions: Tensor) -> None:
        super().seek(positions)
        if self.parts.anatomy.fixed_rope:
            table = self._rope(
                self.positions + torch.arange(-self.length, self.capacity - self.length, device=positions.device)
            )
            self.rope = table if self.rope is None else self.rope.copy_(table)

    @functools.cached_property
    def _attend(self) -> Callable[..., Tensor]:
        return attention.choose(self.layers[0].keys, self.query_heads)

    def _rope(self, positions: Tensor) -> Tensor:
        anatomy = self.parts.anatomy
        return torch.stack(anatomy.rotary(anatomy.norm.gains, positions), 2)

    def forward(self) -> Tensor:
        anatomy, attend = self.parts.anatomy, self._attend
        rope = (self._rope(self.positions) if self.rope is None else self.rope.index_select(1, self.index[None]))[:, 0]
        hidden = anatomy.embeddings(self.tokens[:, 0])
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

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.anatomy.head
        if has_kernels(hidden.device) and type(head) is nn.Linear and head.bias is None:
            from quantkit.kernels.head import normed_product

            if (logits := normed_product(hidden, *self.anatomy.norm, head.weight)) is not None:
                return logits
        return self.head(hidden)
