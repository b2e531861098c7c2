import json
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import quantkit

TINY = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 258,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tokenizer():
    """One token a byte, three special tokens and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<pad>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model("qwen2", hidden_size=128)` is a seeded random model. Its biases and gains are random too."""

    def build(model_type="llama", auto="AutoModelForCausalLM", dtype=torch.float32, base=TINY, **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **base | settings)
        model = getattr(transformers, auto).from_config(config, dtype=dtype).eval()
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    return build


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, tokenizer, tmp_path_factory):
    """`tiny_model`, saved with the tokenizer. Tests share these folders: copy one before changing it."""
    folders = {}

    def build(model_type="llama", **settings):
        key = json.dumps([model_type, settings], sort_keys=True, default=str)
        if key not in folders:
            folder = tmp_path_factory.mktemp(model_type) / model_type
            tiny_model(model_type, **settings).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            folders[key] = folder
        return folders[key]

    return build


@pytest.fixture
def quantized(tmp_path):
    """`quantized(folder, format="int4", skip=...)` runs the pipeline, without data by default, and gives the output."""

    def run(source, output="out", **settings):
        recipe = quantkit.Recipe.from_dict({"method": "rtn"} | settings)
        return quantkit.quantize(source, recipe, tmp_path / output, device="cpu").output

    return run
