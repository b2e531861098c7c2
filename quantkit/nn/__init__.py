"""QuantLinear and its kin."""

from quantkit.nn.embedding import QuantEmbedding
from quantkit.nn.experts import QuantExperts
from quantkit.nn.linear import QuantLinear
from quantkit.nn.packed import PackedModule
from quantkit.nn.permuted import PermutedLinear

__all__ = ["PackedModule", "PermutedLinear", "QuantEmbedding", "QuantExperts", "QuantLinear"]
