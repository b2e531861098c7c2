"""`--bits`: formats chosen by measured sensitivity."""

import itertools
import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit import QuantKitConfig, QuantKitError, Recipe
from quantkit.algorithms import budget
from quantkit.algorithms.budget import Item, choose
from quantkit.evaluate.quality import score

FAST = {"effort": "fast", "method": "rtn"}


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setitem(budget.TOKENS, "fast", 256)


@pytest.fixture(scope="module")
def lopsided(tiny_model, tokenizer, tmp_path_factory):
    """Of three blocks, the middle one's MLP has by far the most say."""
    model, folder = tiny_model(num_hidden_layers=3), tmp_path_factory.mktemp("lopsided")
    model.model.layers[1].mlp.down_proj.weight.data *= 30
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def formats_of(folder):
    layers = json.loads((folder / "config.json").read_text())["quantization_config"]["layers"]
    return {name.removeprefix("model.layers."): layer["format"] for name, layer in layers.items()}


def test_the_choice_fits_and_is_the_best():
    rng = random.Random(0)
    for _ in range(8):
        sizes, weights = [rng.choice([1, 2, 3]) for _ in range(7)], [rng.lognormvariate(0, 1) for _ in range(7)]
        items = [
            Item([], [27 * s, 33 * s, 64 * s], [w, 0.3 * w, 0.002 * w]) for s, w in zip(sizes, weights, strict=True)
        ]
        limit = rng.uniform(27, 64) * sum(sizes)

        def total(field, picks, items=items):
            return sum(getattr(item, field)[pick] for item, pick in zip(items, picks, strict=True))

        best = min(total("costs", p) for p in itertools.product(range(3), repeat=7) if total("sizes", p) <= limit)
        assert total("sizes", choose(items, limit)) <= limit
        assert total("costs", choose(items, limit)) == pytest.approx(best)


def test_bits_go_where_they_matter_and_beat_a_choice_by_position(lopsided, quantized, tmp_path):
    summary = quantkit.quantize(lopsided, Recipe.from_dict(FAST | {"bits": 3.7}), tmp_path / "measured", device="cpu")
    assert 3.6 < summary.manifest.bits <= 3.7
    formats = formats_of(summary.output)
    assert formats["1.mlp.gate_proj"] == formats["1.mlp.up_proj"] == formats["1.mlp.down_proj"] == "int4"
    assert all(len({formats[f"{block}.self_attn.{x}_proj"] for x in "qkv"}) == 1 for block in range(3))

    tokens = [torch.randint(256, (4, 64), generator=torch.Generator().manual_seed(0))]
    rivals = [quantized(lopsided, f"by-{i}", rules=[{"layers": f"layers.{i}", "format": "int4"}]) for i in (0, 2)]
    original, *models = map(AutoModelForCausalLM.from_pretrained, (lopsided, summary.output, *rivals))
    measured, *by_position = (score(model, tokens, original).kl for model in models)
    assert measured < 0.6 * min(by_position)


def test_rules_and_the_head_stay_fixed_and_count_towards_the_size(tiny_folder, tmp_path):
    settings = {"bits": 5.2, "head": "int8", "rules": [{"layers": "o_proj", "format": "nf4"}], "upgrades": "mxfp8"}
    recipe = Recipe.from_dict(settings | {"effort": "fast", "calibration_tokens": 128})
    assert Recipe.from_dict(recipe.to_dict()) == recipe
    summary = quantkit.quantize(tiny_folder("mixtral", num_local_experts=2), recipe, tmp_path / "out", device="cpu")
    formats = formats_of(summary.output)
    assert (formats["lm_head"], formats["0.self_attn.o_proj"]) == ("int8", "nf4")
    assert set(formats.values()) == {"int8", "nf4", "lut3", "mxfp8"}
    assert 4.6 < summary.manifest.bits <= 5.2


def test_a_resumed_run_keeps_its_choice(lopsided, tmp_path, monkeypatch):
    def interrupt(progress):
        if progress.done == 1:
            raise KeyboardInterrupt

    recipe = Recipe.from_dict(FAST | {"bits": 3.7})
    with pytest.raises(KeyboardInterrupt):
        quantkit.quantize(lopsided, recipe, tmp_path / "out", device="cpu", progress=interrupt)
    monkeypatch.setattr(budget, "allocate", None)
    assert (
        formats_of(quantkit.quantize(lopsided, recipe, tmp_path / "out", device="cpu").output)["1.mlp.up_proj"]
        == "int4"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3}, "at least 3.375"),
        ({"bits": 3.8, "head": "int8"}, r"at least 4\."),
        *(({"bits": bits}, "must be a number") for bits in ("many", float("nan"), 0, True)),
    ],
)
def test_an_impossible_budget_is_refused(tiny_folder, quantized, settings, message):
    with pytest.raises(QuantKitError, match=message):
        quantized(tiny_folder(), **settings)


def test_quantising_while_loading_cannot_measure():
    with pytest.raises(QuantKitError, match="uses no data"):
        QuantKitConfig(bits=3.8)
