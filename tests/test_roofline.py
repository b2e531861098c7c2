import json

import pytest
import torch

from quantkit.cli import main
from quantkit.evaluate.roofline import Card, Matmul, Roofline, matmuls_of
from quantkit.evaluate.timing import steady

LAYER = [Matmul((8192, 8192))]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, capsys.readouterr().out


@pytest.mark.parametrize(
    ("format", "figures"),
    [
        ("bf16", [134, 86.3, 40.1, 441]),
        ("int8", [67.1, 43.2, 20, 441]),
        ("int4", [34.6, 22.3, 10.3, 441]),
        ("w8a8", [67.1, 43.2, 20, 220]),
    ],
)
def test_megabytes_and_microseconds_of_a_square_layer(format, figures):
    a100, h100 = (Roofline.of(LAYER, format, Card.named(name)) for name in ("A100", "h100"))
    found = a100.nbytes / 1e6, a100.predict(1), h100.predict(1), a100.predict(1024)
    assert [float(f"{figure:.3g}") for figure in found] == figures


def test_the_turning_point_follows_bytes_and_the_cards_arithmetic():
    points = {name: Roofline.of(LAYER, name, Card.named("A100")).turning_point for name in ("bf16", "w8a8", "fp8")}
    assert {name: round(point) for name, point in points.items()} == {"bf16": 201, "w8a8": 201, "fp8": 100}


def test_a_token_reads_only_its_experts(tiny_folder):
    folder = tiny_folder("mixtral", num_local_experts=8, num_experts_per_tok=2)
    line, attention, expert = (
        Roofline.of(matmuls_of(str(folder)), "bf16", Card.named("H200")),
        3 * 64 * 64,
        3 * 64 * 128,
    )
    assert line.nbytes == 2 * 2 * (attention + 8 * expert)
    assert line.predict(1) == pytest.approx(2 * 2 * (attention + 2 * expert) / 4800e3)


def test_the_command_prints_a_table_and_draws_it(capsys, tmp_path):
    code, out = run(
        capsys,
        "roofline",
        "8192x8192",
        "--card",
        "a100",
        "--formats",
        "BF16",
        "int4,lut3",
        "--plot",
        tmp_path / "p.PNG",
    )
    assert code == 0
    assert out.splitlines()[4].split() == "bf16 134.2 MB 86.3 86.3 86.3 110 441 201 tokens".split()  # noqa: SIM905
    assert [line.split()[0] for line in out.splitlines()[5:]] == ["int4", "lut3"]
    assert (tmp_path / "p.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_model_is_the_sum_of_its_layers(capsys, tiny_folder):
    _, out = run(
        capsys, "roofline", tiny_folder(), "--card", "H100", "--formats", "int4", "--group-size", "32", "--json"
    )
    assert json.loads(out)["formats"]["int4"]["bytes"] == 2 * (3 * 64 * 64 + 3 * 64 * 128) * 4.5 / 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["64x64", "--card", "B7"], "unknown card"),
        (["0x64", "--card", "A100"], "sides must be"),
        (["64x64", "--card", "A100", "--tokens", "1,-2"], "whole numbers"),
        (["64x64", "--card", "A100", "--formats", "int5"], "unknown format"),
        (["64x64", "--card", "A100", "--plot", "plot.doc"], "must end in"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    code, out = run(capsys, "roofline", *arguments)
    assert message in code and not out


@pytest.mark.gpu
def test_measuring_puts_a_time_beside_each_prediction(capsys):
    _, out = run(capsys, "roofline", "1024x1024", "--formats", "bf16,lut3", "--tokens", "1,64", "--measure", "--json")
    report = json.loads(out)
    assert report["card"] in torch.cuda.get_device_name()
    assert all(entry["measured_us"].keys() == {"1", "64"} for entry in report["formats"].values())


def test_a_drop_of_the_clock_between_two_rivals_leaves_their_ratio():
    times = torch.tensor([100.0, 50.0]).repeat(11)
    times[11:] *= 1.2  # in the middle round, after the first rival
    first, second = steady(times.view(11, 2))
    assert first / second == pytest.approx(2)
