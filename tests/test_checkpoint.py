"""A damaged checkpoint is refused by name, by from_pretrained and by `inspect` alike."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantkit
from quantkit import QuantKitError
from quantkit.checkpoint.contents import read_contents
from quantkit.checkpoint.manifest import Manifest
from quantkit.checkpoint.shards import Shards, weight_files

SHARD, LAYER = "model-00002-of-00003.safetensors", "model.layers.1.mlp.up_proj"
JUNK = [None, True, 0, -1, 1.5, 7, 2**40, 10**30, "", "x", [], [1], [0, 0], [2**29, 2**29], [[1], {}], {}, {"a": 1}]


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    rules = [{"layers": "mlp", "format": "int4", "zero_point": True, "group_size": 32}]
    recipe = quantkit.Recipe.from_dict({"method": "rtn", "rules": rules})
    return quantkit.quantize(tiny_folder(), recipe, tmp_path_factory.mktemp("original"), device="cpu").output


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def in_shard(change):
    def damage(folder):
        change(tensors := {key: tensor.clone() for key, tensor in load_file(folder / SHARD).items()})
        save_file(tensors, folder / SHARD)

    return damage


def in_config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def in_layers(change):
    return in_config(lambda config: change(config["quantization_config"]["layers"]))


def moved_outside(absolute):
    def damage(folder):
        outside = shutil.move(folder / SHARD, folder.parent / SHARD)
        index = folder / "model.safetensors.index.json"
        index.write_text(index.read_text().replace(SHARD, str(outside) if absolute else f"../{SHARD}"))

    return damage


DAMAGE = {
    "truncated": (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-9]), SHARD),
    "empty": (lambda folder: (folder / SHARD).write_bytes(b""), SHARD),
    "absent": (lambda folder: (folder / SHARD).unlink(), SHARD),
    "no scale": (in_shard(lambda t: t.pop(f"{LAYER}.weight_scale")), f"lacks the tensor {LAYER}.weight_scale"),
    "wrong shape": (in_shard(lambda t: t.update({f"{LAYER}.weight_packed": torch.zeros(3).int()})), "weight_packed is"),
    "wrong dtype": (in_shard(lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(128, 2).half()})), "is float16"),
    "newer": (in_config(lambda config: config["quantization_config"].update(version=99)), "version 99; upgrade"),
    "no version": (in_config(lambda config: config["quantization_config"].pop("version")), "format version"),
    "unknown format": (in_layers(lambda layers: layers[LAYER].update(format="int2")), f"{LAYER}: unknown format"),
    "unlisted layer": (in_layers(lambda layers: layers.pop(LAYER)), f"account for the tensor {LAYER}"),
    "unlisted zeros": (in_layers(lambda layers: layers[LAYER].update(zero_point=False)), "weight_zero_point"),
    "huge layer": (in_layers(lambda layers: layers[LAYER].update(shape=[2**20, 2**20])), f"{LAYER}.weight_packed"),
    "parent folder": (moved_outside(absolute=False), "outside"),
    "absolute path": (moved_outside(absolute=True), "outside"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, read_contents], ids=["load", "inspect"])
def test_damage_is_named(folder, kind, load):
    damage, message = DAMAGE[kind]
    damage(folder)
    with pytest.raises(ValueError, match=message):  # transformers refuses some of these itself
        load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_shard(lambda t: t.pop("model.layers.1.input_layernorm.weight")), "lacks the tensor .*input_layernorm"),
        (in_config(lambda config: config.update(vocab_size=2**40)), "stored as .260, 64."),
        (in_config(lambda config: config.update(intermediate_size=2**40)), "stored as .128, 64."),
        (in_config(lambda config: config.update(num_hidden_layers=3)), "lacks the tensor model.layers.2"),
        (in_config(lambda config: config.update(num_hidden_layers=1)), "no such layer"),
        (in_config(lambda config: config.update(num_hidden_layers=10**6)), "the limit is"),
    ],
)
def test_the_config_must_agree_with_the_tensors(folder, damage, message):
    damage(folder)
    with pytest.raises(QuantKitError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)


def test_any_junk_in_the_manifest_is_refused_or_changes_no_layout(original):
    headers, rng = Shards(weight_files(original)).headers, random.Random(0)
    text = json.dumps(json.loads((original / "config.json").read_text())["quantization_config"])
    before, refused = Manifest.from_dict(json.loads(text)), 0
    for _ in range(400):
        target = stored = json.loads(text)
        key = rng.choice(["layers"] * 9 + ["version"])
        while isinstance(target[key], dict) and rng.random() < 0.9:
            target, key = target[key], rng.choice(sorted(target[key]))
        target[key] = rng.choice(JUNK)
        try:
            (manifest := Manifest.from_dict(stored)).check(headers)
        except QuantKitError:
            refused += 1
        else:
            assert manifest.layers == before.layers
    assert 300 < refused < 400


def test_any_cut_of_a_shard_is_refused(folder):
    content = (folder / SHARD).read_bytes()
    for length in [1, 8, 9, *random.Random(0).sample(range(len(content)), 30)]:
        (folder / SHARD).write_bytes(content[:length])
        with pytest.raises(QuantKitError, match=SHARD):
            read_contents(folder)


def test_code_in_a_folder_runs_only_when_trusted(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    source, sign = shutil.copytree(tiny_folder(), tmp_path / "source"), tmp_path / "ran"
    (source / "own.py").write_text(
        f"import transformers\nopen({str(sign)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    in_config(lambda config: config.update(model_type="own", architectures=["Own"], auto_map=auto_map))(source)
    recipe = quantkit.Recipe.from_dict({"format": "int8", "method": "rtn"})
    with pytest.raises(QuantKitError, match="--trust-remote-code"):
        quantkit.quantize(source, recipe, tmp_path / "out")
    assert not sign.exists()

    summary = quantkit.quantize(source, recipe, tmp_path / "out", trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(summary.output, trust_remote_code=True)
    assert (type(model).__name__, summary.loader) == ("Own", "AutoModelForCausalLM")
    assert isinstance(model.model.layers[0].mlp.up_proj, quantkit.QuantLinear)
