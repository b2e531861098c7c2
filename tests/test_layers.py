"""QuantLinear and QuantExperts on a CPU, with the shapes and inputs that trip quantisers."""

import random

import pytest
import torch
import torch.nn.functional as F

from quantkit import QuantLinear
from quantkit.formats import FORMATS, QuantWeight, get_format
from quantkit.formats.slicing import cut, granule
from quantkit.nn import QuantExperts

WEIGHT_ONLY = [name for name in FORMATS if not get_format(name).activations]


def make(format, k=100, n=48, dtype=torch.float32):
    torch.manual_seed(0)
    return QuantLinear.from_linear(dense := torch.nn.Linear(k, n, dtype=dtype), format), dense


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    assert (found.float() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@pytest.mark.parametrize(("k", "n"), [(576, 64), (64, 1), (33, 7), (100, 48), (64, 129)])
def test_any_shape_is_right_and_its_true_size_is_known(format, k, n):
    (layer, dense), x = make(format, k, n), torch.randn(3, k)
    assert_near(layer.dequantize(), dense.weight, 0.2)
    assert_near(layer(x), F.linear(x, layer.dequantize(), dense.bias), 1e-5)
    assert layer.format.nbytes(layer.shape) == sum(t.nbytes for key, t in layer.state_dict().items() if key != "bias")


@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_inputs_of_any_layout_act_as_in_linear(format):
    layer, dense = make(format)
    shapes = [(3, 5, 100), (0, 100), (2, 0, 100), (100,)]
    strided = [torch.randn(100, 6).T, torch.randn(6, 200)[:, ::2], torch.randn(100).expand(4, 100)]
    for x in [*map(torch.randn, shapes), *strided]:
        assert_near(layer(x), F.linear(x, layer.dequantize(), dense.bias), 1e-5)
    with pytest.raises(RuntimeError, match="width 100"):
        layer(torch.randn(2, 99))


@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_large_inputs_stay_finite_and_calls_repeat_exactly(format):
    layer, dense = make(format, dtype=torch.bfloat16)
    x = torch.randn(2, 100).index_fill(1, torch.tensor([3]), 1e5).bfloat16()
    assert_near(first := layer(x), F.linear(x.float(), layer.quantized().dequantize(), dense.bias.float()), 1e-2)
    assert all(torch.equal(layer(x), first) for _ in range(20))


@pytest.mark.parametrize(
    "format", [*map(get_format, FORMATS), get_format("int4", zero_point=True, group_size=32)], ids=str
)
def test_a_cut_of_a_packed_weight_is_that_part_of_the_weight(format):
    rng, (rows, columns) = random.Random(0), granule(format)
    torch.manual_seed(0)
    weight = format.quantize(torch.randn(43, 300))
    for _ in range(10):
        top, left = rng.randrange(0, 43, rows), rng.randrange(0, 300, columns)
        shape = min(43 - top, rows * rng.randint(1, 4)), min(300 - left, columns * rng.randint(1, 4))
        part = QuantWeight.unpack(format, cut(format, weight.pack(), (top, left), shape), shape)
        assert torch.equal(part.dequantize(), weight.dequantize()[top : top + shape[0], left : left + shape[1]])


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_experts_multiply_each_token_by_its_own(format, tokens):
    torch.manual_seed(0)
    weights, chosen = torch.randn(5, 21, 100), torch.randint(5, (tokens, 2))
    layer = QuantExperts.from_dense(weights, get_format(format))
    assert_near(layer.dequantize(), weights, 0.2)
    shared, own = torch.randn(tokens, 100), torch.randn(tokens, 2, 100)
    assert_near(layer(shared, chosen), torch.einsum("tk,tcnk->tcn", shared, layer.dequantize()[chosen]), 1e-5)
    assert_near(layer(own, chosen), torch.einsum("tck,tcnk->tcn", own, layer.dequantize()[chosen]), 1e-5)
