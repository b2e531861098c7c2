"""QuantEmbedding: a packed table of which only the rows that are looked up get decoded."""

import torch
from torch import Tensor, nn

from quantkit.formats import Format, QuantWeight
from quantkit.formats.slicing import select
from quantkit.nn import engine
from quantkit.nn.packed import PREPARED, PackedModule

STRIP = 16  # rows that every engine's layout, and every format, keeps together
BATCH = 256  # tokens whose strips are decoded at a time


class QuantEmbedding(PackedModule, nn.Embedding):
    """It uses the layout of a QuantLinear, so that it can share its table with the output head.

    `scale` multiplies what is looked up, as Gemma's and BART's embeddings do.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        format: Format,
        padding_idx: int | None = None,
        scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), format, device, dtype)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self.scale = scale
        # Each shape is an engine of its own, so a lookup takes a power of two of strips.
        self._descriptions = [engine.describe(format, (STRIP << i, embedding_dim)) for i in range(BATCH.bit_length())]

    def forward(self, input: Tensor) -> Tensor:
        """It never waits for the device, so a CUDA graph can hold it."""
        if not input.numel():
            return self.weight.new_empty(*input.shape, self.embedding_dim)
        torch._assert_async(((input >= 0) & (input < self.num_embeddings)).all(), "a token is not in the vocabulary")
        rows = torch.cat([self._rows(tokens) for tokens in input.flatten().split(BATCH)]).view(*input.shape, -1)
        return rows if self.scale == 1 else rows * rows.new_full((), self.scale)

    def _rows(self, tokens: Tensor) -> Tensor:
        count = len(tokens)
        power = sum(1 << i < count for i in range(BATCH.bit_length()))
        strips = nn.functional.pad(tokens // STRIP, (0, (1 << power) - count))
        if (packed := self._parameters.get(PREPARED)) is not None:
            dense = engine.dense(packed[strips], self._descriptions[power], self.weight.dtype)
        else:
            stored = {name: getattr(self, name).data for name in self._stored}
            tensors, shape = select(self.format, stored, strips, STRIP), (STRIP << power, self.embedding_dim)
            dense = QuantWeight.unpack(self.format, tensors, shape).dequantize().to(self.weight.dtype)
        return dense[torch.arange(count, device=tokens.device) * STRIP + tokens % STRIP]
