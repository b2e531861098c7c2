"""Quantised token embeddings and heads, tied or not."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from test_formats import every_format, gaussian
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from quantkit import QuantKitConfig, QuantKitError
from quantkit.formats import get_format
from quantkit.nn import PackedModule, QuantEmbedding

TOKENS = torch.tensor([[0, 259, 17, 16, 15, 200, 17]])
T5 = {"vocab_size": 260, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def dense_twin(model, source):
    """The source model with the quantised one's values."""
    dense = type(model).from_pretrained(source, dtype=model.dtype)
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            weight = dense.get_submodule(name).weight
            weight.data = module.dequantize().T if "Conv1D" in str(dense.get_submodule(name)) else module.dequantize()
    return dense


def one_copy(model):
    return model.get_output_embeddings().weight_prepared is model.get_input_embeddings().weight_prepared


@every_format
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lookup_gives_rows_of_the_table(format, device):
    weight = format.quantize(gaussian(41, 100))
    table = QuantEmbedding(41, 100, format)
    table.load_state_dict(weight.pack() | {"weight": torch.empty(0)})
    table.to(device)
    for shape in [(), (0,), (2, 3), (300,)]:
        tokens = torch.randint(41, shape, generator=torch.Generator().manual_seed(0))
        for form in (table.prepare, table.restore):
            torch.testing.assert_close(
                form()(tokens.to(device)).cpu(), weight.dequantize()[tokens], atol=0.02 * (device == "cuda"), rtol=0
            )


@pytest.mark.parametrize("token", [-1, 41])
def test_a_token_outside_the_table_is_an_error(token):
    with pytest.raises(RuntimeError, match="not in the vocabulary"):
        QuantEmbedding(41, 64, get_format("int8")).prepare()(torch.tensor([token]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"head": "int8"}),
        ("gemma3_text", {"embeddings": "nvfp4"}),
        ("gpt2", {"head": "lut3", "embeddings": "lut3"}),
    ],
)
def test_a_tied_matrix_is_stored_once_and_held_once(tiny_folder, quantized, tmp_path, family, settings):
    source = tiny_folder(family, tie_word_embeddings=True, dtype=torch.bfloat16)
    output = quantized(source, **settings)
    assert not [key for key in stored(output) if "lm_head" in key]
    model = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    want = dense_twin(model, source)(TOKENS).logits
    model.tie_weights()
    reloaded = copy.deepcopy(model)
    reloaded.load_state_dict(model.state_dict())
    for variant in (model, reloaded):
        assert one_copy(variant)
        torch.testing.assert_close(variant(TOKENS).logits, want, atol=1e-4, rtol=1e-4)

    on_load = AutoModelForCausalLM.from_pretrained(source, quantization_config=QuantKitConfig(**settings))
    assert one_copy(on_load)
    assert torch.equal(on_load.lm_head.quantized().dequantize(), model.lm_head.dequantize())
    for name, saved in {"on_load": on_load, "loaded": AutoModelForCausalLM.from_pretrained(output)}.items():
        saved.save_pretrained(tmp_path / name)
        assert stored(tmp_path / name).keys() == stored(output).keys()
        again = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert torch.equal(again.lm_head.quantized().dequantize(), model.lm_head.dequantize())


def test_a_tied_matrix_serves_the_base_model_and_can_be_offloaded(tiny_folder, quantized, tmp_path):
    output = quantized(tiny_folder(tie_word_embeddings=True), head="int4")
    model = AutoModelForCausalLM.from_pretrained(output)
    assert torch.equal(AutoModel.from_pretrained(output)(TOKENS)[0], model.model(TOKENS)[0])
    offloaded = AutoModelForCausalLM.from_pretrained(output, device_map={"": "disk"}, offload_folder=tmp_path / "disk")
    torch.testing.assert_close(offloaded(TOKENS).logits, model(TOKENS).logits)


def test_a_tied_matrix_is_calibrated_as_the_head(tiny_model, tokenizer, quantized, tmp_path):
    model = tiny_model(tie_word_embeddings=True, num_hidden_layers=1)
    model.model.norm.weight.data[:3] *= 8
    model.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    errors = {}
    for method, settings in {"rtn": {}, "auto": {"effort": "fast", "calibration_tokens": 256}}.items():
        output = quantized(tmp_path / "source", method, format="int8", embeddings="lut3", method=method, **settings)
        difference = AutoModelForCausalLM.from_pretrained(output).lm_head.dequantize() - model.lm_head.weight
        errors[method] = (model.model(TOKENS)[0] @ difference.T).square().sum()
    assert errors["auto"] < 0.8 * errors["rtn"]


def test_a_lookup_compiles_into_one_graph():
    table = QuantEmbedding(260, 64, get_format("lut3"))
    table.load_state_dict(table.format.quantize(gaussian(260, 64)).pack() | {"weight": torch.empty(0)})
    compiled = torch.compile(table, backend="aot_eager", fullgraph=True)
    for tokens in (TOKENS, TOKENS[:, :3], TOKENS[:, :1]):
        assert torch.equal(compiled(tokens), table(tokens))


def test_t5_shares_one_table_among_four_layers(tiny_folder, quantized):
    source = tiny_folder("t5", auto="AutoModelForSeq2SeqLM", base=T5)
    model = AutoModelForSeq2SeqLM.from_pretrained(quantized(source, embeddings="int8"))
    tables = model.shared, model.encoder.embed_tokens, model.decoder.embed_tokens, model.lm_head
    assert len({id(table.weight_prepared) for table in tables}) == 1
    got, want = (m(TOKENS, decoder_input_ids=TOKENS).logits for m in (model, dense_twin(model, source)))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_untied_matrices_take_a_format_each(tiny_folder, quantized):
    model = AutoModelForCausalLM.from_pretrained(quantized(tiny_folder(), head="int8", embeddings="nf4"))
    assert (model.lm_head.format.name, model.model.embed_tokens.format.name) == ("int8", "nf4")
    torch.testing.assert_close(model(TOKENS).logits, dense_twin(model, tiny_folder())(TOKENS).logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"head": "int8", "embeddings": "int4"}, "one format"), ({"embeddings": "int8", "skip": "lm_head"}, "skipped")],
)
def test_tied_layers_cannot_go_separate_ways(tiny_folder, quantized, settings, message):
    with pytest.raises(QuantKitError, match=message):
        quantized(tiny_folder(tie_word_embeddings=True), **settings)


@pytest.mark.gpu
def test_a_tied_matrix_moves_to_the_gpu_as_one(tiny_folder, quantized):
    model = AutoModelForCausalLM.from_pretrained(quantized(tiny_folder(tie_word_embeddings=True), head="int8"))
    want = model(TOKENS).logits
    assert one_copy(model.cuda())
    torch.testing.assert_close(model(TOKENS.cuda()).logits.cpu(), want, atol=0.02, rtol=0)
