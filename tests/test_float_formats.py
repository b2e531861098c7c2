"""The formats made of small floats, and rounded activations, against bytes worked by hand and other decoders."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_formats import gaussian, relative_mse
from transformers import AutoModelForCausalLM

from quantkit import QuantKitConfig, QuantKitError, QuantLinear, Recipe
from quantkit.cli import main
from quantkit.formats import Grid, QuantWeight, get_format
from quantkit.formats.activations import round_mxfp8
from quantkit.formats.elements import E2M1, E4M3
from quantkit.formats.lut3 import codebook_lines

BYTES = torch.arange(256, dtype=torch.uint8)
FP8 = torch.float8_e4m3fn


def raw(*values, dtype=torch.uint8):
    return torch.tensor([values], dtype=torch.uint8).view(dtype)


def decode(name, width, **tensors):
    tensors = {f"weight_{key}": tensor for key, tensor in tensors.items()}
    weight = QuantWeight.unpack(get_format(name), tensors, (len(tensors["weight_packed"]), width))
    for key, tensor in weight.pack().items():
        assert torch.equal(tensor.view(torch.uint8), tensors[key].view(torch.uint8))
    return weight.dequantize()


def test_rounding_to_e4m3_in_float32_agrees_with_the_cast():
    every_half = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()  # with each tie
    x = torch.cat([every_half, -every_half, gaussian(1000)])
    assert torch.equal(E4M3.round_(x.clone()), x.clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize(
    ("name", "tensors", "values"),
    [
        # Nibbles 1, 2, 7, F, 8, D under 2**2.
        ("mxfp4", {"packed": raw(0x21, 0xF7, 0xD8), "scale": raw(129)}, [2, 4, 24, -24, 0, -12]),
        # 0x3C is 1.5, and the matrix's scale divides it by 4.
        ("nvfp4", {"packed": raw(0x43, 0x9E), "scale": raw(0x3C, dtype=FP8), "global_scale": torch.tensor([4.0])},
         [0.5625, 0.75, -1.5, -0.1875]),
        # 1, -448, the least subnormal and 1.625, under 2**-1.
        ("mxfp8", {"packed": raw(0x38, 0xFE, 0x01, 0x3D, dtype=FP8), "scale": raw(126)}, [0.5, -224, 2**-10, 0.8125]),
        # The scales are the bfloat16 values 3, -2 and 0.5.
        ("fp8", {"packed": raw(0x40, 0xB0, dtype=FP8), "scale": raw(0x40, 0x40, dtype=torch.bfloat16)}, [6, -1.5]),
        ("nf4", {"packed": raw(0xF0, 0x07), "scale": raw(0x00, 0xC0, dtype=torch.bfloat16)}, [2, -2, 0, 2]),
        ("w8a8", {"packed": raw(0x80, 0xFF, 0x7F, dtype=torch.int8), "scale": raw(0, 0x3F, dtype=torch.bfloat16)},
         [-64, -0.5, 63.5]),
    ],
)  # fmt: skip
def test_bytes_worked_by_hand(name, tensors, values):
    assert decode(name, len(values), **tensors).tolist() == [values]


def test_ranks_ascend_and_every_bit_pattern_has_one():
    for element in (E2M1, E4M3):
        ranks = BYTES[: 2**element.bits]
        assert list(element.values) == sorted(element.values)
        assert torch.equal(element.to_ranks(element.to_bits(ranks)), ranks)
    values, want = E4M3.levels("cpu")[E4M3.to_ranks(BYTES).long()], BYTES.view(FP8).float()
    assert torch.equal(values.isfinite(), want.isfinite())
    assert torch.equal(values[want.isfinite()].view(torch.int32), want[want.isfinite()].view(torch.int32))


@pytest.mark.parametrize(("name", "preset"), [("mxfp4", "MXFP4A16"), ("mxfp8", "MXFP8A16"), ("nvfp4", "NVFP4A16")])
def test_every_code_under_every_scale_byte_decodes_as_in_compressed_tensors(name, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    format = get_format(name)
    width = 256 * 8 // format.element.bits
    ours = {  # row r has scale byte r and all 256 code bytes
        "packed": BYTES.repeat(256, 1).view(format.packed_dtype),
        "scale": BYTES[:, None].repeat(1, width // format.block).view(format.scale_type),
    } | ({"global_scale": torch.tensor([8.0])} if name == "nvfp4" else {})
    theirs = {"weight" if t.dtype == FP8 and key == "packed" else f"weight_{key}": t for key, t in ours.items()}
    compressor = BaseCompressor.get_value_from_registry(format.scheme()[0])
    want = compressor.decompress(theirs, preset_name_to_scheme(preset, ["Linear"]))["weight"]
    got = decode(name, width, **ours).to(want.dtype)
    assert torch.equal(got.isfinite(), want.isfinite()) and want.isfinite().float().mean() > 0.95
    assert torch.equal(got[want.isfinite()], want[want.isfinite()])


def test_every_nf4_code_under_every_scale_decodes_as_in_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    scale = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    scale = scale[scale.isfinite()][:, None]
    packed = (BYTES[:32] * 34 + 16).repeat(len(scale), 1)  # the nibbles 0, 1, 2, ...
    packed[:, 16:] = packed[:, :16] << 4 | packed[:, :16] >> 4
    state = bnb.QuantState(
        scale.float().flatten(), (len(scale), 64), blocksize=64, quant_type="nf4", dtype=torch.float32
    )
    want = bnb.dequantize_4bit((packed << 4 | packed >> 4).view(-1, 1), state)  # its first code is the high nibble
    got = decode("nf4", 64, packed=packed, scale=scale)
    assert len(got[-1].unique()) == 16
    assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("name", "bits", "error"),
    [
        ("mxfp8", 8.25, 7.2e-4),
        ("mxfp4", 4.25, 0.0127),
        ("nvfp4", 4.5, 0.0069),
        ("nf4", 4.25, 0.0075),
        ("fp8", 8.016, 7e-4),
    ],
)
def test_size_and_error_on_a_gaussian(name, bits, error):
    weight, format = gaussian(128, 1024), get_format(name)
    assert format.nbytes(weight.shape) * 8 / weight.numel() == pytest.approx(bits, abs=1e-3)
    assert relative_mse(format.quantize(weight).dequantize(), weight) <= error


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "nf4", "fp8"])
def test_the_search_sees_the_true_error(name):
    weight, importance = gaussian(9, 100) * gaussian(9, 100, seed=1).mul(3).exp(), gaussian(100, seed=2).abs()
    grid = get_format(name).quantize(weight.index_fill(0, torch.tensor(3), 0)).grid
    torch.testing.assert_close(
        grid.error(3 * weight, importance), Grid.error(grid, 3 * weight, importance), atol=0, rtol=1e-3
    )


def test_ordinary_matrices_share_nvfp4s_scale():
    scales = {get_format("nvfp4").fit(gaussian(8, 64) * size)["global_scale"].item() for size in (0.01, 0.1, 2)}
    assert scales == {256}


def test_w8a8_has_no_groups():
    with pytest.raises(QuantKitError, match="one scale a row"):
        get_format("w8a8", group_size=64)


def test_a_line_holds_the_codebooks_of_64_rows_by_128_columns():
    books = get_format("lut3").fit(gaussian(136, 320))["codebook"].view(torch.uint8)
    lines = codebook_lines(books.view(FP8))
    assert lines.shape == (3, 3, 128)
    for row in range(24):
        for column in range(6):
            start = 8 * (row % 8 * 2 + column % 2)
            want = books[row, column].tolist() if row < 17 and column < 5 else [0] * 8
            assert lines[row // 8, column // 2, start : start + 8].tolist() == want


def mxfp8_by_the_book(row):
    """In Python's own floats: the least power of two that brings a block within 448, then ties to even."""
    out = []
    for start in range(0, len(row), 32):
        block = row[start : start + 32]
        scale = next(2.0**e for e in range(-127, 128) if max(map(abs, block)) <= 448 * 2.0**e)
        steps = [scale * 2.0 ** (max(math.frexp(value / scale)[1] - 1, -6) - 3) for value in block]
        out += [round(value / step) * step for value, step in zip(block, steps, strict=True)]
    return out


def test_mxfp8_activations_follow_the_definition():
    x = gaussian(12, 100) * torch.logspace(-8, 8, 12)[:, None] * gaussian(12, 100, seed=1).mul(2).exp()
    x[0], x[1, :4], x[1, 32] = 0, torch.tensor([448, 17, 19, 2**-10]), 448.0001
    assert round_mxfp8(x).tolist() == [mxfp8_by_the_book(row) for row in x.tolist()]


@pytest.mark.parametrize("way", ["command", "recipe", "on load"])
def test_lut3_multiplies_mxfp8_activations_when_asked(tiny_folder, tmp_path, way):
    output, recipe = tmp_path / "out", tmp_path / "rubin.yaml"
    recipe.write_text("format: lut3\nactivations: MXFP8\n")
    if way == "on load":
        config = QuantKitConfig("lut3", activations="mxfp8")
        model = AutoModelForCausalLM.from_pretrained(tiny_folder(), quantization_config=config)
    else:
        options = ["--activations", "mxfp8"] if way == "command" else ["--config", str(recipe)]
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(tiny_folder()), "--method", "rtn", "--output", str(output), *options])
        model = AutoModelForCausalLM.from_pretrained(output)
    layer, x = model.model.layers[0].mlp.down_proj, gaussian(5, 128)
    want = F.linear(torch.tensor([mxfp8_by_the_book(row) for row in x.tolist()]), layer.dequantize())
    assert relative_mse(F.linear(x, layer.dequantize()), want) > 1e-4
    for form in (layer.prepare, layer.restore):
        assert relative_mse(form()(x), want) < 1e-10


@pytest.mark.parametrize(("name", "top", "dtype"), [("w8a8", 127, torch.int8), ("fp8", 448, FP8)])
def test_narrow_formats_round_each_token(name, top, dtype):
    layer, x = (
        QuantLinear.from_linear(torch.nn.Linear(96, 20), name),
        gaussian(4, 96) * torch.logspace(-3, 3, 4)[:, None],
    )
    scale = x.abs().amax(1, keepdim=True) / top
    rounded = (x / scale).to(dtype).float() if dtype == FP8 else (x / scale).round()
    assert relative_mse(layer(x), F.linear(rounded * scale, layer.dequantize(), layer.bias)) < 1e-10
    assert Recipe.from_dict({"format": name, "activations": "None"}).format.activations is None
