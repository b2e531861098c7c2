"""Each format's definition, in plain torch."""

from dataclasses import fields
from typing import Any

from quantkit.errors import QuantKitError
from quantkit.formats.base import Format, Params, QuantWeight, Shape
from quantkit.formats.fp8 import Fp8
from quantkit.formats.grid import Grid
from quantkit.formats.integer import Int4, Int8
from quantkit.formats.lut3 import Lut3
from quantkit.formats.mx import Mxfp4, Mxfp8
from quantkit.formats.nf4 import Nf4
from quantkit.formats.nvfp4 import Nvfp4
from quantkit.formats.w8a8 import W8A8

__all__ = ["FORMATS", "Format", "Grid", "Params", "QuantWeight", "Shape", "get_format"]

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Lut3, Int4, Int8, W8A8, Fp8, Mxfp8, Mxfp4, Nvfp4, Nf4)}


def get_format(format: str, **options: Any) -> Format:
    """The format of this name, in any case, with these options."""
    kind = FORMATS.get(str(format).lower())
    if kind is None:
        raise QuantKitError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if unknown := options.keys() - {field.name for field in fields(kind)}:
        raise QuantKitError(f"{kind.name} has no option {', '.join(sorted(unknown))}")
    if isinstance(activations := options.get("activations"), str):
        options["activations"] = None if activations.lower() == "none" else activations.lower()
    return kind(**options)
