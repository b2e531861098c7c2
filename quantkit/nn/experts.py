"""QuantExperts: one projection of all the experts in a mixture, as a single packed matrix."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from quantkit.formats import Format, QuantWeight
from quantkit.formats.packing import pad
from quantkit.formats.slicing import cut
from quantkit.nn import engine
from quantkit.nn.linear import QuantLinear
from quantkit.nn.packed import PREPARED

ALIGNMENT = 16  # rows: no tile of a format or of a tensor core spans two experts


class QuantExperts(QuantLinear):
    """Expert e is the `expert_features` rows from `e * stride`. The rows up to the next expert are zeros."""

    def __init__(
        self,
        experts: int,
        in_features: int,
        expert_features: int,
        format: Format,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        stride = expert_features + -expert_features % ALIGNMENT
        super().__init__(in_features, experts * stride, format, bias=False, device=device, dtype=dtype)
        self.experts, self.expert_features, self.stride = experts, expert_features, stride

    @classmethod
    def from_dense(cls, weights: Tensor, format: Format) -> Self:
        """Quantise [experts, N, K] without data."""
        experts, n, k = weights.shape
        matrix = stack(weights)
        layer = cls(experts, k, n, format.for_shape((len(matrix), k)), weights.device, weights.dtype)
        layer._store(layer.format.quantize(matrix).pack())
        return layer.prepare()

    def dequantize(self) -> Tensor:
        """The dense weights, [experts, N, K]."""
        return unstack(super().dequantize(), self.experts, self.expert_features)

    def prepare(self) -> Self:
        """Only kernels that can pick experts get the weight. The stored layout is the better one to slice."""
        kernels = engine.find_engine(self.description, getattr(self, self._stored[0]).device)
        return super().prepare() if hasattr(kernels, "grouped") else self

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:  # type: ignore[override]
        """[T, top_k, N]: each token through each of its `chosen` [T, top_k] experts.

        `x` is [T, K], or [T, top_k, K] where each choice has an input of its own.
        """
        packed = self._parameters.get(PREPARED)
        if packed is not None and not (torch.is_grad_enabled() and x.requires_grad):
            kernels = engine.engine_of(self.description, packed)
            return kernels.grouped(x, chosen, packed, self.stride)[..., : self.expert_features]  # type: ignore[attr-defined]
        return route(self._round_inputs(x), chosen, self._expert, self.expert_features)

    def _expert(self, index: int) -> Tensor:
        shape = self.stride, self.in_features
        if (packed := self._parameters.get(PREPARED)) is not None:
            strips = packed.unflatten(0, (self.experts, -1))[index]
            return engine.dense(strips, engine.describe(self.format, shape), self.weight.dtype)[: self.expert_features]
        stored = {name: getattr(self, name).data for name in self._stored}
        weight = QuantWeight.unpack(self.format, cut(self.format, stored, (index * self.stride, 0), shape), shape)
        return weight.dequantize()[: self.expert_features]

    def extra_repr(self) -> str:
        shape = f"experts={self.experts}, in_features={self.in_features}, expert_features={self.expert_features}"
        return f"{shape}, format={self.format.name}"


def stack(weights: Tensor) -> Tensor:
    """[experts, N, K] -> [experts * stride, K]."""
    return pad(weights, ALIGNMENT, 1).flatten(0, 1)


def unstack(matrix: Tensor, experts: int, features: int) -> Tensor:
    """The inverse of `stack`."""
    return matrix.unflatten(0, (experts, -1))[:, :features]


def route(x: Tensor, chosen: Tensor, weight_of: Callable[[int], Tensor], features: int) -> Tensor:
    """`QuantExperts.forward` in plain torch. It asks only for the chosen experts' weights, [features, K] each."""
    out = x.new_empty(*chosen.shape, features)
    for expert in chosen.unique().tolist():
        token, slot = torch.where(chosen == expert)
        inputs = x[token] if x.dim() == 2 else x[token, slot]
        out[token, slot] = (inputs @ weight_of(expert).to(x.dtype).T).to(x.dtype)
    return out
