"""QuantLinear: one class for every format."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.formats import Format, QuantWeight, Shape, get_format
from quantkit.formats.activations import ACTIVATIONS
from quantkit.nn import engine

PREPARED = "weight_prepared"  # the one Parameter that stands for the checkpoint's tensors once an engine has them


class QuantLinear(nn.Linear):
    """A Linear layer with a packed, frozen weight.

    It starts with the checkpoint's tensors as Parameters, which is what loaders, offloading and tensor parallelism
    expect. `prepare` trades them for the layout of the device's kernels; `state_dict` always gives them back.
    `weight` is empty: it carries the dtype, and makes a loader that lacks quantkit fail on its shape.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: Format,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.description = engine.describe(format, self.shape)
        self.weight = _frozen(torch.empty(0, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(out_features)) if bias else None)
        self._stored: tuple[str, ...] = ()
        self._store(
            {name: torch.empty_like(t, device=self.weight.device) for name, t in format.empty(self.shape).items()}
        )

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
    def shape(self) -> Shape:
        return self.out_features, self.in_features

    def quantized(self) -> QuantWeight:
        if (packed := self._parameters.get(PREPARED)) is not None:
            return engine.engine_of(self.description, packed).unpack(packed.data)
        return QuantWeight.unpack(self.format, {name: getattr(self, name).data for name in self._stored}, self.shape)

    def dequantize(self) -> Tensor:
        """The dense weight, [out, in], in the layer's dtype."""
        return self.quantized().dequantize().to(self.weight.dtype)

    def prepare(self) -> Self:
        """Lay the weight out for its device's kernels, if there are any, and keep only that copy."""
        kernels = engine.find_engine(self.description, getattr(self, self._stored[0]).device)
        if kernels is not None and PREPARED not in self._stored:
            self._store({PREPARED: kernels.pack(self.quantized())})
        return self

    def restore(self) -> Self:
        """Undo `prepare`."""
        if PREPARED in self._stored:
            self._store(self.quantized().pack())
        return self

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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}"

    def reset_parameters(self) -> None:
        """A quantised weight has no random start."""

    def _store(self, tensors: Mapping[str, Tensor]) -> None:
        for name in self._stored:
            del self._parameters[name]
        self._stored = tuple(tensors)
        self._parameters.update({name: _frozen(tensor) for name, tensor in tensors.items()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stored tensors follow the layer to another device, but never to another dtype."""
        device = getattr(self, self._stored[0]).device
        moving = fn(torch.empty(0, dtype=torch.uint8, device=device)).device != device
        if moving:
            self.restore()
        stored = {id(getattr(self, name)) for name in self._stored}

        def move(tensor: Tensor) -> Tensor:
            return fn(tensor.view(torch.uint8)).view(tensor.dtype) if id(tensor) in stored else fn(tensor)

        super()._apply(move, recurse)
        return self.prepare() if moving else self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if destination.pop(prefix + PREPARED, None) is not None:  # on the CPU: the card may not hold a second copy
            destination.update({prefix + name: tensor.cpu() for name, tensor in self.quantized().pack().items()})

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.restore()
        super()._load_from_state_dict(*args, **kwargs)
        self.prepare()


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
