"""Layers that read the same input as one matmul, with the norm before them and the gate or residual after."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.decode.attention import rms_norm
from quantkit.hf.anatomy import Norm
from quantkit.nn import QuantLinear, engine
from quantkit.nn.packed import PREPARED


class Projection:
    def __init__(self, layers: Sequence[nn.Module], norm: Norm | None = None, gated: bool = False) -> None:
        self.layers, self.norm, self.gated = layers, norm, gated
        self.kernels = _shared_kernels(layers)
        if self.kernels is not None:
            for name in (PREPARED, "bias"):
                _adjoin([getattr(layer, name) for layer in layers])

    def _stacked(self, name: str) -> Any:
        """The layers' Parameters as one tensor. It is made anew each time, so that its memory goes when they move."""
        parts = [getattr(layer, name, None) for layer in self.layers]
        if self.kernels is None or (first := parts[0]) is None:
            return None
        return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())  # type: ignore[arg-type]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[B, K] -> [B, N]. `residual` is added to in place."""
        packed, bias = self._stacked(PREPARED), self._stacked("bias")
        if self.kernels is not None:
            y = self.kernels.fused(x, packed, bias, self.norm, self.gated, residual)
            if y is not None:
                return y
        x = x if self.norm is None else rms_norm(x, *self.norm)
        if self.kernels is not None:
            parts = self.kernels.linear(x, packed, bias).chunk(1 + self.gated, 1)
        else:
            parts = tuple(layer(x) for layer in self.layers)
        y = F.silu(parts[0]) * parts[1] if self.gated else torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return y if residual is None else residual.add_(y)


def _shared_kernels(layers: Sequence[nn.Module]) -> engine.FusingEngine | None:
    """The kernels of the layers stacked, if their packed weights can simply follow one another."""
    plain = [layer for layer in layers if type(layer) is QuantLinear and layer.is_plain]
    if len(plain) < len(layers) or len({(layer.format, layer.bias is None) for layer in plain}) > 1:
        return None
    shape = sum(layer.out_features for layer in plain), plain[0].in_features
    kernels = engine.find_engine(engine.describe(plain[0].format, shape), plain[0].weight.device)
    if isinstance(kernels, engine.FusingEngine) and all(
        layer.out_features % kernels.stacking_rows == 0 for layer in plain
    ):
        return kernels
    return None


def _adjoin(parameters: Sequence[nn.Parameter | None]) -> None:
    """Make them views of one tensor, so that stacking keeps no second copy."""
    present = tuple(parameter for parameter in parameters if parameter is not None)
    if len(present) > 1:
        with torch.inference_mode(False), torch.no_grad():
            for parameter, view in zip(present, torch.cat(present).split([len(p) for p in present]), strict=True):
                parameter.data = view
