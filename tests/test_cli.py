import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import errors
from transformers import AutoModelForCausalLM

from quantkit.cli import main

TEXT = "The quick brown fox jumps over the lazy dog. " * 5


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives a command's output, or its error message if it has to fail."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        assert bool(exit.value.code) == fails, exit.value.code
        return exit.value.code if fails else capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", [[], ["quantize"]])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "quantkit", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "quantkit.cli" in imported
    assert not imported & {"torch", "transformers"}


def test_quantize_prints_lines_that_load_the_result_and_inspect_agrees(run, tiny_folder):
    printed = run("quantize", tiny_folder(), "--format", "LUT3", "--skip", "layers.0.mlp", "--method", "rtn")
    assert "11 in lut3, at 3.375 bits" in printed
    assert "model.layers.0.mlp.gate_proj" in printed
    exec("\n".join(printed.splitlines()[-2:]), scope := {})
    assert scope["model"].model.layers[1].mlp.up_proj.format.name == "lut3"

    found = json.loads(run("inspect", "llama-lut3", "--json"))
    assert (found["bits"], len(found["layers"])) == (3.375, 11)
    assert "model.layers.*.self_attn.q_proj x2" in run("inspect", "llama-lut3")
    assert "Quantised  no" in run("inspect", tiny_folder())


def test_perplexity_and_kl_follow_their_definitions(run, tiny_folder, quantized, tokenizer):
    folders = quantized(tiny_folder()), tiny_folder()
    options = ["--data", "text.txt", "--context", 50, "--windows", 3, "--device", "cpu"]
    found = json.loads(run("perplexity", folders[0], "--reference", folders[1], *options, "--json"))

    windows = torch.tensor(tokenizer(TEXT)["input_ids"][:150]).view(3, 50)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder)(windows, labels=windows) for folder in folders)
    p, q = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (theirs, ours))
    assert found["tokens"] == 147
    assert found["perplexity"] == pytest.approx(math.exp(ours.loss.item()), rel=1e-5)
    assert found["reference_perplexity"] == pytest.approx(math.exp(theirs.loss.item()), rel=1e-5)
    assert found["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert found["top1_agreement"] == (p.mode == q.mode).sum().item() / 147
    assert f"{found['kl']:.4f}" in run("perplexity", folders[0], "--reference", folders[1], *options)


@pytest.mark.parametrize(("options", "prompt"), [([], "<s>user: Hi</s><s>assistant: "), (["--raw"], "Hi")])
def test_generate_uses_the_chat_template(run, tiny_folder, quantized, tokenizer, options, prompt):
    folder, tokens = quantized(tiny_folder(), format="int8"), tokenizer(prompt, return_tensors="pt")["input_ids"]
    answer = AutoModelForCausalLM.from_pretrained(folder).generate(tokens, max_new_tokens=9)[0, tokens.shape[1] :]
    printed = run("generate", folder, "Hi", "--max-new-tokens", 9, "--device", "cpu", *options)
    assert printed == tokenizer.decode(answer, skip_special_tokens=True) + "\n"


def test_bench_keeps_prefill_and_decode_apart(run, tiny_folder, quantized, monkeypatch):
    monkeypatch.setattr("quantkit.evaluate.speed._seconds", lambda model, prompt, new, _: 0.5 + 0.01 * (new - 1))
    folder = quantized(tiny_folder(), format="int8")
    found = json.loads(run("bench", folder, "--batch", 4, "--device", "cpu", "--json"))
    assert found["prefill_tokens_per_second"] == pytest.approx(4 * 128 / 0.5)
    assert found["decode_tokens_per_second"] == pytest.approx(400)
    assert found["weight_bytes"] == pytest.approx(2 * 36_864 + 4 * 260 * 64, rel=0.1)  # two blocks and the head
    assert found["gigabytes_per_second"] == pytest.approx(found["weight_bytes"] * 100 / 1e9)
    monkeypatch.undo()
    assert "tokens/s" in run("bench", folder, "--new-tokens", 8, "--repeats", 1, "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize MODEL --format int5", "unknown format 'int5'"),
        ("quantize MODEL --method magic", "unknown method 'magic'"),
        ("quantize MODEL --format int4 --group-size 0", "group size"),
        ("quantize MODEL --skip nothing", "matches no layer"),
        ("quantize MODEL --config missing.yaml", "missing.yaml"),
        ("quantize MODEL --calibration missing.txt", "missing.txt: there is no such file"),
        ("quantize MODEL --device tpu7", "no device"),
        ("quantize MODEL --output text.txt/out", "text.txt"),
        ("quantize ./missing", "no folder ./missing"),
        ("quantize text.txt", "not a model folder"),
        ("inspect .", "no config.json"),
        ("perplexity MODEL --data missing.txt", "no such file"),
        ("perplexity MODEL --data text.txt --dtype int3", "unknown dtype"),
        ("generate MODEL caf\udce9", "not UTF-8"),
        ("generate MODEL Hi --max-new-tokens 5000", "the model has 1,024"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, tiny_folder, tmp_path, arguments, message):
    error = run(*(tiny_folder() if word == "MODEL" else word for word in arguments.split()), fails=True)
    assert message in error
    assert "\n" not in error
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (errors.HfHubHTTPError, "status 503"),
        (errors.LocalEntryNotFoundError, "cannot be reached"),
    ],
)
def test_trouble_with_the_hub_is_explained(run, monkeypatch, kind, message):
    def download(*args, **kwargs):
        response = SimpleNamespace(status_code=503, headers={}, request=None)
        raise kind("no", response=response) if issubclass(kind, errors.HfHubHTTPError) else kind("no")

    monkeypatch.setattr("quantkit.checkpoint.hub.snapshot_download", download)
    assert message in run("quantize", "someone/model", fails=True)


def test_offline_a_cached_model_need_not_have_its_card(run, monkeypatch, tiny_folder, tmp_path):
    def download(*args, **kwargs):
        raise errors.IncompleteSnapshotError("README.md is missing", str(tiny_folder()))

    monkeypatch.setattr("quantkit.checkpoint.hub.snapshot_download", download)
    run("quantize", "someone/model", "--method", "rtn", "--output", tmp_path / "out")
    assert (tmp_path / "out" / "config.json").is_file()
