"""The least time that a matmul can take: max(weight bytes / bandwidth, 2 * N * K * tokens / peak)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from quantkit.errors import QuantKitError
from quantkit.evaluate.timing import time_layer
from quantkit.formats import Format, Shape, get_format
from quantkit.nn import QuantLinear

DENSE = ("bf16", "fp16")


@dataclass(frozen=True)
class Card:
    """NVIDIA's figures, without sparsity."""

    name: str
    bandwidth: float  # GB/s
    peaks: Mapping[str | None, float]  # tensor-core TFLOP/s by the activations' format; None for 16 bits

    @staticmethod
    def named(name: str) -> "Card":
        if name.lower() not in CARDS:
            raise QuantKitError(f"unknown card {name!r}; choose from {', '.join(card.name for card in CARDS.values())}")
        return CARDS[name.lower()]

    @classmethod
    def present(cls) -> Self:
        """The current GPU. The driver gives its bandwidth; of a card that is not in CARDS, the peaks are measured."""
        if not torch.cuda.is_available():
            raise QuantKitError(
                f"there is no GPU here; name one with --card: {', '.join(c.name for c in CARDS.values())}"
            )
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        bandwidth = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8e6  # two transfers a cycle; kHz and bits
        for card in CARDS.values():
            if card.name in gpu.name and math.isclose(card.bandwidth, bandwidth, rel_tol=0.05):
                return cls(card.name, card.bandwidth, card.peaks)
        side = 8192
        peak = 2 * side**3 / time_layer(nn.Linear(side, side, False, "cuda", torch.bfloat16), side) / 1e6
        fp8: dict[str | None, float] = {"fp8": 2 * peak} if (gpu.major, gpu.minor) >= (8, 9) else {}
        return cls(gpu.name, bandwidth, {None: peak, "int8": 2 * peak, **fp8})


HOPPER = {None: 989.0, "int8": 1979.0, "fp8": 1979.0}
CARDS = {
    card.name.lower(): card
    for card in (
        Card("A100", 1555, {None: 312.0, "int8": 624.0}),
        Card("H100", 3350, HOPPER),
        Card("H200", 4800, HOPPER),
    )
}


class Matmul(NamedTuple):
    shape: Shape
    experts: int = 1  # weights of that shape
    routed: int = 1  # of those, how many a token goes through


def matmuls_of(model: str, trust_remote_code: bool = False) -> list[Matmul]:
    """The layers that quantising takes by default, from the model's config alone."""
    from quantkit.checkpoint.hub import locate
    from quantkit.hf import auto  # a single shape needs no transformers
    from quantkit.hf.layers import Experts, find_layers

    config = auto.read_config(folder := locate(model, weights=False), trust_remote_code)
    layers = find_layers(auto.skeleton(folder, config, torch.float32, trust_remote_code)).values()
    matmuls = []
    for layer in (layer for layer in layers if not layer.role and not layer.obstacle):
        if isinstance(layer, Experts):
            experts, n, k = layer.weights.shape
            matmuls.append(Matmul((n, k), experts, getattr(config.get_text_config(), "num_experts_per_tok", experts)))
        else:
            matmuls.append(Matmul(layer.shape))
    if not matmuls:
        raise QuantKitError(f"{model} has no layer to quantise")
    return matmuls


@dataclass(frozen=True)
class Roofline:
    """Some layers in one format on one card."""

    layers: Counter[Matmul]
    format: Format | None  # None: 16-bit weights
    card: Card

    @classmethod
    def of(cls, layers: Sequence[Matmul], format: str, card: Card, group_size: int | None = None) -> Self:
        """`group_size` applies to a format whose default has groups."""
        if format.lower() in DENSE:
            return cls(Counter(layers), None, card)
        chosen = get_format(format)
        if group_size is not None and chosen.spec().get("group_size"):
            chosen = get_format(format, group_size=group_size)
        return cls(Counter(layers), chosen, card)

    @property
    def nbytes(self) -> int:
        return sum(count * layer.experts * self._bytes(layer.shape) for layer, count in self.layers.items())

    @property
    def turning_point(self) -> float:
        """The tokens at which the arithmetic takes as long as reading the weights."""
        return self._reading(self.nbytes) / sum(count * self._arithmetic(layer) for layer, count in self.layers.items())

    def predict(self, tokens: int) -> float:
        """Microseconds. Tokens are taken to choose different experts while there are any."""
        total = 0.0
        for layer, count in self.layers.items():
            read = min(layer.experts, tokens * layer.routed) * self._bytes(layer.shape)
            total += count * max(self._reading(read), tokens * self._arithmetic(layer))
        return total

    def measure(self, tokens: Sequence[int]) -> dict[int, float]:
        """Microseconds on the current GPU, with random weights."""
        if any(layer.experts > 1 for layer in self.layers):
            raise QuantKitError("--measure times plain layers only; `quantkit bench` times a mixture of experts")
        totals = dict.fromkeys(tokens, 0.0)
        for ((n, k), _, _), count in self.layers.items():
            dense = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)
            layer = QuantLinear.from_linear(dense, self.format) if self.format else dense
            for batch in totals:
                totals[batch] += count * time_layer(layer, batch)
        return totals

    def _bytes(self, shape: Shape) -> int:
        return self.format.for_shape(shape).nbytes(shape) if self.format else 2 * math.prod(shape)

    def _reading(self, nbytes: int) -> float:
        return nbytes / self.card.bandwidth / 1e3

    def _arithmetic(self, layer: Matmul) -> float:
        """For one token. Where the card lacks the activations' type, they are multiplied in 16 bits."""
        peak = self.card.peaks.get(self.format.activations if self.format else None, self.card.peaks[None])
        return 2 * math.prod(layer.shape) * layer.routed / peak / 1e6
