import pytest
import torch

from quantkit.errors import QuantKitError
from quantkit.formats import FORMATS, QuantWeight, get_format
from quantkit.formats.packing import pack_bits, unpack_bits

VARIANTS = [get_format(name) for name in FORMATS] + [
    get_format("int4", group_size=32, zero_point=True),
    get_format("int4", group_size=None, scale_dtype="float16"),
    get_format("int8", group_size=64, zero_point=True),
]
every_format = pytest.mark.parametrize("format", VARIANTS, ids=repr)


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_mse(got, want):
    return ((got - want).square().sum() / want.square().sum()).item()


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_every_code_packs_at_every_position(bits):
    codes = torch.eye(16, dtype=torch.uint8).repeat(2**bits, 1) * torch.arange(2**bits).repeat_interleave(16)[:, None]
    packed = pack_bits(codes.to(torch.uint8), bits)
    for row, data in zip(codes.tolist(), packed.tolist(), strict=True):
        assert int.from_bytes(data, "little") == sum(code << bits * i for i, code in enumerate(row))
    assert unpack_bits(packed, bits).tolist() == codes.tolist()


def test_lut3_bytes_mean_what_the_definition_says():
    weight = get_format("lut3").quantize(gaussian(16, 128) * torch.logspace(-3, 1, 16)[:, None])
    tensors, dense = weight.pack(), weight.dequantize()
    for n in range(16):
        for k in range(128):
            tile = n // 8, k // 64
            index = int.from_bytes(tensors["weight_packed"][tile].tolist(), "little") >> 3 * (n % 8 * 64 + k % 64) & 7
            scale = tensors["weight_scale"][tile][n % 8 * 2 + k % 64 // 32].item()
            assert dense[n, k].item() == tensors["weight_codebook"][tile].float()[index].item() * 2.0 ** (scale - 127)
    assert (tensors["weight_codebook"].float().diff() >= 0).all()


@pytest.mark.parametrize(
    ("name", "bits", "error"), [("lut3", 3.375, 0.0325), ("int4", 4.125, 0.0097), ("int8", 8.016, 7e-5)]
)
def test_size_and_error_on_a_gaussian(name, bits, error):
    weight, format = gaussian(1024, 1024), get_format(name)
    assert format.nbytes(weight.shape) * 8 / weight.numel() == pytest.approx(bits, abs=1e-3)
    assert relative_mse(format.quantize(weight).dequantize(), weight) <= error


@every_format
@pytest.mark.parametrize("shape", [(64, 576), (1, 33), (7, 100), (48, 128), (9, 1)], ids=str)
def test_any_shape_survives_packing(format, shape):
    weight, format = gaussian(*shape), format.for_shape(shape)
    fitted = format.quantize(weight)
    tensors = fitted.pack()
    assert {k: (t.shape, t.dtype) for k, t in tensors.items()} == {
        k: (t.shape, t.dtype) for k, t in format.empty(shape).items()
    }
    assert torch.equal(QuantWeight.unpack(format, tensors, shape).dequantize(), fitted.dequantize())
    assert relative_mse(fitted.dequantize(), weight) < 0.04


@every_format
@pytest.mark.parametrize(
    "weight",
    [
        torch.full((8, 128), 0.3),
        gaussian(8, 128).abs() + 1,
        -gaussian(8, 128).abs(),
        gaussian(8, 128) * 1e4,
        gaussian(8, 128) * 1e-6,
    ],
    ids=["constant", "positive", "negative", "huge", "tiny"],
)
def test_odd_groups_stay_close(format, weight):
    assert relative_mse(format.quantize(weight).dequantize(), weight) < 0.04


@every_format
def test_zeros_stay_zeros(format):
    weight = gaussian(16, 256)
    weight[3], weight[8:] = 0, 0
    dense = format.quantize(weight).dequantize()
    assert not dense[weight == 0].any()
    assert relative_mse(dense, weight) < 0.05


@every_format
def test_a_grid_of_some_columns_rounds_them_the_same(format):
    weight = gaussian(20, 200)
    fitted, columns = format.quantize(weight), torch.tensor([199, 0, 64, 63, 130])
    assert torch.equal(fitted.grid.columns(columns).round(weight[:, columns]), fitted.dequantize()[:, columns])


@pytest.mark.parametrize("name", ["lut3", "int4"])
def test_importance_moves_the_error_to_where_it_matters_less(name):
    weight, importance, format = gaussian(64, 256), (gaussian(256, seed=1) * 2).exp(), get_format(name)
    blind, weighted = (
        (format.quantize(weight, h).dequantize() - weight).square() * importance for h in (None, importance)
    )
    assert weighted.sum() < 0.8 * blind.sum()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_must_be_finite(value):
    with pytest.raises(QuantKitError, match="NaN or infinite"):
        get_format("lut3").quantize(gaussian(8, 64).index_fill(1, torch.tensor(5), value))


@pytest.mark.parametrize(("width", "group"), [(4096, 128), (576, 64), (160, 32), (100, None), (1000, 128)])
def test_groups_adapt_to_the_width(width, group):
    assert get_format("int4").for_shape((8, width)).group_size == group


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"format": "int5"}, "unknown format"),
        ({"format": "lut3", "group_size": 64}, "no option group_size"),
        *(({"format": "int4", "group_size": size}, "power of two") for size in (0, -128, 100, "64", True)),
    ],
)
def test_bad_options_are_refused(spec, message):
    with pytest.raises(QuantKitError, match=message):
        get_format(**spec)


@every_format
def test_a_spec_rebuilds_its_format(format):
    assert get_format(**format.spec()) == format
