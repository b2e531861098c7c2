"""From a source folder to an output folder: what is kept, what is refused, and what survives an interruption."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkit
from quantkit import QuantKitError, Recipe
from quantkit.checkpoint.shards import Shards, weight_files

RTN = Recipe.from_dict({"format": "int4", "method": "rtn"})
CALIBRATED = Recipe.from_dict({"format": "int4", "effort": "fast", "calibration_tokens": 256})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors(folder):
    shards = Shards(weight_files(folder))
    return shards.read(shards.headers)


def edit(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def interrupt(source, recipe, output, after):
    def progress(progress):
        if progress.done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.quantize(source, recipe, output, progress=progress)


def assert_no_model(folder):
    assert not list(folder.glob("out*/**/config.json"))


@pytest.fixture
def source(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "mon modèle")


def test_the_summary_tells_the_true_size(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = quantkit.quantize(source, Recipe.from_dict({"method": "rtn"}))
    assert summary.output.resolve() == tmp_path / "mon modèle-lut3"
    assert summary.manifest.bits == 3.375
    assert summary.bytes_after == sum(tensor.nbytes for tensor in tensors(summary.output).values())
    assert summary.dense.keys() == {"model.embed_tokens", "lm_head"}


def test_skipped_layers_and_a_tied_head_stay_as_they_were(tiny_folder, quantized):
    source = tiny_folder(tie_word_embeddings=True)
    before, after = tensors(source), tensors(output := quantized(source, skip="q_proj"))
    assert "lm_head.weight" not in after
    for key in ("model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"):
        assert torch.equal(after[key], before[key])
    model = AutoModelForCausalLM.from_pretrained(output)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_wide_tensors_in_a_narrow_checkpoint_keep_their_values(tiny_folder, quantized, tmp_path):
    source = shutil.copytree(tiny_folder(dtype=torch.bfloat16), tmp_path / "source")
    edit(source, lambda weights: weights.update({"model.norm.weight": torch.linspace(0.5, 1.5, 64)}))
    assert torch.equal(tensors(quantized(source))["model.norm.weight"], torch.linspace(0.5, 1.5, 64))


@pytest.mark.parametrize("same", [True, False])
def test_a_head_that_the_config_ties_is_kept_only_if_it_differs(tiny_folder, quantized, tmp_path, same):
    source = shutil.copytree(tiny_folder(tie_word_embeddings=True), tmp_path / "source")
    edit(source, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"] * (1 if same else 2)}))
    output = quantized(source)
    assert ("lm_head.weight" in tensors(output)) != same
    assert torch.equal(AutoModelForCausalLM.from_pretrained(output).lm_head.weight, tensors(source)["lm_head.weight"])


def test_what_goes_with_a_model_is_kept_and_nothing_else(source, quantized):
    edit(source, lambda weights: weights.update({"mtp.head.weight": torch.arange(6.0).view(2, 3)}))
    for name in ("LICENSE", "licence.pdf", "preprocessor_config.json", ".env", "optimizer.pt", "train.jsonl"):
        (source / name).write_text("{}")
    (source / "README.md").write_text("---\nlicense: mit\n---\nThe original.")
    before, after = contents(source), contents(output := quantized(source))
    for name in ("LICENSE", "licence.pdf", "preprocessor_config.json", "generation_config.json", "tokenizer.json"):
        assert after[name] == before[name]
    assert after["README.source.md"] == before["README.md"]
    assert not after.keys() & {".env", "optimizer.pt", "train.jsonl", "model.safetensors"}
    assert AutoTokenizer.from_pretrained(output).chat_template
    assert tensors(output)["mtp.head.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert yaml.safe_load(after["README.md"].split(b"---")[1])["license"] == "mit"
    assert not any(str(source.parent).encode() in content for content in after.values())
    assert contents(source) == before


def test_links_are_followed_only_to_the_models_own_files(source, quantized, tmp_path):
    linked = shutil.copytree(source, tmp_path / "linked", copy_function=os.symlink)
    assert contents(quantized(linked))["tokenizer.json"] == contents(source)["tokenizer.json"]
    (tmp_path / "diary").write_text("private")
    (source / "notes.txt").symlink_to(tmp_path / "diary")
    with pytest.raises(QuantKitError, match=r"notes\.txt is a link"):
        quantized(source, output="other")


def test_a_name_stays_text_in_the_model_card(source, quantized):
    name = "a_b [c](d) <b>\n# ```'"
    card = (quantized(source.rename(source.with_name(name)), output=name + "2") / "README.md").read_text()
    assert "# a_b \\[c\\](d) \\<b> \\# \\`\\`\\`', quantised" in card
    assert f"from_pretrained({name + '2'!r})\n````\n" in card


@pytest.mark.parametrize("layout", ["shards", "pickle", "base model's names"])
def test_the_way_a_source_is_stored_does_not_matter(tiny_folder, quantized, tmp_path, layout):
    plain = tiny_folder("gpt2")
    other = shutil.copytree(plain, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(plain)
    if layout == "shards":
        model.save_pretrained(other, max_shard_size="50KB")
    elif layout == "pickle":
        torch.save(model.state_dict(), other / "pytorch_model.bin")
    else:
        save_file(model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(8, 8)}, other / "model.safetensors")
    first, second = (
        contents(quantized(folder, output=f"out{i}", format="int8")) for i, folder in enumerate([plain, other])
    )
    assert all(first[name] == second[name] for name in first if name.startswith("model"))


@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named_and_leaves_nothing(source, tmp_path, key, value):
    edit(source, lambda weights: weights[key].view(-1)[5].fill_(value))
    with pytest.raises(QuantKitError, match=f"{key} holds NaN"):
        quantkit.quantize(source, CALIBRATED, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_source_that_lacks_a_tensor_is_refused(source, quantized):
    edit(source, lambda weights: weights.pop("model.layers.1.input_layernorm.weight"))
    with pytest.raises(QuantKitError, match=r"lacks the tensor model\.layers\.1\.input_layernorm"):
        quantized(source)


def test_a_result_that_does_not_run_is_not_published(source, tmp_path, monkeypatch):
    def forward(self, x):  # reads a weight where no look at the source can tell
        layer = self.up_proj
        return self.down_proj(torch.nn.functional.linear(x, layer.weight))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    with pytest.raises(QuantKitError, match="does not run"):
        quantkit.quantize(source, RTN, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_overwritten_unasked(source, tmp_path):
    output = quantkit.quantize(source, RTN, tmp_path / "out").output
    (notes := tmp_path / "notes").mkdir()
    (notes / "thesis.tex").write_text("years of work")
    (link := tmp_path / "link").symlink_to(source)
    before = [contents(folder) for folder in (source, output, notes)]
    for target, overwrite, message in [
        (output, False, "--overwrite"),
        (source, True, "replace the source"),
        (link, True, "replace the source"),
        (tmp_path, True, "replace the source"),
        (notes, True, "no model folder"),
        (notes / "thesis.tex", True, "no model folder"),
    ]:
        with pytest.raises(QuantKitError, match=message):
            quantkit.quantize(source, RTN, target, overwrite=overwrite)
    with pytest.raises(QuantKitError, match="quantised already"):
        quantkit.quantize(output, RTN, tmp_path / "twice")
    assert [contents(folder) for folder in (source, output, notes)] == before

    quantkit.quantize(source, Recipe.from_dict({"format": "int8", "method": "rtn"}), output, overwrite=True)
    assert json.loads((output / "config.json").read_text())["quantization_config"]["recipe"]["format"] == "int8"


@pytest.mark.parametrize("after", [1, 2, 3])
@pytest.mark.parametrize("recipe", [RTN, CALIBRATED], ids=["rtn", "calibrated"])
def test_an_interrupted_run_resumes_to_the_same_bytes(source, tmp_path, monkeypatch, recipe, after):
    monkeypatch.setattr("quantkit.pipeline.SAVING_SHARE", float("inf"))
    interrupt(source, recipe, tmp_path / "out", after)
    assert_no_model(tmp_path)
    seen = []
    resumed = quantkit.quantize(source, recipe, tmp_path / "out", progress=lambda progress: seen.append(progress.text))
    assert "model.layers.0" not in seen
    assert contents(resumed.output) == contents(quantkit.quantize(source, recipe, tmp_path / "whole" / "out").output)
    assert not (tmp_path / "out.partial").exists()


def test_a_resume_with_other_options_or_weights_is_refused(source, tmp_path):
    output, other = tmp_path / "out", Recipe.from_dict({"format": "int4", "method": "rtn", "group_size": 32})
    interrupt(source, RTN, output, after=1)
    with pytest.raises(QuantKitError, match="unfinished run with another group_size"):
        quantkit.quantize(source, other, output)
    edit(source, lambda weights: weights["model.norm.weight"].add_(1))
    with pytest.raises(QuantKitError, match="unfinished run with another source"):
        quantkit.quantize(source, RTN, output)
    quantkit.quantize(source, other, output, overwrite=True)
    assert contents(output) == contents(quantkit.quantize(source, other, tmp_path / "whole" / "out").output)


def test_two_runs_cannot_share_an_output(source, tmp_path):
    def progress(_):
        with pytest.raises(QuantKitError, match="another run"):
            quantkit.quantize(source, RTN, tmp_path / "out")

    assert AutoModelForCausalLM.from_pretrained(
        quantkit.quantize(source, RTN, tmp_path / "out", progress=progress).output
    )


def test_a_full_disk_loses_no_work(source, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def progress(progress):
        if progress.done == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # the embeddings' shard is larger

    try:
        with pytest.raises(OSError, match="too large"):
            quantkit.quantize(source, RTN, tmp_path / "out", progress=progress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_no_model(tmp_path)
    assert len(list(tmp_path.glob("out.partial/*/*.safetensors"))) == 2
    resumed, whole = (
        quantkit.quantize(source, RTN, folder / "out").output for folder in (tmp_path, tmp_path / "whole")
    )
    assert contents(resumed) == contents(whole)


def test_an_output_that_cannot_fit_is_refused_before_the_work(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(OSError, match="MB free"):
        quantkit.quantize(source, RTN, tmp_path / "out", progress=pytest.fail)


PEAKS = """
import os, re, signal, sys, pathlib, quantkit
recipe = quantkit.Recipe.from_dict({"format": "int8", "method": "rtn"})
output, *sources = sys.argv[1:]
for source in sources:
    quantkit.quantize(source, recipe, output, device="cpu", overwrite=True)
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1], flush=True)
kill = lambda progress: progress.done == 1 and os.kill(os.getpid(), signal.SIGKILL)
quantkit.quantize(sources[0], recipe, output + "-killed", device="cpu", progress=kill)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_depth_and_a_kill_is_survived(tiny_model, quantized, tmp_path):
    for depth in (2, 20):  # of 2.4 MB a block
        model = tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=depth)
        model.save_pretrained(tmp_path / str(depth), max_shard_size="5MB" if depth == 2 else "1GB")
    command = [sys.executable, "-c", PEAKS, tmp_path / "copy", tmp_path / "2", tmp_path / "20"]
    exact = os.environ | {"MALLOC_MMAP_THRESHOLD_": "262144"}  # or glibc's luck would drown out blocks this small
    result = subprocess.run(command, capture_output=True, text=True, env=exact)
    assert result.returncode == -signal.SIGKILL, result.stderr
    shallow, deep = map(int, result.stdout.split())
    assert deep - shallow < 7_000  # kB, where the added blocks are 42,000 dense and 10,600 packed

    assert not list(tmp_path.glob("copy-killed*/**/config.json"))
    resumed, whole = (quantized(tmp_path / "2", output, format="int8") for output in ("copy-killed", "a/copy-killed"))
    assert contents(resumed) == contents(whole)
