"""PermutedLinear: a QuantLinear whose columns are stored in another order than its inputs come in."""

from typing import Any

import torch
from torch import Tensor, nn

from quantkit.nn.linear import QuantLinear


class PermutedLinear(QuantLinear):
    """Stored column j multiplies input `input_order[j]`.

    GPTQ's `desc_act` scatters each group's columns over the row, and the kernels need them side by side.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        order = torch.arange(self.in_features, dtype=torch.int32, device=self.weight.device)
        self.input_order = nn.Parameter(order, requires_grad=False)

    @property
    def is_plain(self) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        fits = x.shape[-1] == self.in_features  # if not, the base class says so
        return super().forward(x.index_select(-1, self.input_order) if fits else x)

    def dequantize(self) -> Tensor:
        return super().dequantize()[:, self.input_order.argsort()]
