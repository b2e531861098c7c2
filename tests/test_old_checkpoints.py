"""Checkpoints that were written once and are never written again, by the oldest transformers and by a newer one.

`imported-desc-act` adds what those lack: shards with an index, permuted inputs and float16 scales.
Run as a script, this file adds one from the installed versions.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantkit
from quantkit.formats import FORMATS

HERE = Path(__file__).parent / "checkpoints"
TOKENS = torch.arange(3, 11)[None]
# The start of the SHA-256 of every weight in float32, as version 0.1.0 decodes them.
WEIGHTS = {
    "transformers-5.17.0": "109e5ee77a89d2da",
    "transformers-5.27.1": "109e5ee77a89d2da",
    "imported-desc-act": "f216c981e4b26091",
}
RULES = {
    "layers.0.self_attn.q_proj": {"format": "int4", "group_size": 32, "zero_point": True},
    "layers.0.self_attn.k_proj": {"format": "int8"},
    "layers.0.self_attn.v_proj": {"format": "nvfp4"},
    "layers.0.self_attn.o_proj": {"format": "mxfp4"},
    "layers.1.self_attn.q_proj": {"format": "nf4"},
    "layers.1.self_attn.k_proj": {"format": "mxfp8"},
    "layers.0.mlp.shared_expert.up_proj": {"format": "fp8"},
    "layers.0.mlp.shared_expert.gate_proj": {"format": "w8a8"},
    "layers.1.mlp.experts": {"format": "int4"},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def run(folder):
    with torch.no_grad():
        return load(folder)(TOKENS).logits


@pytest.mark.parametrize("name", sorted(path.name for path in HERE.glob("*/")))
def test_a_stored_checkpoint_gives_its_logits(name):
    expected = load_file(HERE / name / "logits.safetensors")["logits"]
    assert (run(HERE / name) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stored_checkpoint_opens_to_the_same_weights(name):
    digest = hashlib.sha256()
    for _, weight in sorted(load(HERE / name).dequantize().state_dict().items()):
        digest.update((weight + 0.0).numpy().tobytes())  # the sum drops a zero's sign
    assert digest.hexdigest()[:16] == WEIGHTS[name]


def test_every_format_is_in_a_stored_checkpoint():
    configs = [json.loads((HERE / name / "config.json").read_text())["quantization_config"] for name in WEIGHTS]
    assert {layer["format"] for config in configs for layer in config["layers"].values()} == FORMATS.keys()


if __name__ == "__main__":
    sizes = {"vocab_size": 32, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    sizes |= {"shared_expert_intermediate_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2MoeConfig(**sizes), dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    config = quantkit.QuantKitConfig(head="int8", rules=[{"layers": glob} | spec for glob, spec in RULES.items()])
    folder = HERE / f"transformers-{transformers.__version__}"
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        type(model).from_pretrained(source, quantization_config=config).save_pretrained(folder)
    save_file({"logits": run(folder)}, folder / "logits.safetensors")
