"""One decoder a format: its fields, and how 32 columns of them become float32 levels and scales."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantkit.cpu.layout import RUN, Fields, Run
from quantkit.cpu.vectors import FLOATS, Value, widen
from quantkit.formats import Format, QuantWeight, Shape, lut3
from quantkit.formats.elements import E4M3
from quantkit.formats.integer import Integer
from quantkit.formats.nvfp4 import Nvfp4
from quantkit.formats.packing import pack_bits, pad, unpack_bits
from quantkit.formats.scaled import Scaled

E8M0 = torch.float8_e8m0fnu

Column = tuple[Value, Value]  # level and scale, whose product is `dequantize`'s. A shared scale is one object.


@dataclass(frozen=True)
class Decoder(ABC):
    """As they stand, `split` and `join` suit a format whose parameters are all [N, K / group]."""

    format: Any

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @abstractmethod
    def decode(self, run: Run) -> Iterator[Column]: ...

    def split(self, weight: QuantWeight) -> Fields:
        """Codes of a byte are loaded one by one, and narrower ones in words."""
        codes = pad(weight.codes, 1, RUN)
        return {"codes": codes if self.bits == 8 else pack_bits(codes, self.bits).view(torch.int32)} | weight.params

    def join(self, fields: Fields, shape: Shape) -> QuantWeight:
        n, k = shape
        codes = unpack_bits(fields["codes"].view(torch.uint8), self.bits)[:n, :k]
        return QuantWeight(self.format, codes, {name: field[:n] for name, field in fields.items() if name != "codes"})


class Lut3Decoder(Decoder):
    """A tile has eight rows and eight levels, so each row keeps one, and a load brings a strip's two codebooks."""

    bits = lut3.BITS

    def decode(self, run: Run) -> Iterator[Column]:
        books, scales = run.floats("codebook", lut3.COLUMNS), run.floats("scale", lut3.BLOCK, E8M0)
        for code, book, scale in zip(run.codes(self.bits), books, scales, strict=True):
            yield run.target.lookup_halves(book, code), scale

    def split(self, weight: QuantWeight) -> Fields:
        return super().split(weight) | {"codebook": weight.params["codebook"].mT.flatten(0, 1)}

    def join(self, fields: Fields, shape: Shape) -> QuantWeight:
        weight = super().join(fields, shape)
        weight.params["codebook"] = fields["codebook"].unflatten(0, (-1, lut3.ROWS))[: -(-shape[0] // lut3.ROWS)].mT
        return weight


class IntegerDecoder(Decoder):
    format: Integer

    @property
    def bits(self) -> int:
        return self.format.bits

    def decode(self, run: Run) -> Iterator[Column]:
        group = self.format.group_size
        zeros = run.floats("zero", group) if self.format.zero_point else [2.0 ** (self.bits - 1)] * RUN
        for code, zero, scale in zip(run.codes(self.bits), zeros, run.floats("scale", group), strict=True):
            yield widen(code, torch.uint8) - zero, scale


class ScaledDecoder(Decoder):
    """Sixteen levels are a table in a register. E4M3 has too many, and is kept as its own bits."""

    format: Scaled

    @property
    def bits(self) -> int:
        return self.format.element.bits

    def decode(self, run: Run) -> Iterator[Column]:
        element = self.format.element
        for code, scale in zip(run.codes(self.bits), self.scales(run), strict=True):
            if element is E4M3:
                yield widen(code, torch.float8_e4m3fn), scale
            else:
                yield run.target.lookup(code.constant(FLOATS, element.values), code), scale

    def scales(self, run: Run) -> Iterator[Value]:
        return run.floats("scale", self.format.block, E8M0 if self.format.scale_type == torch.uint8 else None)

    def split(self, weight: QuantWeight) -> Fields:
        return super().split(replace(weight, codes=E4M3.to_bits(weight.codes)) if self.bits == 8 else weight)

    def join(self, fields: Fields, shape: Shape) -> QuantWeight:
        weight = super().join(fields, shape)
        return replace(weight, codes=E4M3.to_ranks(weight.codes)) if self.bits == 8 else weight


class Nvfp4Decoder(ScaledDecoder):
    """Each row keeps a copy of the matrix's scale."""

    def scales(self, run: Run) -> Iterator[Value]:
        whole = next(run.floats("global_scale", None))
        return map(functools.cache(lambda scale: scale / whole), super().scales(run))

    def split(self, weight: QuantWeight) -> Fields:
        return super().split(weight) | {"global_scale": weight.params["global_scale"].expand(weight.shape[0], 1)}

    def join(self, fields: Fields, shape: Shape) -> QuantWeight:
        weight = super().join(fields, shape)
        weight.params["global_scale"] = fields["global_scale"][0]
        return weight


DECODERS: dict[type, Callable[[Format], Decoder]] = {
    lut3.Lut3: Lut3Decoder,
    Integer: IntegerDecoder,
    Nvfp4: Nvfp4Decoder,
    Scaled: ScaledDecoder,
}


def decoder_for(format: Format) -> Decoder | None:
    """The decoder of the format's class, or else of its nearest base class. Rounding inputs is not its job."""
    kind = next((DECODERS[base] for base in type(format).__mro__ if base in DECODERS), None)
    return kind(replace(format, activations=None)) if kind else None
