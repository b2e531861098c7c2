"""Quantise Hugging Face models and run them on fast kernels.

Importing the package teaches transformers to load its checkpoints. It imports neither transformers nor torch itself.
"""

import importlib
from typing import Any

from quantkit._imports import import_after
from quantkit.errors import QuantKitError as QuantKitError

__version__ = "0.1.0"

_HOMES = {
    "QuantKitConfig": "quantkit.hf.config",
    "QuantLinear": "quantkit.nn",
    "Recipe": "quantkit.recipe",
    "export": "quantkit.exchange",
    "import_checkpoint": "quantkit.exchange",
    "optimize": "quantkit.decode",
    "quantize": "quantkit.pipeline",
}

__all__ = ["QuantKitError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


import_after("transformers.modeling_utils", "quantkit.hf")
import_after("peft.tuners.tuners_utils", "quantkit.hf.adapters")
