"""A model folder's config, class and tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

from quantkit.checkpoint.shards import CONFIG, read_json
from quantkit.errors import QuantKitError, blame

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.spm", "tekken.json")
MAX_BLOCKS = 2_000


def read_config(folder: Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    stored = read_json(folder / CONFIG)
    if "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING and not trust_remote_code:
        raise QuantKitError("this model comes with code of its own; read it, then pass --trust-remote-code to run it")
    check_depth(stored)
    with blame(folder / CONFIG, Exception):  # each family validates in its own way
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def model_class(folder: Path, config: PreTrainedConfig, trust_remote_code: bool = False) -> type[PreTrainedModel]:
    """The class that the checkpoint was saved from."""
    names = config.architectures or []
    if trust_remote_code:
        for reference in getattr(config, "auto_map", {}).values():
            if isinstance(reference, str) and reference.rpartition(".")[2] in names:
                return get_class_from_dynamic_module(reference, folder)
    for name in names:
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel):
            return kind
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise QuantKitError(f"transformers {transformers.__version__} has no model class for {config.model_type}")


def skeleton(folder: Path, config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """The model on the meta device."""
    kind = model_class(folder, config, trust_remote_code)
    with blame(f"{CONFIG} describes no valid {kind.__name__}", Exception), torch.device("meta"):
        return kind._from_config(config, dtype=dtype).eval().requires_grad_(False)


def auto_class_name(model: PreTrainedModel) -> str:
    """The name under which users load this kind of model."""
    kind = type(model).__name__
    for auto, reference in getattr(model.config, "auto_map", {}).items():
        if auto in dir(transformers) and str(reference).endswith("." + kind):
            return auto
    return "AutoModelForCausalLM" if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model) else kind


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase | None:
    """None if the folder has none, where transformers would make up an empty one."""
    if not any(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        return None
    with blame(f"cannot load the tokenizer in {folder}", Exception):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def check_depth(stored: dict[str, Any]) -> None:
    """The one size that costs time and memory before a skeleton can be compared with the files."""
    for key, value in stored.items():
        if isinstance(value, dict):
            check_depth(value)
        elif str(key).endswith(("_layers", "n_layer")) and isinstance(value, int) and value > MAX_BLOCKS:
            raise QuantKitError(f"{CONFIG} sets {key} to {value:,}; the limit is {MAX_BLOCKS:,}")
