"""The CPU kernels against plain torch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from test_formats import VARIANTS, gaussian
from transformers import AutoModelForCausalLM

from quantkit.cpu import CpuEngine, launch
from quantkit.cpu.decoders import decoder_for
from quantkit.cpu.loops import Multiply
from quantkit.cpu.targets import Avx2, Avx512, Neon, host
from quantkit.formats import QuantWeight, get_format
from quantkit.nn import QuantExperts, QuantLinear

pytestmark = pytest.mark.skipif(host() is None, reason="this processor has no kernels")

TARGETS = [host(), *([Avx2(host().triple, "haswell", "")] if isinstance(host(), Avx512) else [])]
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
every_format = pytest.mark.parametrize(
    "format", [*VARIANTS, get_format("int4", group_size=16, zero_point=True)], ids=repr
)
HALVES = [torch.bfloat16, torch.float16]


def prepared(weight, target=None):
    engine = CpuEngine(weight.format, weight.shape, decoder_for(weight.format), target or host())
    return engine, engine.pack(weight)


def stored_bytes(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for name, t in tensors.items()}


@every_target
@every_format
def test_decoding_is_exact_for_any_shape(format, target):
    for n, k in [(48, 256), (1, 33), (7, 100), (17, 1), (25, 80)]:
        weight = format.quantize(gaussian(n, k) * torch.logspace(-4, 2, n)[:, None])
        engine, packed = prepared(weight, target)
        assert torch.equal(engine.dense(packed, torch.float32), weight.dequantize())
        assert stored_bytes(engine.unpack(packed).pack()) == stored_bytes(weight.pack())


@pytest.mark.parametrize("name", ["lut3", "mxfp8", "mxfp4", "nvfp4"])
def test_every_code_and_scale_byte_decodes_exactly(name):
    format, generator = get_format(name), torch.Generator().manual_seed(0)
    tensors = {
        key: torch.randint(256, (t.nbytes,), dtype=torch.uint8, generator=generator).view(t.dtype).view(t.shape)
        for key, t in format.empty((256, 1024)).items()
    }
    tensors |= {"weight_global_scale": torch.tensor([3.0])} if "weight_global_scale" in tensors else {}
    weight = QuantWeight.unpack(format, tensors, (256, 1024))
    engine, packed = prepared(weight)
    finite = weight.dequantize().isfinite()
    assert finite.float().mean() > 0.9
    assert torch.equal(engine.dense(packed, torch.float32)[finite], weight.dequantize()[finite])


@every_target
@pytest.mark.parametrize("name", ["lut3", "int8", "nvfp4"])
def test_products_are_right_on_both_sides_of_every_threshold(name, target):
    weight, bias = get_format(name).quantize(gaussian(37, 100)), gaussian(37, seed=1)
    engine, packed = prepared(weight, target)
    for tokens in (0, 1, 3, 9, 31, 32, 63, 64, 300):
        x = gaussian(tokens, 100, seed=2)
        want = F.linear(x.double(), weight.dequantize().double(), bias.double()).float()
        torch.testing.assert_close(engine.linear(x, packed, bias), want, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrow_outputs_are_the_wide_ones_rounded(dtype):
    weight = get_format("int4").quantize(gaussian(64, 128))
    engine, packed = prepared(weight)
    x = gaussian(8, 128).to(dtype)
    x[0, 0], x[1, 0] = torch.nan, torch.inf
    want = engine.linear(x.float(), packed, None).to(dtype)
    torch.testing.assert_close(engine.linear(x, packed, None), want, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(engine.dense(packed, dtype), weight.dequantize().to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_long_prompt_goes_through_several_panels(dtype, monkeypatch):
    monkeypatch.setattr("quantkit.cpu.engine.PANEL", 16 * 128 * 3)
    weight, bias = get_format("int4").quantize(gaussian(200, 128)), gaussian(200).to(dtype)
    engine, packed = prepared(weight)
    x = gaussian(2, 50, 128).to(dtype)
    torch.testing.assert_close(engine.linear(x, packed, bias), F.linear(x, weight.dequantize().to(dtype), bias))


def test_threads_change_no_bit():
    layer, x = QuantLinear.from_linear(torch.nn.Linear(512, 1000), "int4"), gaussian(3, 512)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = layer(x)
        torch.set_num_threads(3)
        with ThreadPoolExecutor(2) as pool:
            assert all(torch.equal(out, alone) for out in [layer(x), *pool.map(layer, [x] * 4)])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["lut3", "nf4", "mxfp8"])
def test_kernels_compile_for_arm(name):
    engine, _ = prepared(get_format(name).quantize(gaussian(16, 64)))
    target = Neon("aarch64-unknown-linux-gnu", "generic", "+neon")
    module, machine = launch.build(Multiply(target, engine.decoder, (*engine.layout.dtypes.items(),), HALVES[0], 1))
    assembly = machine.emit_assembly(module)
    assert "fmla" in assembly
    assert "\tbl\t" not in assembly  # no call to a library routine


def test_experts_match_their_dense_weights():
    layer = QuantExperts.from_dense(gaussian(4, 20, 64), get_format("lut3"))
    chosen, x = torch.tensor([[0, 3], [3, 1], [0, 1]]), gaussian(3, 2, 64, seed=1)
    weights = layer.dequantize()[chosen]
    torch.testing.assert_close(layer(x, chosen), torch.einsum("tck,tcnk->tcn", x, weights))
    torch.testing.assert_close(layer(x[:, 0], chosen), torch.einsum("tk,tcnk->tcn", x[:, 0], weights))
    layer(x.requires_grad_(), chosen).sum().backward()
    torch.testing.assert_close(x.grad, weights.sum(2))


def test_a_loaded_model_runs_on_the_kernels_at_its_packed_size(tiny_folder, quantized):
    model = AutoModelForCausalLM.from_pretrained(quantized(tiny_folder(hidden_size=512, num_hidden_layers=1)))
    layer = model.model.layers[0].self_attn.q_proj
    assert [name for name, p in layer.named_parameters() if p.numel()] == ["weight_prepared"]
    assert layer.weight_prepared.nbytes == layer.format.nbytes(layer.shape)

    plain, tokens = copy.deepcopy(model), torch.arange(5)[None]
    for module in plain.modules():
        if isinstance(module, QuantLinear):
            module.restore()
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
