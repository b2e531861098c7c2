"""QuantLinear: one class for every format."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.formats import Format, QuantWeight, get_format
from quantkit.formats.activations import ACTIVATIONS
from quantkit.nn import engine
from quantkit.nn.packed import PREPARED, PackedModule


class QuantLinear(PackedModule, nn.Linear):
    """A Linear layer with a packed, frozen weight."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: Format,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in_features), format, device, dtype)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(out_features)) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str | Format = "lut3", **options: Any) -> Self:
        """Quantise a layer without data. `options` are the format's, such as `group_size`."""
        format = get_format(format, **options) if isinstance(format, str) else format
        weight = format.for_shape((linear.out_features, linear.in_features)).quantize(linear.weight)
        return cls.from_weight(weight, linear.bias, linear.weight.dtype)

    @classmethod
    def from_weight(cls, weight: QuantWeight, bias: Tensor | None, dtype: torch.dtype) -> Self:
        """A prepared layer on the weight's device."""
        n, k = weight.shape
        layer = cls(k, n, weight.format, bias=False, device=weight.codes.device, dtype=dtype)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(layer.weight, copy=True), bias.requires_grad)
        layer._store(weight.pack())
        return layer.prepare()

    @property
    def is_plain(self) -> bool:
        """Whether `forward` is no more than its engine's `linear`."""
        return PREPARED in self._parameters

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"expected inputs of width {self.in_features}, got shape {tuple(x.shape)}")
        packed, bias = self._parameters.get(PREPARED), self._parameters["bias"]
        if packed is None:
            return self._forward_in_torch(x)
        if torch.is_autocast_enabled(device_type := x.device.type):
            x = x.to(torch.get_autocast_dtype(device_type))
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (x.requires_grad or bias is not None)):
            return engine.linear(x, packed, bias, self.description)
        # Eager decoding is bound by the host, and the dispatcher would double the cost of this call.
        return engine.engine_of(self.description, packed).linear(x, packed, bias)

    def _forward_in_torch(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(self._round_inputs(x), self.quantized().dequantize().to(x.dtype), bias)

    def _round_inputs(self, x: Tensor) -> Tensor:
        """Gradients pass straight through the rounding."""
        if not self.format.activations:
            return x
        return x + (ACTIVATIONS[self.format.activations](x.detach().float()) - x.detach()).to(x.dtype)
