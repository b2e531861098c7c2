from pathlib import Path

import pytest

from quantkit import QuantKitError, Recipe
from quantkit.formats import get_format
from quantkit.hf.layers import find_layers

RECIPE = """\
# Größer: eight bits at the end.
format: int4
group_size: 32
skip: [layers.0.mlp]
rules:
  - layers: down_proj
    format: int8
"""


@pytest.fixture(scope="module")
def plan(tiny_model):
    model = tiny_model("qwen2_moe", num_hidden_layers=12, num_experts=4, moe_intermediate_size=32)
    return lambda **settings: Recipe.from_dict(settings).resolve(find_layers(model), dict(model.named_modules()))


def skipped(plan):
    return {name for name, reason in plan.dense.items() if reason == "skipped"}


def test_a_glob_matches_whole_parts_of_a_name(plan):
    assert {name.split(".")[2] for name in skipped(plan(skip="layers.1"))} == {"1"}
    assert {name.split(".")[2] for name in skipped(plan(skip="layers.1*"))} == {"1", "10", "11"}
    assert skipped(plan(skip=["mlp.gate", "lm_head"])) == set()  # both are dense anyway, and gate_proj is not meant
    assert skipped(plan(skip="model.layers.3.self_attn.[qk]_proj")) == {
        "model.layers.3.self_attn.q_proj",
        "model.layers.3.self_attn.k_proj",
    }


def test_skip_comes_first_and_then_the_first_rule_that_matches(plan):
    rules = [{"layers": ["layers.0"], "format": "dense"}, {"layers": "self_attn", "format": "int8"}]
    resolved = plan(format="int4", skip="o_proj", rules=[*rules, {"layers": "*_proj", "format": "lut3"}])
    assert resolved.dense["model.layers.0.self_attn.q_proj"] == resolved.dense["model.layers.1.self_attn.o_proj"]
    assert resolved.formats["model.layers.1.self_attn.q_proj"].name == "int8"
    assert resolved.formats["model.layers.1.mlp.experts.down_proj"].name == "lut3"


def test_no_rule_reaches_the_head_or_a_router(plan):
    resolved = plan(rules=[{"layers": "*", "format": "int8"}])
    assert {"lm_head", "model.layers.0.mlp.shared_expert_gate"} <= resolved.dense.keys()
    assert plan(head="int8").formats["lm_head"].name == "int8"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": "q_prj"}, "'q_prj' matches no layer; did you mean 'q_proj'"),
        ({"skip": "*"}, "no layer is left"),
        ({"skip": ""}, "named by text"),
        ({"rules": [{"layers": "lm_head", "format": "int8"}]}, "'lm_head' matches no layer"),
        ({"rules": [{"layers": "q_proj"}]}, "needs `layers` and `format`"),
        ({"rules": [{"layers": "q_proj", "format": "int4", "bots": 1}]}, "unknown recipe key 'bots'"),
        ({"groupsize": 64}, "did you mean 'group_size'"),
        ({"format": "int5"}, "unknown format 'int5'"),
        ({"format": "dense"}, "cannot be dense"),
        ({"format": "lut3", "group_size": 64}, "lut3 has no option group_size"),
        ({"format": "int4", "group_size": 0}, "group size"),
        ({"format": "int4", "group_size": -64}, "group size"),
        ({"effort": "extreme"}, "unknown effort"),
        ({"calibration_tokens": 0}, "calibration_tokens must be"),
        ({"calibration_tokens": 10**12}, "calibration_tokens must be"),
        ({"seed": "x"}, "seed must be"),
    ],
)
def test_mistakes_are_named(plan, settings, message):
    with pytest.raises(QuantKitError, match=message):
        plan(**settings)


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode(),
        RECIPE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        RECIPE.replace("int", "INT").encode("utf-16"),
        b'{\n\t"format": "int4", "group_size": 32,\n\t"skip": "layers.0.mlp",\n'
        b'\t"rules": [{"layers": "down_proj", "format": "int8"}]}',
    ],
    ids=["plain", "windows", "utf-16", "json with tabs"],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "ma recette é.YAML").write_bytes(content)
    recipe = Recipe.from_file(path)
    assert recipe.format == get_format("int4", group_size=32)
    assert recipe.skip == ("layers.0.mlp",)
    assert [(rule.layers, rule.format.name) for rule in recipe.rules] == [("down_proj", "int8")]
    assert Recipe.from_dict(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "key: value"),
        ("format: int4\nformat: int8", "line 2 gives format a second time"),
        ("skip: *.q_proj", "quote"),
        ("format: !!python/object/apply:os.getcwd []", "constructor"),
        ("a: &a [1]\nskip: [*a, *a]", "alias"),
        ("#" * 2**21, "at most"),
        ("seed: 2024-13-45", "month"),
        ("seed: 1\nformat:\N{NO-BREAK SPACE}int4\neffort: fast", "line 2 has a no-break space"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (path := tmp_path / "recipe.yaml").write_text(content, encoding="utf-8")
    with pytest.raises(QuantKitError, match=f"recipe.yaml: .*{message}"):
        Recipe.from_file(path)


def test_a_folder_of_text_beside_the_recipe_is_not_taken_for_a_name_on_the_hub(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "recipe.yaml").write_text("calibration: corpus")
    assert Recipe.from_file(tmp_path / "recipe.yaml").calibration == str(tmp_path / "corpus")


def test_options_override_a_file_and_its_paths_are_relative_to_it(tmp_path):
    (tmp_path / "text.txt").write_text("words")
    (path := tmp_path / "recipe.yaml").write_text(RECIPE + "calibration: text.txt")
    recipe = Recipe.from_file(path, format="lut3", skip=["q_proj"])
    assert (recipe.format.name, recipe.skip) == ("lut3", ("layers.0.mlp", "q_proj"))
    assert Path(recipe.calibration).read_text() == "words"
    assert recipe.to_record()["calibration"] == "text.txt"


@pytest.mark.parametrize(
    ("source", "recorded"),
    [("~/secret/a.txt", "a.txt"), ("~/secret::test", "secret::test"), ("org/c4:en", "org/c4:en")],
)
def test_a_checkpoints_record_has_no_local_path(tmp_path, monkeypatch, source, recorded):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret" / "a.txt").touch()
    assert Recipe.from_dict({"calibration": source}).to_record()["calibration"] == recorded


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "configs").iterdir()), ids=lambda path: path.name)
def test_the_shipped_recipes_fit_a_llama(tiny_model, path):
    model = tiny_model()
    assert Recipe.from_file(path).resolve(find_layers(model), dict(model.named_modules())).formats
