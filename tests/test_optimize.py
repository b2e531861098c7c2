"""`optimize` changes how fast `generate` runs and nothing else. On a GPU this reaches the kernels and graphs."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import quantkit
from quantkit.decode import steps
from quantkit.decode.choice import Choice
from quantkit.decode.fused import FusedModel, FusedStep
from quantkit.decode.step import GeneralStep, Step

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": (
        "llama",
        {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    ),
    "dynamic-rope": (
        "llama",
        {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "gelu": ("llama", {"hidden_act": "gelu", "head_dim": 48, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3-yarn": (
        "qwen3",
        {"max_position_embeddings": 64, "rope_parameters": ROPE | {"rope_type": "yarn"}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}
GREEDY = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}


@pytest.fixture
def build(tiny_model):
    """A model whose blocks are quantised. Its weights are large enough that attention depends on the positions."""

    def build(device="cpu", model_type="llama", format="int4", half=torch.bfloat16, **settings):
        dtype = torch.float32 if device == "cpu" else half
        model = tiny_model(model_type, dtype=dtype, initializer_range=0.12, **{"head_dim": 64} | settings).to(device)
        for parent in list(model.base_model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, quantkit.QuantLinear.from_linear(child, format))
        return model

    return build


@pytest.fixture
def ran(monkeypatch):
    """The steps that ran, one entry a token."""
    steps, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step, tokens: steps.append(step) or call(step, tokens))
    return steps


def prompts(device, batch=3, length=11):
    ids = torch.randint(256, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= torch.arange(batch)[:, None] % length  # padded on the left
    return {"input_ids": ids.where(mask, 258).to(device), "attention_mask": mask.long().to(device)}


def assert_same_logits(model, inputs, **options):
    """Step by step, with the plain model made to follow the optimised one's tokens."""
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    fast = quantkit.optimize(model).generate(**inputs, **options)

    def follow(ids, scores):
        return torch.zeros_like(scores).scatter(1, fast.sequences[:, ids.shape[1], None], 1.0)

    plain = type(model).generate(model, **inputs, **options, logits_processor=[follow])
    got, want = torch.stack(fast.logits), torch.stack(plain.logits)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < (1e-4 if model.dtype == torch.float32 else 5e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_logits(build, ran, family, device):
    model_type, settings = FAMILIES[family]
    assert_same_logits(build(device, model_type, **settings), prompts(device))
    assert len(ran) == 11 and type(ran[0]) is FusedStep
    assert (ran[0]._graph is not None) == (device == "cuda" and family != "dynamic-rope")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [3, 11])
def test_unpadded_prompts_skip_the_models_forward_unless_a_window_hides_some(
    build, monkeypatch, family, device, length
):
    model_type, settings = FAMILIES[family]
    model, calls, prefill = build(device, model_type, **settings), [], FusedModel.prefill
    monkeypatch.setattr(FusedModel, "prefill", lambda *args: calls.append(args) or prefill(*args))
    assert_same_logits(model, {"input_ids": prompts(device, 2, length)["input_ids"] % 256}, max_new_tokens=3)
    assert len(calls) == (length <= settings.get("sliding_window", length))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3])
def test_fp16_at_a_width_that_ends_in_the_middle_of_a_warp(build, batch):
    assert_same_logits(build("cuda", format="lut3", half=torch.float16, hidden_size=576), prompts("cuda", batch))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["lut3", "int8"])
@pytest.mark.parametrize(("batch", "length"), [(1, 700), (20, 70)])
def test_long_and_wide_batches_give_the_same_logits(build, format, batch, length):
    model = build("cuda", format=format, hidden_size=256, intermediate_size=512)
    assert_same_logits(model, prompts("cuda", batch, length))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "settings"), [("gpt_neox", {"head_dim": 16}), ("gemma2", {"sliding_window": 7, "head_dim": 16})]
)
def test_other_families_run_as_a_graph_of_their_own_forward(build, ran, model_type, settings):
    assert_same_logits(build("cuda", model_type, **settings), prompts("cuda"))
    assert type(ran[0]) is GeneralStep and ran[0]._graph is not None


@pytest.mark.parametrize(
    ("model_type", "settings"), [("gpt2", {"head_dim": 16}), ("gemma2", {"sliding_window": 7, "head_dim": 16})]
)
def test_the_general_step_gives_the_same_logits(build, ran, monkeypatch, model_type, settings):
    monkeypatch.setattr(steps, "_can_be_a_graph", lambda model: True)
    assert_same_logits(build("cpu", model_type, **settings), prompts("cpu"))
    assert type(ran[0]) is GeneralStep


@pytest.mark.parametrize("device", DEVICES)
def test_a_sequence_outgrows_its_cache_and_later_calls_reuse_it(build, ran, monkeypatch, device):
    monkeypatch.setattr(steps, "HEADROOM", 64)
    model = build(device, "mistral", sliding_window=40)
    assert_same_logits(model, prompts(device, length=50), max_new_tokens=30)
    assert [step.capacity for step in dict.fromkeys(ran)] == [64, 128]
    assert_same_logits(model, prompts(device, length=5))
    assert_same_logits(model, prompts(device, batch=1))
    assert len(set(ran)) == 3


@pytest.mark.parametrize(
    ("options", "fast"),
    [
        ({"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2}, True),
        ({"repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "min_new_tokens": 5}, True),
        ({"eos_token_id": list(range(0, 256, 4)), "max_new_tokens": 40}, True),
        ({"stop_strings": ["a", "e", "!"], "max_new_tokens": 40}, True),
        ({"num_beams": 2}, False),
        ({"use_cache": False}, False),
        ({"cache_implementation": "static", "disable_compile": True}, False),
    ],
    ids=str,
)
def test_options_mean_what_they_did(build, ran, tokenizer, options, fast):
    model, results = build(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(model.generate(**prompts("cpu"), **GREEDY | options, tokenizer=tokenizer))
        quantkit.optimize(model)
    assert torch.equal(*results) and bool(ran) == fast


@pytest.mark.parametrize("device", DEVICES)
def test_sampling_is_seeded_and_a_streamer_gets_every_token(build, device):
    class Streamer(list):
        put, end = list.append, lambda self: self.append(None)

    model, streamer, results = quantkit.optimize(build(device)), Streamer(), []
    for extra in ({}, {"streamer": streamer}):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_p": 0.9, "eos_token_id": list(range(0, 256, 16)), "max_new_tokens": 200}
        results.append(model.generate(**prompts(device, batch=1), **options, **extra).cpu())
    assert torch.equal(*results) and results[0][0, -1] % 16 == 0 and streamer[-1] is None
    assert torch.equal(torch.cat([part.flatten() for part in streamer[:-1]]), results[0][0])


@pytest.mark.parametrize("device", DEVICES)
def test_a_shortlist_samples_what_the_whole_vocabulary_would(device):
    """bf16 logits have many ties. Each setting meets the shortlist of the one before, and then its own."""
    config, idle = GenerationConfig(do_sample=True), []
    ids = torch.arange(8, device=device).view(4, 2)
    for processors in [
        [TopKLogitsWarper(50)],
        [TopKLogitsWarper(5)],
        [
            RepetitionPenaltyLogitsProcessor(1.3),
            TemperatureLogitsWarper(0.7),
            TopKLogitsWarper(50),
            TopPLogitsWarper(0.9),
        ],
        [TopPLogitsWarper(0.5), TopKLogitsWarper(40), MinPLogitsWarper(0.2)],
    ]:
        processors = LogitsProcessorList(processors)
        for seed in range(20):
            torch.manual_seed(seed)
            logits = 2 * torch.randn(4, 3000, device=device).bfloat16()
            choose = Choice(processors, config, logits, idle)
            torch.manual_seed(seed)
            want = torch.multinomial(processors(ids, logits.float()).softmax(-1), 1)
            torch.manual_seed(seed)
            assert torch.equal(choose(ids, logits), want)
            choose.close()
            assert idle[0].length < 200


def test_sampling_from_nan_is_an_error():
    logits = torch.zeros(1, 300).index_fill(1, torch.tensor([200]), torch.nan)
    choose = Choice(LogitsProcessorList([TopKLogitsWarper(5)]), GenerationConfig(do_sample=True), logits, [])
    with pytest.raises(RuntimeError, match="nan"):
        choose(None, logits)


@pytest.mark.parametrize("end", [None, list(range(0, 256, 8))], ids=["length", "end token"])
def test_a_conversation_continues_from_its_cache(build, end):
    model, results = build(), []
    for _ in range(2):
        cache, ids = transformers.DynamicCache(), prompts("cpu", batch=1)["input_ids"]
        for _ in range(2):
            ids = model.generate(
                torch.cat([ids, ids[:, :3]], 1), past_key_values=cache, **GREEDY | {"eos_token_id": end}
            )
            assert cache.get_seq_length() == ids.shape[1] - 1
        results.append(ids)
        quantkit.optimize(model)
    assert torch.equal(*results)


def test_hooks_and_hidden_states_still_see_every_token(build):
    model, calls = quantkit.optimize(build()), []
    out = model.generate(**prompts("cpu"), **GREEDY, return_dict_in_generate=True, output_hidden_states=True)
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    model.generate(**prompts("cpu"), **GREEDY)
    assert len(out.hidden_states) == len(calls) == 12


@pytest.mark.parametrize("device", DEVICES)
def test_the_model_is_whole_afterwards_and_may_change(build, device):
    model, inputs = build(device, "qwen2"), prompts(device)
    before, logits = copy.deepcopy(model.state_dict()), model(**inputs).logits
    with torch.inference_mode():
        assert_same_logits(model, inputs)
    assert torch.equal(model(**inputs).logits, logits)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    assert sum(storages.values()) == sum(p.nbytes for p in model.parameters())

    twin = copy.deepcopy(model)
    model.load_state_dict(before | {"model.norm.weight": -before["model.norm.weight"]})
    model.model.layers[0].mlp.up_proj = nn.Linear(64, 128, device=device, dtype=model.dtype)
    assert_same_logits(model, inputs)
    assert_same_logits(twin, inputs)


def test_an_adapter_counts_and_can_be_turned_off(build, ran, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(steps, "_can_be_a_graph", lambda model: True)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model, results = peft.get_peft_model(build(), config).eval(), []
    for _ in range(2):
        results.append(model.generate(**prompts("cpu"), **GREEDY).tolist())
        with model.disable_adapter():
            results.append(model.generate(**prompts("cpu"), **GREEDY).tolist())
        quantkit.optimize(model)
    assert results[:2] == results[2:] and results[0] != results[1] and type(ran[0]) is GeneralStep


def test_only_a_generating_model_is_accepted():
    with pytest.raises(quantkit.QuantKitError, match="not a Linear"):
        quantkit.optimize(nn.Linear(1, 1))
