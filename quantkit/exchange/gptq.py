"""GPTQ's and AWQ's layouts. Both keep [K, N] matrices of `(code - zero) * scale`, with the codes packed in int32."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantKitError
from quantkit.exchange.foreign import ROTATES, Foreign, dtype_name, in_groups
from quantkit.exchange.matrices import Matrix
from quantkit.formats import QuantWeight, get_format
from quantkit.formats.packing import unpack_bits

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight columns lies


class Grouped(Foreign):
    marker = "qweight"

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor], bits: int) -> tuple[Tensor, Tensor]:
        """The codes, [N, K], and the zeros, [N, groups]."""

    def rows(self, headers: Mapping[str, Tensor]) -> int:
        return headers["scales"].shape[1]

    def read(self, name: str, kind: str, tensors: Mapping[str, Tensor]) -> Matrix:
        """The sizes are taken from the tensors, since a config may set them layer by layer."""
        scale = self.narrowed(tensors["scales"].T)
        (n, groups), words = scale.shape, tensors["qzeros"].shape[1]
        bits = next((bits for bits in (4, 8) if words == math.ceil(n * bits / 32)), None)
        if bits is None or any(tensors[key].dtype != torch.int32 for key in ("qweight", "qzeros")):
            raise QuantKitError("only 4-bit and 8-bit codes, packed in int32, can be imported")
        codes, zero = (t[:n] for t in self.unpack(tensors, bits))
        if (group_of := tensors.get("g_idx")) is not None:
            codes = codes[:, : len(group_of)]

        width, size = codes.shape[1], self.config.get("group_size", self.config.get("q_group_size"))
        if not (isinstance(size, int) and size > 0 and math.ceil(width / size) == groups):
            size = width // groups
        if (len(codes), zero.shape, math.ceil(width / size)) != (n, scale.shape, groups):
            raise QuantKitError("the shapes of its qweight, qzeros and scales do not fit together")
        symmetric = self.is_symmetric and bool((zero == 2 ** (bits - 1)).all())
        options = {"group_size": size if groups > 1 else None, "zero_point": not symmetric}
        format = get_format(f"int{bits}", scale_dtype=dtype_name(scale), **options)
        params = {"scale": scale} | ({} if symmetric else {"zero": zero})
        return in_groups(QuantWeight(format, codes, params), group_of)

    @property
    def is_symmetric(self) -> bool:
        return bool(self.config.get("sym", not self.config.get("zero_point", False)))


class Gptq(Grouped):
    """`qweight` is packed along K and `qzeros` along N. Version 1 stores each zero less one."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if self.version not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise QuantKitError("only GPTQ's own layouts, gptq and gptq_v2, can be imported, and this is a kernel's")
        if config.get("rotation"):
            raise QuantKitError(ROTATES)
        if config.get("adapter"):
            raise QuantKitError("this GPTQ checkpoint comes with an adapter, which cannot be imported")

    def unpack(self, tensors: Mapping[str, Tensor], bits: int) -> tuple[Tensor, Tensor]:
        words = tensors["qzeros"]
        if self.version == "gptq_v2":
            zero = _fields(words, bits)
        elif "gptqmodel" in str(self.config.get("meta")):  # it subtracts from whole words, so a 0 borrows from the next
            zero = _fields(words + 0xFFFFFFFF // (2**bits - 1), bits)
        else:
            zero = _fields(words, bits) + 1 & 2**bits - 1
        return _fields(tensors["qweight"].T, bits), zero.T


class Awq(Grouped):
    """Both are packed along N, even columns first."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({"zero_point": True, **config})
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if layout != "gemm" or config.get("backend") == "llm-awq":
            raise QuantKitError(f"only AutoAWQ's gemm layout can be imported, and this is {layout!r}")

    def unpack(self, tensors: Mapping[str, Tensor], bits: int) -> tuple[Tensor, Tensor]:
        order = AWQ_NIBBLES if bits == 4 else [0, 2, 1, 3]
        codes, zero = (
            _fields(tensors[key], bits).unflatten(1, (-1, len(order)))[..., order].flatten(1).T
            for key in ("qweight", "qzeros")
        )
        return codes, zero


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] -> uint8 [rows, words * 32 / bits], lowest bits first."""
    return unpack_bits(words.flatten().view(torch.uint8).view(len(words), -1), bits)
