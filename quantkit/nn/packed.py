"""What every quantised module does with its weight: lay it out for a device, move it, save it and share it."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit.formats import Format, QuantWeight, Shape
from quantkit.nn import engine

PREPARED = "weight_prepared"  # the one Parameter that stands for the checkpoint's tensors once an engine has them


class PackedModule(nn.Module):
    """A module with a packed, frozen matrix.

    It starts with the checkpoint's tensors as Parameters, which is what loaders, offloading and tensor parallelism
    expect. `prepare` trades them for the layout of the device's kernels; `state_dict` always gives them back.
    `weight` is empty: it carries the dtype, and makes a loader that lacks quantkit fail on its shape.
    """

    weight: Tensor

    def __init__(
        self, shape: Shape, format: Format, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        nn.Module.__init__(self)  # not that of the torch layer beside this class, which would allocate a dense weight
        self.shape, self.format, self.description = shape, format, engine.describe(format, shape)
        self.weight = _frozen(torch.empty(0, device=device, dtype=dtype))
        self._stored: tuple[str, ...] = ()
        self._twins: list[PackedModule] = []
        self._store({name: torch.empty_like(t, device=self.weight.device) for name, t in format.empty(shape).items()})

    def share(self, twins: list["PackedModule"]) -> None:
        """Give these modules this one's matrix. They keep one copy of it wherever they move."""
        group = [self, *twins]
        for module in group:
            module._twins = [other for other in group if other is not module]
        self._store({name: getattr(self, name).data for name in self._stored})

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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}"

    def reset_parameters(self) -> None:
        """A quantised weight has no random start."""

    def _store(self, tensors: Mapping[str, Tensor]) -> None:
        parameters = {name: _frozen(tensor) for name, tensor in tensors.items()}
        for module in (self, *self._twins):
            for name in module._stored:
                del module._parameters[name]
            module._stored = tuple(tensors)
            module._parameters.update(parameters)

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
