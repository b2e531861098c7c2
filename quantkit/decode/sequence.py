"""A batch while it is generated: it moves into a step's static cache, and into a larger one when that fills."""

import torch
from torch import Tensor
from transformers import Cache

from quantkit.decode.step import Step
from quantkit.decode.steps import Maker, Steps


class Sequence:
    def __init__(
        self, steps: Steps, make: Maker, cache: Cache, mask: Tensor | None, positions: Tensor | None, batch: int
    ) -> None:
        """`cache`, `mask` and `positions` are the prompt's."""
        self.steps, self.make, self.cache = steps, make, cache
        length, device = cache.get_seq_length(), steps.model.device
        self.mask = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask != 0
        self.positions = self.mask.sum(1, keepdim=True) if positions is None else positions[:, -1:] + 1
        self.step: Step | None = None

    def extend(self, tokens: Tensor) -> Tensor:
        """The logits after `tokens`, [B, 1]."""
        if self.step is not None and self.step.length == self.step.capacity:
            self.step.unload(self.cache, self.step.length)
            self.mask, self.positions, self.step = self.step.mask, self.step.positions, None
        if self.step is None:
            with torch.inference_mode(False), torch.no_grad():  # the step outlives the caller's mode
                self.step = self.steps.take(self.make, *self.mask.shape)
                self.step.load(self.cache, self.mask, self.positions)
        return self.step(tokens)

    def close(self, unused: bool, keep: bool) -> None:
        """With `keep`, leave the cache as transformers would. An `unused` last step is not part of it."""
        if self.step is not None:
            if keep:
                self.step.unload(self.cache, self.step.length - unused)
            self.steps.give_back(self.step)
