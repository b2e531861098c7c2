"""QuantLinear and its kin."""

from quantkit.nn.embedding import QuantEmbedding
from quantkit.nn.experts import QuantExperts
from quantkit.nn.linear import QuantLinear
from quantkit.nn.packed import PackedModule

__all__ = ["PackedModule", "QuantEmbedding", "QuantExperts", "QuantLinear"]
