"""QuantLinear and its kin."""

from quantkit.nn.experts import QuantExperts
from quantkit.nn.linear import QuantLinear

__all__ = ["QuantExperts", "QuantLinear"]
