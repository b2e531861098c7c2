"""The `quantization_config` that transformers keeps on a model."""

import copy
from typing import Any, Self

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantkit.checkpoint.manifest import METHOD, VERSION, Manifest
from quantkit.errors import QuantKitError
from quantkit.recipe import Recipe


@register_quantization_config(METHOD)
class QuantKitConfig(QuantizationConfigMixin):
    """Pass one to `from_pretrained` to quantise while loading, without data.

    It takes a recipe's keys: `QuantKitConfig("int4", group_size=64, skip=["down_proj"])`.
    """

    def __init__(self, format: str = "lut3", **settings: Any) -> None:
        self.quant_method: Any = settings.pop("quant_method", METHOD)
        self.version = settings.pop("version", VERSION)
        self.layers: dict[str, Any] = settings.pop("layers", {})  # filled in once there is a model
        if "recipe" in settings:  # rebuilt from `to_dict`
            self.recipe: dict[str, Any] = settings["recipe"]
            return
        recipe = Recipe.from_dict({"format": format, "method": "rtn"} | settings)
        if recipe.method != "rtn" or recipe.bits:
            raise QuantKitError("quantising while loading uses no data; to calibrate, run `quantkit quantize`")
        self.recipe = recipe.to_dict()

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(**manifest.to_dict())

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().from_dict({"recipe": {}, "version": None} | copy.deepcopy(config_dict), *args, **kwargs)

    def manifest(self) -> Manifest:
        return Manifest.from_dict(vars(self))
