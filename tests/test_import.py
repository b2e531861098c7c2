"""Import of what other tools' packers wrote. See pack_with_other_tools.py."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_embeddings import TOKENS
from transformers import AutoModelForCausalLM

import quantkit
from quantkit import QuantKitError, export, import_checkpoint
from quantkit.nn import QuantLinear

PACKED = load_file(Path(__file__).with_name("packed_by_other_tools.safetensors"))
GPTQ, GPTQMODEL = {"quant_method": "gptq", "bits": 4, "group_size": 32}, {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
CONFIGS = {
    "auto-gptq 4": GPTQ | {"sym": True},
    "auto-gptq 4 desc_act": GPTQ | {"sym": False, "desc_act": True},
    "auto-gptq 8 rows": GPTQ | {"sym": False, "bits": 8, "group_size": -1},
    "gptqmodel 4 v1": GPTQ | GPTQMODEL | {"sym": False, "group_size": 16, "checkpoint_format": "gptq"},
    "gptqmodel 4 v2": GPTQ | GPTQMODEL | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptqmodel 8 v2 desc_act": GPTQ | GPTQMODEL | {"sym": False, "bits": 8, "desc_act": True, "format": "gptq_v2"},
    "autoawq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
}
SQUARE = {"intermediate_size": 64, "num_key_value_heads": 4, "dtype": torch.float16}  # every layer is 64 x 64


@pytest.fixture
def foreign(tiny_folder, tmp_path):
    """A model with the tool's packed layer in every projection, and its twin with that tool's decoding of it."""

    def build(tool, family="qwen2", config=(), edit=lambda tensors: None, **sizes):
        source, folder = tiny_folder(family, **SQUARE | sizes), tmp_path / "foreign"
        layer = {key.rpartition(".")[2]: t for key, t in PACKED.items() if key.rpartition(".")[0] == tool}
        dense, tensors = layer.pop("dense"), load_file(source / "model.safetensors")
        names = [key.removesuffix(".weight") for key, t in tensors.items() if t.shape == dense.shape]
        for name, settings in (("twin", {}), ("foreign", {"quantization_config": CONFIGS[tool] | dict(config)})):
            (tmp_path / name).mkdir()
            (tmp_path / name / "config.json").write_text(
                json.dumps(json.loads((source / "config.json").read_text()) | settings)
            )
        save_file(
            tensors | {f"{name}.weight": dense.clone() for name in names}, tmp_path / "twin" / "model.safetensors"
        )
        for name in names:
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": tensor.clone() for key, tensor in layer.items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")
        return folder, dense

    return build


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def assert_same_logits(model, twin, tolerance=1e-3):
    torch.testing.assert_close(
        model(TOKENS.to(model.device)).logits.cpu().float(), twin(TOKENS).logits, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("tool", CONFIGS)
def test_an_import_has_the_weights_that_the_tool_decodes(foreign, tmp_path, tool):
    folder, dense = foreign(tool)
    summary = import_checkpoint(folder, tmp_path / "ours")
    model = load(summary.output)
    layer = model.model.layers[1].self_attn.q_proj
    assert isinstance(layer, QuantLinear) and not summary.notes
    assert layer.format.zero_point != (tool == "auto-gptq 4")
    assert torch.equal(layer.dequantize().half(), dense)
    assert_same_logits(model, load(tmp_path / "twin"))


def test_permuted_inputs_survive_all_that_a_model_goes_through(foreign, tmp_path):
    ours = import_checkpoint(foreign("auto-gptq 4 desc_act")[0], tmp_path / "ours").output
    twin, model = load(tmp_path / "twin"), load(ours)
    model.save_pretrained(tmp_path / "saved")
    offloaded = load(ours, device_map={"": "disk"}, offload_folder=tmp_path / "disk")
    dense = load(export(ours, "dense", tmp_path / "dense", dtype="float32"))
    for variant in (copy.deepcopy(model), load(tmp_path / "saved"), dense):
        assert_same_logits(variant, twin)
    torch.testing.assert_close(offloaded(TOKENS).logits, model(TOKENS).logits)
    want = model.generate(TOKENS, max_new_tokens=4, do_sample=False)
    assert torch.equal(quantkit.optimize(model).generate(TOKENS, max_new_tokens=4, do_sample=False), want)
    with pytest.raises(QuantKitError, match=r"q_proj: .*desc_act"):
        export(ours, "compressed-tensors", tmp_path / "exported")


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["auto-gptq 4 desc_act", "auto-gptq 8 rows", "gptqmodel 4 v1", "autoawq"])
def test_an_import_runs_on_the_gpus_kernels(foreign, tmp_path, tool):
    model = load(import_checkpoint(foreign(tool)[0], tmp_path / "ours").output, dtype=torch.float16, device_map="cuda")
    assert hasattr(model.model.layers[0].mlp.up_proj, "weight_prepared")
    assert_same_logits(model, load(tmp_path / "twin"), 0.01)


def test_each_experts_layers_are_fused(foreign, tmp_path):
    folder, _ = foreign("autoawq", "mixtral", num_local_experts=3)
    assert_same_logits(load(import_checkpoint(folder, tmp_path / "ours").output), load(tmp_path / "twin"))


def test_an_early_gptq_checkpoint_has_its_settings_apart_and_biases_of_zeros(foreign, tmp_path):
    bias = "model.layers.0.mlp.up_proj.bias"
    folder, _ = foreign("auto-gptq 4", edit=lambda tensors: tensors.update({bias: torch.zeros(64)}))
    (folder / "config.json").write_text((tmp_path / "twin" / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "sym": True}))
    model, report = load(import_checkpoint(folder, tmp_path / "ours").output, output_loading_info=True)
    assert not any(report.values()) and not (tmp_path / "ours" / "quantize_config.json").exists()
    assert_same_logits(model, load(tmp_path / "twin"))


UP, ACT = "model.layers.1.mlp.up_proj", "gpt_neox.layers.0.mlp.act.scales"


@pytest.mark.parametrize(
    ("tool", "changes", "message"),
    [
        ("autoawq", {"config": {"version": "gemv"}}, "gemm layout"),
        ("autoawq", {"config": {"quant_method": "hqq"}}, "quantised by hqq"),
        ("auto-gptq 4", {"config": {"checkpoint_format": "marlin"}}, "own layouts"),
        ("auto-gptq 4", {"edit": lambda t: t.pop(f"{UP}.scales")}, f"{UP} is incomplete"),
        ("auto-gptq 4", {"edit": lambda t: t.pop(f"{UP}.qzeros")}, f"{UP}.*qzeros"),
        ("auto-gptq 4", {"edit": lambda t: t.pop("model.norm.weight")}, "lacks the tensor model.norm"),
        ("auto-gptq 4", {"edit": lambda t: t[f"{UP}.g_idx"].fill_(1)}, f"{UP}.*equal groups"),
        ("auto-gptq 4", {"edit": lambda t: t[f"{UP}.scales"].fill_(torch.inf)}, f"{UP}.*NaN or infinite"),
        ("auto-gptq 4", {"edit": lambda t: t.update({f"{UP}.qzeros": torch.zeros(2, 6).int()})}, f"{UP}.*4-bit and 8"),
        ("auto-gptq 4", {"edit": lambda t: t.update({f"{UP}.bias": torch.ones(64)})}, f"{UP} has a bias"),
        ("auto-gptq 4", {"config": {"rotation": "hadamard"}}, "rotates activations"),
        ("autoawq", {"family": "gpt_neox", "edit": lambda t: t.update({ACT: torch.rand(64)})}, f"{ACT} scales activ"),
        ("auto-gptq 4 desc_act", {"family": "mixtral", "num_local_experts": 2}, "experts.*desc_act"),
    ],
)
def test_what_cannot_be_imported_is_named_and_leaves_nothing(foreign, tmp_path, tool, changes, message):
    with pytest.raises(QuantKitError, match=message):
        import_checkpoint(foreign(tool, **changes)[0], tmp_path / "ours")
    assert not list(tmp_path.glob("ours*"))


@pytest.mark.parametrize(
    ("preset", "format", "activations", "note"),
    [
        ("LUTB_BLOCK32", "lut3", None, None),
        ("W4A16", "int4", None, None),
        ("W4A16_ASYM", "int4", None, None),
        ("W8A16", "int8", None, None),
        ("W8A8", "w8a8", "int8", None),
        ("FP8_DYNAMIC", "fp8", "fp8", None),
        ("FP8", "fp8", "fp8", "for each token"),
        ("MXFP8", "mxfp8", "mxfp8", None),
        ("MXFP4A16", "mxfp4", None, None),
        ("NVFP4", "nvfp4", None, "4 bits"),
    ],
)
def test_what_compressed_tensors_wrote_is_imported(tiny_model, tmp_path, preset, format, activations, note):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    model = tiny_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1, dtype=torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, parameter in model.model.layers.named_parameters():  # any grid will do
        noise = torch.rand(parameter.shape)
        if name.endswith("codebook"):
            parameter.data = (noise.sort().values * 8 - 4).to(parameter.dtype)
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            parameter.data = (noise * 16 - 8).floor().to(parameter.dtype)
        elif name.endswith("_scale"):
            exponent = (noise * 3).floor() + (0 if "global" in name else -8)
            scale = exponent + 127 if parameter.dtype == torch.uint8 else exponent.exp2()
            parameter.data = scale.to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    compressor.decompress_model(model)

    summary = import_checkpoint(tmp_path / "theirs", tmp_path / "ours")
    assert [note in text for text in summary.notes] == [True] * bool(note)
    layers = {name: m for name, m in load(summary.output).named_modules() if isinstance(m, QuantLinear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        assert (layer.format.name, layer.format.activations) == (format, activations)
        assert len(layer.dequantize().unique()) > 7
        assert torch.equal(layer.dequantize().bfloat16(), model.get_submodule(name).weight)
