"""One decoder a format."""

import math

from quantkit.formats import Format
from quantkit.kernels.decoders.integer import IntegerDecoder
from quantkit.kernels.decoders.lut3 import Lut3Decoder
from quantkit.kernels.layout import CELL, Decoder

DECODERS: dict[str, type[Decoder]] = {"lut3": Lut3Decoder, "int4": IntegerDecoder, "int8": IntegerDecoder}


def decoder_for(format: Format, columns: int) -> Decoder:
    """Records of two cells make wider loads, where they need no padding."""
    return DECODERS[format.name](format, 1 if math.ceil(columns / CELL) % 2 else 2)
