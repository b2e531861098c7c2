"""One decoding step over a static cache, replayed as a CUDA graph."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import StaticLayer

from quantkit.decode.graphs import Function, capture


class Step(ABC):
    """Takes over a sequence from transformers' cache, extends it a token at a time, and can hand it back."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        self.batch, self.capacity = batch, capacity
        with torch.device(model.device):
            self.tokens, self._counters = (
                torch.zeros(batch, 1, dtype=torch.long),
                torch.zeros(batch + 1, dtype=torch.long),
            )
            self.mask = torch.ones(batch, capacity, dtype=torch.bool)
        # `index` is `length`, where a graph can read it.
        self.index, self.positions = self._counters[0], self._counters[1:, None]
        self.layers: list[Any] = []
        self.start = self.length = 0
        self._graph: Function | None = None

    @abstractmethod
    def forward(self) -> Tensor:
        """The logits [B, vocabulary] that follow `tokens`, whose keys and values go into the cache at `index`."""

    def load(self, cache: Cache, mask: Tensor, positions: Tensor) -> None:
        """Continue from `cache`, whose tokens `mask` [B, T] shows or hides. The next ones are at `positions` [B, 1]."""
        fresh = not self.layers
        self.layers = self.layers or [StaticLayer(self.capacity) for _ in cache.layers]
        self.start = self.length = length = mask.shape[1]
        self.mask.fill_(True)[:, :length] = mask
        for ours, theirs in self._pairs(cache):
            if not ours.is_initialized:
                ours.lazy_initialization(theirs.keys, theirs.values)
            kept = slice(length - theirs.keys.shape[2], length)  # a sliding layer has only its window
            ours.keys[:, :, kept], ours.values[:, :, kept] = theirs.keys, theirs.values
        self.seek(positions)
        if fresh and self.tokens.is_cuda:
            self._graph = capture(self._advance, self.tokens.device)
            self.seek(positions)

    def unload(self, cache: Cache, length: int) -> None:
        """Append to `cache` what has been added since `load`, up to `length`."""
        for ours, theirs in self._pairs(cache):
            theirs.update(ours.keys[:, :, self.start : length], ours.values[:, :, self.start : length])

    def seek(self, positions: Tensor) -> None:
        self.positions.copy_(positions)
        self.index.fill_(self.length)

    def __call__(self, tokens: Tensor) -> Tensor:
        """The result is overwritten by the next call."""
        torch.add(tokens, 0, out=self.tokens)  # a kernel: `copy_` would take the GPU's slower road for transfers
        self.length += 1
        return (self._graph or self._advance)()

    def _advance(self) -> Tensor:
        logits = self.forward()
        self._counters += 1
        return logits

    def _pairs(self, cache: Cache) -> list[tuple[Any, Any]]:
        return [pair for pair in zip(self.layers, cache.layers, strict=True) if pair[1].is_initialized]


class GeneralStep(Step):
    """The model's own forward pass."""

    def __init__(self, model: Any, batch: int, capacity: int, cache_argument: str) -> None:
        super().__init__(model, batch, capacity)
        self.model, self.cache_argument = model, cache_argument

    def seek(self, positions: Tensor) -> None:
        super().seek(positions)
        for layer in self.layers:
            layer.cumulative_length.fill_(self.length)

    def forward(self) -> Tensor:
        inputs = {"attention_mask": self.mask, "position_ids": self.positions, self.cache_argument: Cache(self.layers)}
        return self.model(input_ids=self.tokens, use_cache=True, return_dict=True, **inputs).logits[:, -1]
