"""The kernels against float32 products of the dequantised weights."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from test_formats import VARIANTS, gaussian
from torch import nn

from quantkit import QuantLinear
from quantkit.decode.attention import attend_in_torch
from quantkit.formats import FORMATS, QuantWeight, get_format
from quantkit.formats.activations import ACTIVATIONS
from quantkit.nn import engine
from quantkit.nn.experts import QuantExperts

pytestmark = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def make(format, n, k, dtype=BF16, bias=True, scale=0.02):
    format = get_format(format) if isinstance(format, str) else format
    weight = format.for_shape((n, k)).quantize((gaussian(n, k) * gaussian(n, 1, seed=1).exp() * scale).cuda())
    return QuantLinear.from_weight(weight, gaussian(n, seed=2) * scale if bias else None, dtype)


def inputs(*shape, dtype=BF16):
    return gaussian(*shape, seed=3).to("cuda", dtype)


def error(got, want):
    assert got.shape == want.shape
    return ((got.float() - want).norm() / want.norm()).item()


def check(layer, x):
    rounded = ACTIVATIONS[layer.format.activations](x.float()) if layer.format.activations else x.float()
    want = F.linear(rounded, layer.quantized().dequantize(), None if layer.bias is None else layer.bias.float())
    with torch.no_grad():
        got = layer(x)
    assert got.dtype == x.dtype and error(got, want) < 5e-3, tuple(x.shape)


@both_dtypes
@pytest.mark.parametrize("format", [*VARIANTS, get_format("lut3", activations="mxfp8")], ids=repr)
def test_each_format_in_each_loop(format, dtype):
    for n, k in [(1000, 1024), (200, 576)]:
        layer = make(format, n, k, dtype)
        for tokens in (1, 5, 16, 700):
            check(layer, inputs(tokens, k, dtype=dtype))


@pytest.mark.parametrize("name", ["lut3", "int8", "w8a8"])
@pytest.mark.parametrize(
    "shape", [(1, 33), (7, 100), (48, 64), (129, 4096), (4100, 2048), (64, 28672), (17000, 1280)], ids=str
)
def test_any_shape_at_any_token_count(name, shape):
    layer = make(name, *shape)
    for tokens in (1, 2, 8, 9, 17, 33, 65, 129, 190, 257, 1100):
        check(layer, inputs(tokens, shape[1]))


@both_dtypes
@pytest.mark.parametrize("name", ["lut3", "int4", "mxfp8", "mxfp4", "nvfp4", "nf4"])
def test_every_code_decodes_under_every_scale(name, dtype):
    format = get_format(name)
    weight = format.quantize(gaussian(256, 256).cuda())
    params, levels = dict(weight.params), weight.grid.levels.shape[-1]
    if params["scale"].itemsize == 1:  # a row for each byte whose products are normal numbers
        low, high = (12, 240) if params["scale"].dtype == torch.uint8 else (0, 126)
        column = torch.arange(256, device="cuda").clamp(low, high).to(torch.uint8)[:, None]
        params["scale"] = column.expand_as(params["scale"]).contiguous().view(params["scale"].dtype)
    if "codebook" in params:  # every byte but the NaNs
        book = torch.arange(params["codebook"].numel(), device="cuda").to(torch.uint8).view(torch.float8_e4m3fn)
        params["codebook"] = book.float().nan_to_num().to(book.dtype).view_as(params["codebook"])
    codes = (torch.arange(256 * 256, device="cuda") * 257 // 256 % levels).view(256, 256)
    weight = QuantWeight(format, (codes.clamp(1, 254) if levels == 256 else codes).to(torch.uint8), params)
    layer = QuantLinear.from_weight(weight, None, dtype)
    got = engine.dense(layer.weight_prepared, layer.description, BF16 if dtype == BF16 else torch.float32)
    exact = name in ("lut3", "mxfp8", "mxfp4")
    torch.testing.assert_close(
        got.float(), weight.dequantize(), rtol=0 if exact else 2**-7 if dtype == BF16 else 2**-9, atol=0
    )


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize(("group", "zero_point"), [(None, False), (128, False), (32, False), (64, True)])
def test_integers_decode_to_bf16_with_one_rounding(name, group, zero_point):
    layer = make(get_format(name, group_size=group, zero_point=zero_point), 64, 512)
    got = engine.dense(layer.weight_prepared, layer.description, BF16)
    assert torch.equal(got, layer.quantized().dequantize().to(BF16))


@pytest.mark.parametrize("name", FORMATS)
def test_extreme_weights_and_activations(name):
    check(make(name, 64, 256, scale=1e3), inputs(3, 256) * 1e5)
    check(make(name, 64, 256, bias=False, scale=1e12), inputs(3, 256) * 1e-6)
    check(make(name, 64, 256, FP16, bias=False, scale=1e-6), inputs(3, 256, dtype=FP16) * 1e3)


def test_activations_as_f_linear_takes_them():
    layer, x = make("lut3", 64, 128), inputs(30, 257)
    for view in (x[:, :128], x[0, 1:129], x[:, :256:2], inputs(128, 30).T, inputs(3, 5, 128), x[:, :128].float()):
        check(layer, view)
    assert layer(x[:0, :128]).shape == (0, 64)
    with torch.autocast("cuda", FP16):
        assert layer(x[:, :128]).dtype == FP16
    with pytest.raises(RuntimeError, match="its input is on cpu"):
        layer(x[:, :128].cpu())


def test_offsets_past_two_to_the_31():
    layer, x = make("int4", 2**16, 64, bias=False), inputs(2**15 + 300, 64)
    with torch.no_grad():
        assert error(layer(x)[-400:], x[-400:].float() @ layer.quantized().dequantize().T) < 5e-3


@pytest.mark.parametrize(
    ("rows", "tokens"), [(2048, 1), (2048, 16), (2048, 64), (2048, 300), (10000, 16), (4352, 1000)]
)
@torch.no_grad()
def test_the_same_bits_on_every_call_and_on_concurrent_streams(rows, tokens):
    layer, x = make("lut3", rows, 8192), inputs(tokens, 8192)
    first, streams, results = layer(x), [torch.cuda.Stream() for _ in range(4)], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for stream in streams * 50:
        with torch.cuda.stream(stream):
            results.append(layer(x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, first) for result in results)


@pytest.mark.parametrize(("rows", "tokens"), [(1024, 16), (4352, 1000)])
@torch.no_grad()
def test_graphs_of_one_layer_replay_side_by_side(rows, tokens):
    layer, runs = make("lut3", rows, 8192), []
    for factor in (1, -2, 3):
        x = inputs(tokens, 8192) * factor
        want = layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ys = [layer(x) for _ in range(20)]
        runs.append((graph, torch.cuda.Stream(), x, want, ys))
    torch.cuda.synchronize()
    for graph, stream, *_ in runs * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(y, want) for *_, want, ys in runs for y in ys)


@pytest.mark.parametrize(("width", "tokens"), [(1024, 1), (1024, 40), (4096, 1165), (4352, 1000)])
@torch.no_grad()
def test_a_chain_in_a_graph_waits_for_each_input(width, tokens):
    """The longer inputs share tiles, through memory that each layer takes over from the one before."""
    chain = nn.Sequential(*(make("lut3", width, width, scale=0.4 * width**-0.5) for _ in range(6)))
    x = inputs(tokens, width)
    chain(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(x)
    for _ in range(5):
        want = x.normal_()
        for layer in chain:
            want = layer(want)
            torch.cuda.synchronize()
        graph.replay()
        assert torch.equal(y, want)


@both_dtypes
@pytest.mark.parametrize(("name", "n", "k"), [("lut3", 9024, 4224), ("int8", 200, 100)])
@torch.no_grad()
def test_a_product_with_its_neighbours(name, n, k, dtype):
    layer, gains = make(name, n, k, dtype), inputs(k, dtype=dtype)
    kernels = engine.engine_of(layer.description, layer.weight_prepared)
    for tokens in (1, 3, 40):
        x, residual = inputs(tokens, k, dtype=dtype) * 3, inputs(tokens, n // 2, dtype=dtype)
        normed = F.rms_norm(x.float(), [k], gains.float(), 1e-5)
        gate, up = F.linear(normed, layer.quantized().dequantize(), layer.bias.float()).chunk(2, 1)
        want = F.silu(gate) * up + residual
        got = kernels.fused(x, layer.weight_prepared, layer.bias, (gains, 1e-5), True, residual)
        assert got is residual and error(got, want) < 1e-2


@pytest.mark.parametrize(("name", "extra"), [("lut3", 0), ("int8", 0), ("w8a8", 0), ("int4", 30)])
@pytest.mark.parametrize("share", range(4))
def test_every_tile_whole_and_shared(name, extra, share, monkeypatch):
    """Programs take several tiles each, and the last row and column of tiles are partly outside.

    Planned for `extra` processors, not all programs run at once, as on a card that other work has a part of.
    """
    from quantkit.kernels import tiling

    for shape, tokens in [((9000, 1024), 601), ((3000, 2048), 171), ((200, 2048), 159), ((9000, 576), 171)]:
        layer, x = make(name, *shape), inputs(tokens, shape[1])
        kernels = engine.engine_of(layer.description, layer.weight_prepared)
        if not kernels.card.has_wgmma:
            pytest.skip("the wide loop needs Hopper")
        card = replace(kernels.card, processors=kernels.card.processors + extra)
        for plan in tiling.plans(kernels.decoder, "bf16", card, kernels.records)[share::4]:
            for choice in tiling.tilings((plan,), kernels.records, kernels.strips, tokens):
                run = kernels._wide_runner(choice, tokens)
                monkeypatch.setattr(kernels, "_runner", lambda *_, run=run: run)
                check(layer, x.neg_())  # or the last call's output, still in memory, would pass


def test_torch_compile_and_gradients():
    layer, x = make("int4", 96, 256), inputs(4, 256).requires_grad_()
    layer.bias.requires_grad_()
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, layer(x))
    y.backward(grad := inputs(4, 96))
    assert error(x.grad, grad.float() @ layer.quantized().dequantize()) < 5e-3
    assert error(layer.bias.grad, grad.float().sum(0)) < 5e-3


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_moves_between_devices_whole(name):
    torch.manual_seed(0)
    layer, x = QuantLinear.from_linear(nn.Linear(512, 96, dtype=BF16), name), inputs(2, 512)
    stored, on_cpu = copy.deepcopy(layer.state_dict()), layer(x.cpu())
    assert error(copy.deepcopy(layer.cuda())(x), on_cpu.cuda().float()) < 1e-2
    assert sum(p.nbytes for p in layer.parameters()) <= 1.02 * sum(t.nbytes for t in stored.values())
    for state in (layer.state_dict(), layer.cpu().state_dict()):
        assert all(torch.equal(state[key].cpu().view(torch.uint8), stored[key].view(torch.uint8)) for key in stored)


@pytest.mark.parametrize("name", FORMATS)
def test_the_path_of_older_cards(name, monkeypatch):
    """Their plans and instructions, assembled for this card."""
    from quantkit.kernels import launch

    monkeypatch.setattr(launch.Card, "of", lambda device: launch.Card(80, 108, 99))
    monkeypatch.setattr(launch, "GPUTarget", lambda *_, real=launch.GPUTarget: real("cuda", _this_arch(), 32))
    engine.find_engine.cache_clear()
    try:
        for n, k, counts in [(1000, 1024, (1, 8, 19, 100)), (48, 14336, (1, 3))]:
            layer = make(name, n, k)
            for tokens in counts:
                check(layer, inputs(tokens, k))
    finally:
        engine.find_engine.cache_clear()


def _this_arch():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


@pytest.mark.parametrize("name", ["lut3", "w8a8"])
@pytest.mark.parametrize("tokens", [1, 7, 100])
@torch.no_grad()
def test_experts(name, tokens):
    layer = QuantExperts.from_dense(inputs(16, 200, 256) * 0.02, get_format(name))
    chosen = gaussian(tokens, 16).topk(4).indices.cuda()
    weights = layer.quantized().dequantize().view(16, -1, 256)[:, :200][chosen]
    for x in (inputs(tokens, 256), inputs(tokens, 4, 256)):
        rounded = layer._round_inputs(x.float()).view(tokens, -1, 256, 1)
        layer(x, chosen)
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = layer(x, chosen)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert error(got, (weights @ rounded)[..., 0]) < 5e-3


@pytest.mark.parametrize(
    ("batch", "heads", "group", "width"), [(1, 8, 4, 128), (3, 2, 7, 64), (120, 4, 1, 192), (2, 1, 8, 256)]
)
@pytest.mark.parametrize(("normed", "window"), [(False, None), (True, 100)])
def test_attention(batch, heads, group, width, normed, window):
    from quantkit.kernels.attention import Attend

    torch.manual_seed(0)
    with torch.device("cuda"):
        qkv, cache = torch.randn(batch, (group + 2) * heads * width), torch.randn(2, batch, heads, 2048, width)
        mask, angles, gains = (
            torch.rand(batch, 2048) > 0.2,
            torch.randn(batch, 1, width // 2).repeat(1, 1, 2),
            torch.randn(2, width),
        )
    attend = Attend(cache[0], group)
    for length in (0, 1, 64, 65, 300, 2047):
        results, mask[:, length] = [], True
        for run, dtype in ((attend, BF16), (attend_in_torch, torch.float32)):
            x, kv, rope, gain = (
                t.to(BF16).to(dtype) for t in (qkv, cache, torch.cat([angles.cos(), angles.sin()], 1), gains)
            )
            norms = (*gain, 1e-6) if normed else None
            out = run(x, *kv, mask, torch.tensor(length, device="cuda"), rope, norms, width**-0.5, window)
            results.append((out, kv[:, :, :, length]))
        assert all(error(got, want) < 2e-2 for got, want in zip(*results, strict=True)), length
