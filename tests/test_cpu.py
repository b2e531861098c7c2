"""The CPU kernels against plain torch."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_formats import VARIANTS, gaussian
from transformers import AutoModelForCausalLM

from quantkit.cpu import CpuEngine, head, launch
from quantkit.cpu.decoders import decoder_for
from quantkit.cpu.inputs import Widen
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


def assert_rounded(got, want):
    """Within the rounding of the result and of each weight to the result's type."""
    assert got.shape == want.shape
    slack = max(torch.finfo(got.dtype).eps, 1e-6)
    torch.testing.assert_close(got.double(), want, rtol=slack, atol=2 * slack * want.square().mean().sqrt().item())


@every_target
@every_format
def test_one_token_meets_every_scale(format, target):
    weight = format.quantize(gaussian(20, 272) * torch.logspace(-1, 1, 272))
    engine, packed = prepared(replace(weight, format=replace(format, activations=None)), target)
    x = gaussian(1, 272, seed=1)
    assert_rounded(engine.linear(x, packed, None), x.double() @ weight.dequantize().double().T)


@every_target
@pytest.mark.parametrize("dtype", [*HALVES, torch.float64], ids=str)
def test_a_long_prompt_goes_through_several_panels(dtype, target, monkeypatch):
    monkeypatch.setattr("quantkit.cpu.engine.PANEL", 16 * 128 * 3)
    for n, k, tokens in [(200, 128, 50), (37, 101, 5), (16, 32, 151)]:
        weight, bias = get_format("lut3").quantize(gaussian(n, k)), gaussian(n).to(dtype)
        engine, packed = prepared(weight, target)
        x = gaussian(tokens, 2, k, seed=1).to(dtype).transpose(0, 1)
        got = engine.linear(x, packed, bias)
        assert got.dtype == dtype
        assert_rounded(got, F.linear(x.double(), weight.dequantize().double(), bias.double()))


@every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fused_call_equals_its_steps(dtype, target):
    weight = get_format("lut3").quantize(gaussian(64, 96) / 10)
    engine, packed = prepared(weight, target)
    x, gains, bias, residual = (gaussian(*s, seed=len(s)).to(dtype) for s in [(3, 96), (96,), (64,), (3, 64)])
    linear = partial(F.linear, weight=weight.dequantize().double(), bias=bias.double())
    gate, up = linear(F.rms_norm(x.double(), [96], gains.double(), 0.5)).chunk(2, 1)
    assert_rounded(engine.fused(x, packed, bias, (gains, 0.5), True, None), F.silu(gate) * up)
    want = linear(x.double()) + residual
    assert engine.fused(x, packed, bias, None, False, residual) is residual
    assert_rounded(residual, want)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_dense_head_is_right_or_left_to_torch(dtype):
    x, gains, weight = (gaussian(*shape, seed=shape[0]).to(dtype) for shape in [(1, 96), (96,), (1031, 96)])
    want = F.rms_norm(x.double(), [96], gains.double(), 0.5) @ weight.double().T
    assert_rounded(head.normed_product(x, gains, 0.5, weight), want)
    assert head.normed_product(x, gains, 0.5, weight[::2]) is None
    assert head.normed_product(x.repeat(2, 1), gains, 0.5, weight) is None


@pytest.mark.parametrize(("tokens", "dtype"), [(3, torch.float32), (20, torch.bfloat16)], ids=str)
def test_threads_change_no_bit(tokens, dtype):
    layer, x = QuantLinear.from_linear(torch.nn.Linear(512, 1000), "int4"), gaussian(tokens, 512).to(dtype)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = layer(x)
        torch.set_num_threads(3)
        with ThreadPoolExecutor(2) as pool:
            assert all(torch.equal(out, alone) for out in [layer(x), *pool.map(layer, [x] * 4)])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("name", "dtype"), {"lut3": torch.float32, "nf4": HALVES[0], "mxfp8": HALVES[1]}.items())
def test_kernels_compile_for_arm(name, dtype):
    engine, _ = prepared(get_format(name).quantize(gaussian(16, 64)))
    target = Neon("aarch64-unknown-linux-gnu", "generic", "+neon")
    multiply = Multiply(target, engine.decoder, (*engine.layout.dtypes.items(),), dtype, 1)
    for kernel in multiply, Widen(target, dtype, normed=True), head.Head(target, dtype):
        module, machine = launch.build(kernel)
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
