"""What the importer needs from another tool's checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
from quantkit.exchange.matrices import Matrix
from quantkit.formats import QuantWeight

ROTATES = "this checkpoint rotates activations as it runs, which quantkit's layers do not"


class Foreign(ABC):
    """Reads one tool's layers, given its `quantization_config`. Each layer's tensors come by their last name."""

    marker: ClassVar[str]  # a tensor that every quantised layer has, and no other

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.notes: set[str] = set()  # where the result differs from the source

    @abstractmethod
    def rows(self, headers: Mapping[str, Tensor]) -> int: ...

    @abstractmethod
    def read(self, name: str, kind: str, tensors: Mapping[str, Tensor]) -> Matrix:
        """`kind` is the layer's class, "Linear" or "Embedding"."""

    def narrowed(self, scale: Tensor) -> Tensor:
        """Scales of groups, in the 16 bits that the kernels multiply in."""
        if scale.itemsize == 2:
            return scale
        best = min(
            (scale.bfloat16(), scale.half()), key=lambda t: ((t - scale) / scale).nan_to_num().abs().max().item()
        )
        if not torch.equal(best.to(scale.dtype), scale):
            self.notes.add("the groups' float32 scales are rounded to 16 bits")
        return best


def in_groups(weight: QuantWeight, group_of: Tensor | None) -> Matrix:
    """Bring each group's columns together. `group_of` is GPTQ's `g_idx`, the group of each column."""
    width = weight.shape[1]
    wanted = torch.arange(width) // weight.grid.group
    if group_of is None or torch.equal(group_of.long(), wanted):
        return Matrix.of(weight)
    groups, order = group_of.long().sort(stable=True)
    if not torch.equal(groups, wanted):
        raise QuantKitError("its g_idx does not deal the columns into equal groups")
    return Matrix.of(replace(weight, codes=weight.codes[:, order]), order)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
