"""The default command on tiny random models of many families."""

import pytest
import torch
import transformers
from conftest import TINY

import quantkit
from quantkit import QuantLinear
from quantkit.hf.layers import find_layers

TOKENS = torch.arange(3, 27).view(2, 12)
HEADS = {"head_dim": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "index_n_heads": 2,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
SEQ2SEQ = {"d_model": 64, "vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
BART = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
VLM = {"auto": "AutoModelForImageTextToText", "base": {"text_config": TINY | HEADS, "vision_config": VISION}}

# The settings of each family's model, and how many of its layers are quantised.
FAMILIES = {
    "llama": ({}, 14),
    "mistral": ({"sliding_window": 8}, 14),
    "qwen2": ({"tie_word_embeddings": True}, 14),
    "qwen3": (HEADS, 14),
    "gemma": (HEADS, 14),
    "gemma2": (HEADS, 14),
    "gemma3_text": (HEADS, 14),
    "phi": ({}, 12),
    "phi3": ({}, 8),
    "gpt2": ({}, 8),
    "gpt_neox": ({}, 8),
    "gptj": ({"rotary_dim": 8}, 12),
    "opt": ({"ffn_dim": 100, "word_embed_proj_dim": 32}, 12),
    "bloom": ({}, 8),
    "falcon": ({}, 8),
    "olmo2": ({}, 14),
    "cohere": ({}, 14),
    "starcoder2": ({}, 12),
    "mamba": ({}, 2),
    "rwkv": ({}, 14),
    "mixtral": ({"num_local_experts": 4}, 12),
    "qwen2_moe": (MOE | {"shared_expert_intermediate_size": 64}, 18),
    "qwen3_moe": (MOE, 12),
    "gpt_oss": (HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}, 12),
    "llama4_text": (HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}, 18),
    "deepseek_v32": (LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1}, 24),
    "bert": ({"auto": "AutoModelForMaskedLM"}, 12),
    "t5": ({"auto": "AutoModelForSeq2SeqLM", "base": SEQ2SEQ, "d_kv": 16, "d_ff": 96, "num_layers": 2}, 32),
    "bart": ({"auto": "AutoModelForSeq2SeqLM", "base": SEQ2SEQ | BART}, 32),
    "whisper": ({"auto": "AutoModelForSpeechSeq2Seq", "base": SEQ2SEQ | BART, "max_source_positions": 10}, 32),
    "llava": (VLM | {"image_token_index": 259, "vision_feature_layer": -1}, 14),
    "gemma3": (VLM | {"mm_tokens_per_image": 4}, 14),
}
WITHOUT_DATA = {"bert", "t5", "bart", "whisper"}


def logits(model):
    inputs = {"input_ids": TOKENS}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 3200).view(2, 80, 20)}
    if model.config.model_type == "llava":
        inputs = {"input_ids": TOKENS.index_fill(1, torch.arange(4), 259), "pixel_values": torch.ones(2, 3, 16, 16)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        return model(**inputs).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_reloads_and_matches(tiny_folder, tmp_path, family):
    settings, count = FAMILIES[family]
    source = tiny_folder(family, **settings)
    recipe = quantkit.Recipe.from_dict({"effort": "fast", "calibration_tokens": 128})
    summary = quantkit.quantize(source, recipe, tmp_path / "out", device="cpu")
    kind = getattr(transformers, summary.loader)
    (model, report), dense = (
        kind.from_pretrained(summary.output, output_loading_info=True),
        kind.from_pretrained(source),
    )
    assert not any(report.values())
    assert len(summary.manifest.layers) == sum(isinstance(module, QuantLinear) for module in model.modules()) == count
    if family in WITHOUT_DATA:
        assert "without data" in " ".join(summary.notes)

    original, layers, result = logits(dense), find_layers(dense), logits(model)
    torch.testing.assert_close(logits(dense), original)

    # The result is much nearer to the source than a model that lacks those layers,
    for name in summary.manifest.layers:
        dense.get_parameter(layers[name].key).data.zero_()
    assert (result - original).norm() < 0.6 * (logits(dense) - original).norm()

    # and it is the model that its dequantised weights make.
    state = model.state_dict()
    for name in summary.manifest.layers:
        state[layers[name].key] = layers[name].as_dense(model.get_submodule(name).quantized().dequantize())
    dense.load_state_dict(state, strict=False)
    torch.testing.assert_close(result, logits(dense), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "layer", "reason"),
    [
        ("mixtral", "model.layers.0.mlp.gate", "a router"),
        ("mamba", "backbone.layers.0.mixer.dt_proj", "the model reads its weight directly"),
        ("llava", "model.multi_modal_projector.linear_1", "outside the language model"),
        ("opt", "model.decoder.project_in", "outside the blocks"),
    ],
)
def test_the_summary_says_why_a_layer_stays_dense(tiny_folder, tmp_path, family, layer, reason):
    recipe = quantkit.Recipe.from_dict({"format": "int8", "method": "rtn"})
    assert quantkit.quantize(tiny_folder(family, **FAMILIES[family][0]), recipe, tmp_path).dense[layer] == reason


def test_t5_in_float16_keeps_its_wide_layers_wide(tiny_folder, quantized):
    folder = quantized(tiny_folder("t5", **FAMILIES["t5"][0]))
    narrow, wide = (transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=d) for d in ("float16", "float32"))
    layer = narrow.encoder.block[0].layer[1].DenseReluDense.wo
    assert layer.weight.dtype == torch.float32
    assert (logits(narrow) - logits(wide)).norm() < 0.01 * logits(wide).norm()


def test_a_model_that_cannot_write_its_calibration_text_is_told_what_to_do(tiny_folder, quantized, monkeypatch):
    def generate(*args, **kwargs):
        raise ValueError("no cache fits")

    monkeypatch.setattr(transformers.GenerationMixin, "generate", generate)
    with pytest.raises(quantkit.QuantKitError, match=r"--calibration.*no cache fits"):
        quantized(tiny_folder(), method="auto", calibration_tokens=128)
