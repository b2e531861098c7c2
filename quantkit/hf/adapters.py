"""Let PEFT merge an adapter into a quantised model. Importing this module does it.

PEFT adds an adapter to a layer's `weight`, and a packed layer has none. Rounding the sum again would wipe out most of
what was learned, so the model is made dense first.
"""

import functools
from collections.abc import Callable
from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from quantkit.checkpoint.manifest import METHOD


def _dense_first(merge: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(merge)
    def wrapper(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(tuner.model, "quantization_method", None) == METHOD:
            tuner.model.dequantize()
        return merge(tuner, *args, **kwargs)

    return wrapper


for name in ("merge_adapter", "merge_and_unload"):
    setattr(BaseTuner, name, _dense_first(getattr(BaseTuner, name)))
