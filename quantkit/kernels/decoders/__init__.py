"""One decoder a format."""

import math

from quantkit.formats import Format
from quantkit.kernels.decoders.eight_bit import EightBitDecoder
from quantkit.kernels.decoders.integer import IntegerDecoder
from quantkit.kernels.decoders.lut3 import Lut3Decoder
from quantkit.kernels.decoders.minifloats import Fp8Decoder, MxDecoder, Nvfp4Decoder
from quantkit.kernels.decoders.nf4 import Nf4Decoder
from quantkit.kernels.launch import Card
from quantkit.kernels.layout import CELL, Decoder

DECODERS: dict[str, type[Decoder]] = {
    "lut3": Lut3Decoder,
    "int4": IntegerDecoder,
    "int8": IntegerDecoder,
    "w8a8": IntegerDecoder,
    "fp8": Fp8Decoder,
    "mxfp8": MxDecoder,
    "mxfp4": MxDecoder,
    "nvfp4": Nvfp4Decoder,
    "nf4": Nf4Decoder,
}
NEED_NO_DECODING = {("w8a8", "int8"), ("fp8", "fp8")}  # (weights, activations)


def decoder_for(format: Format, columns: int, card: Card) -> Decoder:
    if card.has_wgmma and (format.name, format.activations) in NEED_NO_DECODING:
        return EightBitDecoder(format, cells=1)
    # Records of two cells make wider loads, where they need no padding.
    return DECODERS[format.name](format, cells=2 - math.ceil(columns / CELL) % 2)
