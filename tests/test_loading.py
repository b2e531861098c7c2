"""from_pretrained, save_pretrained, and what people do with a model in between."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import quantkit
from quantkit import QuantKitConfig, QuantKitError, QuantLinear
from quantkit.checkpoint.shards import Shards, weight_files

TOKENS = torch.arange(3, 27).view(2, 12)
FORMATS = ["lut3", "int4", "int8"]


def logits(model):
    with torch.no_grad():
        return model(TOKENS.cuda() if model.device.type == "cuda" else TOKENS).logits.cpu()


def stored(folder):
    shards = Shards(weight_files(folder))
    return {
        key: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist())
        for key, t in shards.read(shards.headers).items()
    }


@pytest.fixture(scope="module")
def checkpoint(tiny_folder, tmp_path_factory):
    source = tiny_folder("qwen2", dtype=torch.bfloat16, tie_word_embeddings=True)
    recipe = quantkit.Recipe.from_dict({"method": "rtn", "rules": [{"layers": "mlp", "format": "int4"}]})
    return quantkit.quantize(source, recipe, tmp_path_factory.mktemp("mixed"), device="cpu").output


@pytest.mark.parametrize(
    ("family", "format"), [*(("qwen2", f) for f in FORMATS), ("gpt2", "lut3"), ("mixtral", "int4")]
)
def test_the_pipeline_and_the_loader_agree_and_saving_is_exact(tiny_folder, quantized, tmp_path, family, format):
    source = tiny_folder(family, dtype=torch.bfloat16)
    written = quantized(source, format=format)
    on_load = AutoModelForCausalLM.from_pretrained(source, quantization_config=QuantKitConfig(format))
    loaded = AutoModelForCausalLM.from_pretrained(written)
    assert torch.equal(logits(on_load), logits(loaded))
    for index, model in enumerate([on_load, loaded]):
        model.save_pretrained(copy := tmp_path / str(index))
        assert stored(copy) == stored(written)
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(copy)), logits(loaded))


def test_a_loaded_model_holds_only_what_is_on_disk(checkpoint):
    model, report = AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    layers = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    assert len(layers) == 14
    assert all(type(layer) is QuantLinear for layer in layers)
    assert not any(p.requires_grad for layer in layers for name, p in layer.named_parameters() if name != "bias")
    assert sum(p.nbytes for p in model.parameters()) == pytest.approx(Shards(weight_files(checkpoint)).nbytes, rel=0.02)


def test_without_the_plugin_loading_fails_and_says_what_to_import(checkpoint, monkeypatch, caplog):
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "quantkit")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(checkpoint)
    assert "import_quantkit" in caplog.text


def test_the_import_is_light_and_still_registers_the_quantizer(checkpoint):
    code = """
import sys, quantkit
assert "torch" not in sys.modules
sys.modules["triton"] = None
import transformers
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), list(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", code, checkpoint], capture_output=True, text=True)
    assert "QuantLinear" in result.stdout, result.stderr
    assert "quantkit.pipeline" not in result.stdout
    assert "quantkit.algorithms" not in result.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_classes_and_dtypes_load_the_same_layers(checkpoint, dtype):
    expected = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).model(TOKENS).last_hidden_state
    assert expected.dtype == dtype
    for auto in (AutoModel, AutoModelForSequenceClassification):
        assert torch.equal(auto.from_pretrained(checkpoint, dtype=dtype).base_model(TOKENS)[0], expected)


def test_copies_and_casts_keep_the_logits(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected, other = logits(model), copy.deepcopy(model)
    assert torch.equal(logits(other), expected)
    for parameter in other.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert not torch.equal(logits(other), expected)
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), expected)
    other.model.layers.to(torch.bfloat16).to(torch.float64).to("cpu", torch.float32)  # the file's values are bf16
    assert torch.equal(logits(other), expected)


def test_a_copy_of_a_mixture_runs_on_its_own_experts(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder("mixtral"), quantization_config=QuantKitConfig("int8"))
    expected, other = logits(model), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert torch.equal(logits(other), expected)


@pytest.mark.parametrize(("family", "format"), [("qwen2", "lut3"), ("mixtral", "int4")])
@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize("on_load", [False, True], ids=["checkpoint", "on load"])
def test_offloading_to_disk(tiny_folder, quantized, tmp_path, family, format, on_load):
    source = tiny_folder(family)
    written = quantized(source, format=format)
    expected = logits(AutoModelForCausalLM.from_pretrained(written))
    options = {"quantization_config": QuantKitConfig(format)} if on_load else {}
    options |= {"device_map": "auto", "max_memory": {"cpu": 150_000}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(source if on_load else written, **options)
    assert all(parameter.is_meta for parameter in model.model.layers[1].parameters())
    for _ in range(2):
        torch.testing.assert_close(logits(model), expected, atol=1e-5, rtol=1e-4)
    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved") == stored(written)


def test_a_config_refuses_what_loading_cannot_do(tiny_folder):
    with pytest.raises(QuantKitError, match="quantkit quantize"):
        QuantKitConfig("int4", method="gptq")
    with pytest.raises(QuantKitError, match="matches no layer"):
        AutoModelForCausalLM.from_pretrained(tiny_folder(), quantization_config=QuantKitConfig(skip=["fc1"]))


def test_one_config_serves_several_models(tiny_folder):
    config = QuantKitConfig("int4", group_size=32)
    for family in ("llama", "gpt2"):
        model = AutoModelForCausalLM.from_pretrained(tiny_folder(family), quantization_config=config)
        assert {m.format.group_size for m in model.modules() if isinstance(m, QuantLinear)} == {32}


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_checkpoint_moves_between_cpu_and_gpu(tiny_folder, tmp_path, family, format):
    recipe = quantkit.Recipe.from_dict({"format": format, "method": "rtn"})
    folder = quantkit.quantize(
        tiny_folder(family, dtype=torch.bfloat16), recipe, tmp_path / "out", device="cuda"
    ).output
    expected = logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, device_map="cuda")
    split = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": "cpu", "model.norm": 0, "lm_head": 0}
    split["model.rotary_emb"] = 0
    offloaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, device_map=split)
    model.save_pretrained(tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").cuda()
    assert torch.equal(logits(reloaded), logits(model))
    for result in (logits(model), logits(offloaded), logits(model.to("cpu", torch.float32))):
        assert (result - expected).norm() < 0.02 * expected.norm()
