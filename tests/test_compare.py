import json

import pytest
from test_roofline import run


@pytest.fixture
def scoring(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 8)
    return ["--data", tmp_path / "text.txt", "--context", 64, "--windows", 3, "--device", "cpu"]


def test_each_row_is_what_the_other_commands_say_of_that_checkpoint(capsys, tiny_folder, scoring, tmp_path):
    (tmp_path / "mine.yaml").write_text("format: int4\ngroup_size: 32\n")
    formats = ["--formats", "LUT3", f"{tmp_path / 'mine.yaml'},int8"]
    options = ["--method", "rtn", "--output", tmp_path / "kept", "--plot", tmp_path / "kl.svg", "--json"]
    _, out = run(capsys, "compare", tiny_folder(), *formats, *scoring, *options)
    rows = {row["name"]: row for row in json.loads(out)["results"]}
    assert [(name, round(row["bits"], 3)) for name, row in rows.items()][:3] == [
        ("original", 32),
        ("lut3", 3.375),
        ("mine", 4.5),
    ]
    assert rows["lut3"]["kl"] > rows["mine"]["kl"] > rows["int8"]["kl"] > rows["original"]["kl"] == 0

    kept = tmp_path / "kept" / "llama-lut3"
    scored = json.loads(run(capsys, "perplexity", kept, "--reference", tiny_folder(), *scoring, "--json")[1])
    assert (scored["kl"], scored["perplexity"]) == (rows["lut3"]["kl"], rows["lut3"]["perplexity"])
    assert scored["reference_perplexity"] == rows["original"]["perplexity"]
    assert json.loads(run(capsys, "inspect", kept, "--json")[1])["bytes"] == rows["lut3"]["bytes"]
    assert "<svg" in (tmp_path / "kl.svg").read_text()
    assert "llama-lut3 exists; remove it" in run(capsys, "compare", tiny_folder(), *formats, *scoring, *options)[0]


def test_the_table_has_a_row_a_format_and_nothing_is_left_behind(capsys, tiny_folder, scoring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, out = run(capsys, "compare", tiny_folder(), "--formats", "mxfp4", "--method", "rtn", *scoring)
    assert [line.split()[:2] for line in out.splitlines()] == [
        ["Format", "Bits"],
        ["original", "32.000"],
        ["mxfp4", "4.250"],
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--formats", "lut3", "int5"], "unknown format"),
        (["--formats", "lut3,LUT3"], "twice"),
        (["--plot", "missing/kl.png"], "folder that exists"),
        (["--calibration", "missing.txt"], "missing.txt"),
    ],
)
def test_mistakes_are_found_before_any_work(capsys, tiny_folder, scoring, monkeypatch, arguments, message):
    monkeypatch.delattr("quantkit.hf.load.load_model")
    code, _ = run(capsys, "compare", tiny_folder(), *scoring, *arguments)
    assert message in code
