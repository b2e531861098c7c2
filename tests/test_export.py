"""Export, and import of what was exported."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch
from test_embeddings import TOKENS, stored
from transformers import AutoModelForCausalLM

from quantkit import QuantKitError, export, import_checkpoint
from quantkit.cli import main

CT = "compressed-tensors"
needs_library = pytest.mark.skipif(not importlib.util.find_spec("compressed_tensors"), reason=f"needs {CT}")

MIXED = [
    {"layers": "0.self_attn.q_proj", "format": "int4", "group_size": 32, "zero_point": True},
    {"layers": "0.self_attn.k_proj", "format": "int8"},
    {"layers": "0.self_attn.v_proj", "format": "mxfp8"},
    {"layers": "0.self_attn.o_proj", "format": "mxfp4"},
    {"layers": "0.mlp.up_proj", "format": "nvfp4"},
    {"layers": "0.mlp.down_proj", "format": "int4", "group_size": 64},
    {"layers": "1.mlp.down_proj", "format": "fp8", "activations": None},
]
NARROW = [{"layers": "q_proj", "format": "w8a8"}, {"layers": "k_proj", "format": "fp8"}]
CASES = {
    "lut3": ("llama", {"tie_word_embeddings": True, "dtype": torch.float32}, {}),
    "mixed": ("qwen2", {}, {"rules": MIXED, "skip": "1.mlp.up_proj", "head": "int8"}),
    "activations": ("llama", {}, {"rules": NARROW, "activations": "mxfp8"}),
    "experts": ("mixtral", {"num_local_experts": 3}, {"format": "int4", "group_size": 32}),
    "experts by row": ("mixtral", {"hidden_size": 128, "intermediate_size": 64}, {"format": "int4"}),
    "mxfp4 experts": ("mixtral", {"num_local_experts": 2}, {"rules": [{"layers": "experts", "format": "mxfp4"}]}),
    "dense experts": ("mixtral", {"num_local_experts": 2}, {"skip": "experts"}),
}
every_case = pytest.mark.parametrize("case", CASES)

# Prints the logits of each folder, in a process that cannot import quantkit.
LOADER = f"""
import json, sys, torch, transformers
sys.modules["quantkit"] = None
for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    print(json.dumps(model(torch.tensor({TOKENS.tolist()})).logits.tolist()))
"""


@pytest.fixture
def checkpoint(tiny_folder, quantized):
    def build(case):
        family, sizes, recipe = CASES[case]
        return quantized(tiny_folder(family, **{"dtype": torch.bfloat16} | sizes), case, **recipe)

    return build


def as_bytes(folder):
    return {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for key, t in stored(folder).items()}


def description(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["recipe"]
    return config


def distance(logits, want):
    return ((logits - want).norm() / want.norm()).item()


@every_case
def test_export_then_import_gives_the_same_bytes(checkpoint, tmp_path, case):
    ours = checkpoint(case)
    summary = import_checkpoint(export(ours, CT, tmp_path / "exported"), tmp_path / "back")
    assert as_bytes(summary.output) == as_bytes(ours)
    assert description(summary.output) == description(ours)
    assert not summary.notes
    assert (summary.output / "tokenizer.json").read_bytes() == (ours / "tokenizer.json").read_bytes()


@needs_library
def test_an_export_loads_without_quantkit(checkpoint, tmp_path):
    folders = [checkpoint(case) for case in CASES]
    exported = [export(folder, CT, tmp_path / f"{folder.name}-exported") for folder in folders]
    run = subprocess.run([sys.executable, "-c", LOADER, *exported], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for folder, line in zip(folders, run.stdout.splitlines()[-len(folders) :], strict=True):
        want = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits
        assert distance(torch.tensor(json.loads(line)), want) < (0.04 if folder.name == "activations" else 0.01), folder


def test_experts_are_exported_under_their_original_names(checkpoint, tmp_path):
    tensors = stored(export(checkpoint("experts"), CT, tmp_path / "exported"))
    assert tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight_shape"].tolist() == [128, 64]
    config = json.loads((tmp_path / "exported" / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(config["ignore"])


@pytest.mark.parametrize(
    ("family", "recipe"), [("gpt2", {"format": "nf4", "head": "int8"}), ("mixtral", {}), ("gpt_neox", {"head": "lut3"})]
)
def test_a_dense_export_is_an_ordinary_model(tiny_folder, quantized, tmp_path, family, recipe):
    ours = quantized(tiny_folder(family), **recipe)
    main_args = ["export", str(ours), "--to", "dense", "--output", str(tmp_path / "narrow")]
    with pytest.raises(SystemExit, match="0"):
        main(main_args)
    assert {t.dtype for t in stored(tmp_path / "narrow").values()} == {torch.bfloat16}
    assert stored(tmp_path / "narrow").keys() == stored(tiny_folder(family)).keys()

    dense = AutoModelForCausalLM.from_pretrained(export(ours, "dense", tmp_path / "wide", dtype="float32"))
    assert not hasattr(dense.config, "quantization_config")
    torch.testing.assert_close(dense(TOKENS).logits, AutoModelForCausalLM.from_pretrained(ours)(TOKENS).logits)


@pytest.mark.parametrize(
    ("family", "sizes", "recipe", "message"),
    [
        ("llama", {}, {"rules": [{"layers": "1.mlp", "format": "nf4"}]}, r"layers\.1\.mlp\.gate_proj: .*--format"),
        ("llama", {"intermediate_size": 100}, {}, r"layers\.0\.mlp\.gate_proj: .*100 x 64.*--skip"),
        ("llama", {"tie_word_embeddings": True}, {"head": "int8"}, "embed_tokens: .*without --head"),
        ("llama", {}, {"embeddings": "lut3"}, "embed_tokens: .*without --embeddings"),
        ("gpt2", {}, {}, "c_attn: .*--to dense"),
        *(("mixtral", {}, {"format": name}, f"experts in {name}") for name in ("nvfp4", "lut3", "w8a8", "mxfp8")),
        ("mixtral", {}, {"format": "int4", "zero_point": True}, "experts in int4 with zero points"),
        ("mixtral", {}, {"format": "int8", "skip": "down_proj"}, r"0\.mlp\.experts\.down_proj: it is dense"),
        ("mixtral", {}, {"format": "int8", "rules": [{"layers": "1.mlp", "format": "int4"}]}, "differs from other"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(tiny_folder, quantized, tmp_path, family, sizes, recipe, message):
    ours = quantized(tiny_folder(family, **sizes), **recipe)
    with pytest.raises(QuantKitError, match=message):
        export(ours, CT, tmp_path / "exported")
    assert [path.name for path in tmp_path.iterdir()] == [ours.name]


def test_mistakes_are_named_and_nothing_is_replaced(checkpoint, tiny_folder, tmp_path):
    ours = checkpoint("lut3")
    for call, message in [
        (lambda: export(ours, "gguf", tmp_path / "x"), "choose from"),
        (lambda: export(ours, "dense", ours, overwrite=True), "replace the source"),
        (lambda: export(ours, "dense", tiny_folder()), "exists"),
        (lambda: export(tiny_folder(), CT, tmp_path / "x"), "no checkpoint of quantkit's"),
        (lambda: import_checkpoint(tiny_folder(), tmp_path / "x"), "is not quantised"),
        (lambda: import_checkpoint(ours, tmp_path / "x"), "quantised by quantkit"),
    ]:
        with pytest.raises(QuantKitError, match=message):
            call()
