"""The methods from end to end, on tiny random models."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.algorithms import folding
from quantkit.algorithms.calibrated import Calibrated
from quantkit.algorithms.rtn import Guess
from quantkit.calibration.walk import watching
from quantkit.errors import QuantKitError
from quantkit.evaluate.quality import score
from quantkit.hf.families import FAMILIES, find_feeds
from quantkit.hf.layers import find_layers
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST
from quantkit.method import Job

WORDS = "the of a cat sat on mat while seven dogs ran far over hills and into town".split()  # noqa: SIM905
TEXT = " ".join(WORDS[index] for index in torch.randint(len(WORDS), (600,), generator=torch.Generator().manual_seed(0)))
SMALL = {
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
}


@pytest.fixture(scope="module")
def uneven(tiny_model, tokenizer, tmp_path_factory):
    """A Llama whose channels differ in size, as a trained model's do."""
    model, folder = tiny_model(initializer_range=0.06), tmp_path_factory.mktemp("uneven")
    for name, parameter in model.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter.data *= (1.2 * torch.randn_like(parameter) - 1).exp()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture
def calibrated(quantized, uneven):
    def run(output="out", source=uneven, **settings):
        given = {"method": "auto", "calibration": str(uneven / "text.txt"), "calibration_tokens": 1024}
        return load(quantized(source, output, **given | settings))

    return run


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def kl(model, folder, tokenizer):
    return score(model, [torch.tensor(tokenizer(TEXT[-512:]).input_ids)], load(folder)).kl


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_folding_alone_preserves_the_logits(tiny_folder, tmp_path, family):
    source, recipe = LazyModel(tiny_folder(family, **SMALL, initializer_range=0.1)), quantkit.Recipe.from_dict({})
    (block,), tokens, layers = source.blocks, torch.arange(16)[None], find_layers(source.model)
    job = Job(source, recipe, layers, recipe.resolve(layers).formats, tmp_path)
    source.load(REST)
    weights, expected = copy.deepcopy(source.load(block).state_dict()), source.model(tokens).logits
    feeds = find_feeds(source.model, block)
    assert len(feeds) == len(FAMILIES[family])
    for feed in feeds:
        count = int(feed.channels(layers[feed.readers[0]].shape[1], source.model.config).max()) + 1
        folding.fold(job, feed, torch.randn(count).exp())
    assert sum(not weights[key].equal(now) for key, now in source.model.get_submodule(block).state_dict().items()) > 3
    torch.testing.assert_close(source.model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


def test_each_method_beats_the_one_before(quantized, calibrated, uneven, tokenizer):
    models = [
        load(quantized(uneven, "rtn", format="int4")),
        *(calibrated(method, method=method, format="int4") for method in ("awq", "gptq", "auto")),
    ]
    rtn, awq, gptq, auto = (kl(model, uneven, tokenizer) for model in models)
    assert auto < 0.95 * gptq
    assert gptq < 0.8 * awq
    assert awq < 0.9 * rtn


def test_smoothing_tames_the_inputs_of_w8a8(quantized, calibrated, uneven, tokenizer):
    models = load(quantized(uneven, "rtn", format="w8a8")), calibrated(format="w8a8")
    plain, smoothed = (kl(model, uneven, tokenizer) for model in models)
    assert smoothed < 0.6 * plain


@pytest.mark.parametrize("text", [TEXT, "a" * 2000, "short"], ids=["words", "one token", "five tokens"])
@torch.no_grad()
def test_no_layer_ends_worse_than_rounding(calibrated, uneven, tokenizer, tmp_path, text):
    (tmp_path / "text.txt").write_text(text)
    model = calibrated(method="gptq", calibration=str(tmp_path / "text.txt"), calibration_tokens=512)
    original, ratios = load(uneven), []

    def compare(name, inputs, output):
        rounded = quantkit.QuantLinear.from_linear(original.get_submodule(name))
        ours, theirs = ((layer(inputs[0]) - output).norm() for layer in (model.get_submodule(name), rounded))
        ratios.append(ours / theirs)

    with watching({name: original.get_submodule(name) for name in model.config.quantization_config.layers}, compare):
        original(torch.tensor([tokenizer(text[:512]).input_ids]))
    assert len(ratios) == 14
    assert max(ratios) < 1


@pytest.mark.parametrize("settings", [{"effort": "best"}, {"format": "int4", "method": "awq", "head": "int8"}], ids=str)
def test_what_is_saved_is_what_was_fitted(calibrated, monkeypatch, settings):
    fitted, quantize = {}, Calibrated.quantize

    def spy(self, block):
        result = quantize(self, block)
        fitted.update(result.weights)
        return result

    monkeypatch.setattr(Calibrated, "quantize", spy)
    model = calibrated(calibration_tokens=256, **settings)
    assert len(fitted) == 14 + ("head" in settings)
    for name, weight in fitted.items():
        saved = model.get_submodule(name).quantized()
        assert saved.codes.equal(weight.codes)
        assert saved.dequantize().equal(weight.dequantize())


def test_layers_fitted_side_by_side_come_out_as_they_do_in_turn(calibrated):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            with torch.inference_mode():
                results.append(calibrated(f"out{threads}", method="gptq", calibration_tokens=64).state_dict())
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_nothing_is_folded_into_a_skipped_layer(calibrated, uneven):
    model, original = calibrated(method="awq", skip=["q_proj", "up_proj"], calibration_tokens=256), load(uneven)
    for name, parameter in original.named_parameters():
        if any(part in name for part in ("q_proj", "up_proj", "layernorm")):
            assert model.get_parameter(name).equal(parameter)


def test_an_expert_that_gets_no_token_is_rounded(calibrated, tiny_folder):
    folder = tiny_folder("mixtral", num_local_experts=8, num_experts_per_tok=1, num_hidden_layers=1)
    got, want = (
        m.model.layers[0].mlp.experts.down_proj for m in (calibrated(source=folder, calibration_tokens=2), load(folder))
    )
    assert ((got.dequantize() - want).norm(dim=(1, 2)) < 0.3 * want.norm(dim=(1, 2))).all()


def test_the_default_needs_no_text_and_reports_on_held_out_samples(uneven, tmp_path):
    summary = quantkit.quantize(
        uneven, quantkit.Recipe.from_dict({"calibration_tokens": 256}), tmp_path / "out", device="cpu"
    )
    card = (summary.output / "README.md").read_text()
    assert 0 < summary.figures["KL"] < 0.2
    assert f"KL: {summary.figures['KL']:.4g}" in card
    assert "256 tokens of text that the model wrote" in card


def test_without_data_the_gains_tell_which_inputs_matter(quantized, uneven, tokenizer, monkeypatch):
    saved, on_load = load(quantized(uneven)), load(uneven, quantization_config=quantkit.QuantKitConfig())
    for name in saved.config.quantization_config.layers:
        assert saved.get_submodule(name).dequantize().equal(on_load.get_submodule(name).dequantize())
    monkeypatch.setattr(Guess, "energy", lambda self, name: None)
    assert kl(saved, uneven, tokenizer) < 0.8 * kl(load(quantized(uneven, "blind")), uneven, tokenizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "magic"}, "unknown method"), ({"method": "rtn", "calibration": "text.txt"}, "uses no data")],
)
def test_bad_methods_are_refused(settings, message):
    with pytest.raises(QuantKitError, match=message):
        quantkit.Recipe.from_dict(settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "format"),
    [("llama", torch.bfloat16, "lut3"), ("llama", torch.float16, "w8a8"), ("mixtral", torch.bfloat16, "int4")],
)
def test_a_gpu_run_repeats_itself_and_is_as_good_as_the_cpus(tiny_folder, tokenizer, tmp_path, family, dtype, format):
    folder, recipe = (
        tiny_folder(family, dtype=dtype),
        quantkit.Recipe.from_dict({"format": format, "calibration_tokens": 1024}),
    )
    runs = [
        quantkit.quantize(folder, recipe, tmp_path / str(i), device=d).output
        for i, d in enumerate(("cuda", "cuda", "cpu"))
    ]
    first, second = ([file.read_bytes() for file in sorted(run.glob("*.safetensors"))] for run in runs[:2])
    assert first == second
    tokens, original = [torch.tensor(tokenizer(TEXT[:512]).input_ids)], load(folder, dtype=torch.float32)
    on_gpu, on_cpu = (score(load(run, dtype=torch.float32), tokens, original).kl for run in runs[1:])
    assert on_gpu < 1.5 * on_cpu + 1e-6
