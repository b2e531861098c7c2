"""The sums over calibration tokens that a layer is fitted to."""

import torch
from torch import Tensor

from quantkit.calibration.walk import Inputs
from quantkit.hf.layers import Experts, Layer


class Statistics:
    """Of the inputs x of one layer, or of several that read the same tensor."""

    def __init__(self, layer: Layer, first: float, device: torch.device) -> None:
        """A window's first token counts `first` times."""
        count, k = len(layer.weights) if isinstance(layer, Experts) else 1, layer.shape[1]
        self.layer, self.first = layer, first
        self.hessians = [torch.zeros(k, k, device=device) for _ in range(count)]  # of x x^T, for each expert if any
        self.drift: Tensor | None = None  # [N, K]: of (the output wanted - the dense weight's) x^T

    def add(self, inputs: Inputs, window: torch.Size, shortfall: Tensor | None = None) -> None:
        """Count one call of the layer's module, in a batch of tokens of shape `window`."""
        if isinstance(self.layer, Experts):
            hidden_states, chosen, routing = inputs[:3]
            x = self.layer.inputs(hidden_states, chosen)
            x = x * routing[..., None].to(x.dtype)  # an expert's error reaches the stream at its routing weight
            for expert in chosen.unique().tolist():
                self.hessians[expert] += product(*[x[chosen == expert]] * 2)
            return
        x = self._weighed(inputs[0], window)
        self.hessians[0] += product(x, x)
        if shortfall is not None:
            drift = product(self._weighed(shortfall.to(x.dtype), window), x)
            self.drift = drift if self.drift is None else self.drift.add_(drift)

    def _weighed(self, rows: Tensor, window: torch.Size) -> Tensor:
        rows = rows.reshape(-1, rows.shape[-1])
        if self.first != 1 and len(rows) == window.numel():
            rows = rows.clone()
            rows[:: window[1]] *= self.first**0.5
        return rows


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b` in float32, on the device's fast units for the type of `a` and `b`."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return (a.T @ b).float()
