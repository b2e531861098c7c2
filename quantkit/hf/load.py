"""Load a language model, quantised or not, for the commands that run one."""

from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import disable_progress_bar

from quantkit.checkpoint.hub import locate
from quantkit.checkpoint.shards import Shards, weight_files
from quantkit.decode import optimize
from quantkit.errors import QuantKitError, blame
from quantkit.hf import auto
from quantkit.ranks import choose_device

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def parse_dtype(name: str) -> torch.dtype:
    if name.lower() not in DTYPES:
        raise QuantKitError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}")
    return DTYPES[name.lower()]


def load_model(
    name: str | Path, device: str | None = None, dtype: str | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    """In float32 on a CPU and in 16 bits on a GPU, unless `dtype` says otherwise."""
    wanted = None if dtype is None else parse_dtype(dtype)
    place = choose_device(device)
    config = auto.read_config(folder := locate(name, weights=False), trust_remote_code)
    kind = auto.model_class(folder, config, trust_remote_code)
    if not kind.can_generate() or kind.main_input_name != "input_ids":
        raise QuantKitError(f"{name} is a {kind.__name__}, which does not continue text")
    Shards(weight_files(locate(name)))  # names a damaged file, which transformers does not

    narrow = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    chosen = wanted or (torch.float32 if place.type == "cpu" else narrow)
    disable_progress_bar()
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=chosen,
        device_map="auto" if device is None and place.type == "cuda" else place,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers has made them up
        raise QuantKitError(f"{name} lacks the tensor {min(report['missing_keys'])}")
    return model


def load_for_generation(
    name: str | Path, device: str | None = None, dtype: str | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    """The model that `quantkit generate` and `quantkit bench` run."""
    return optimize(load_model(name, device, dtype, trust_remote_code))


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    folder = locate(name, weights=False)
    auto.read_config(folder, trust_remote_code)
    if (tokenizer := auto.load_tokenizer(folder, trust_remote_code)) is None:
        raise QuantKitError(f"{name} has no tokenizer")
    return tokenizer


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, chat: bool = True) -> torch.Tensor:
    """[1, T]: the prompt as a user's message if the model has a chat template, or else as it is."""
    with blame("the prompt is not UTF-8", UnicodeError):
        prompt.encode()
    if chat := chat and bool(tokenizer.chat_template):
        message = {"role": "user", "content": prompt}
        with blame("the chat template refuses the prompt, which --raw avoids", Exception):
            prompt = str(tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False))
    if not (tokens := tokenizer(prompt, add_special_tokens=not chat)["input_ids"]):
        raise QuantKitError("the prompt is empty")
    return torch.tensor([tokens])


def check_length(model: PreTrainedModel, tokens: int) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and tokens > limit:
        raise QuantKitError(f"this takes {tokens:,} tokens of context, and the model has {limit:,}")
