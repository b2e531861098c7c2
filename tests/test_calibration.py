"""What calibration gathers, checked against the same sums taken on the whole model."""

import contextlib

import pytest
import torch

from quantkit.calibration import sensitivity
from quantkit.calibration.corpus import gather, in_batches
from quantkit.calibration.sampling import sample
from quantkit.calibration.streams import Streams
from quantkit.calibration.walk import advance, can_walk, watching
from quantkit.calibration.wiring import Wiring
from quantkit.hf.layers import find_layers
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST, inside

TOKENS = torch.randint(256, (4, 24), generator=torch.Generator().manual_seed(0))
MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2}


def lazy(folder):
    source = LazyModel(folder)
    source.load(REST)
    return source


def layers_of(source, block):
    return {
        name: layer for name, layer in find_layers(source.model).items() if inside(name, [block]) and not layer.obstacle
    }


def record(model, names):
    """The inputs and outputs of some modules of a whole model."""
    seen = {}
    with watching({name: model.get_submodule(name) for name in names}, lambda n, i, o: seen.update({n: (i, o)})):
        model(TOKENS)
    return seen


def assert_near(got, want):
    assert (got - want).norm() <= 1e-3 * want.norm()


def quiet(text):
    pass


@pytest.mark.parametrize(
    ("family", "writers", "additive"),
    [
        ("llama", ["o_proj", "down_proj"], True),
        ("gpt2", ["c_proj", "c_proj"], True),
        ("gpt_neox", ["dense", "dense_4h_to_h"], True),
        ("gemma2", ["o_proj", "down_proj"], False),  # a norm stands between each branch and the stream
        ("mixtral", ["o_proj"], True),
    ],
)
def test_wiring_is_found_by_running_a_block(tiny_folder, family, writers, additive):
    source = lazy(tiny_folder(family))
    assert can_walk(source, TOKENS)
    name = source.blocks[0]
    with source.loaded(name) as block:
        wiring = Wiring.trace(name, block, layers_of(source, name), lambda: advance(source, name, TOKENS, None))
    assert [writer.rpartition(".")[2] for branch in wiring.branches for writer in branch.writers] == writers
    assert wiring.additive == additive
    assert len(set(wiring.leaders.values())) == 4


@torch.no_grad()
def test_each_stage_sees_the_model_as_it_is_by_then(tiny_folder, tiny_model):
    source, original, changed = lazy(tiny_folder()), tiny_model(), tiny_model()
    streams, stages = Streams(source, TOKENS.split(3)), 0
    weights = torch.tensor([9.0] + [1.0] * 23).repeat(4)[:, None]
    for block in source.blocks:
        layers = layers_of(source, block)
        after = {f"{block}.self_attn.o_proj": f"{block}.post_attention_layernorm", f"{block}.mlp.down_proj": block}
        with source.loaded(block):
            for stage in streams.in_turn(block, layers, dict.fromkeys(layers, 9.0)):
                clean, noisy = (record(model, [*stage, *after.values()]) for model in (original, changed))
                for name, statistics in stage.items():
                    x = noisy[name][0][0].flatten(0, 1)
                    assert_near(statistics.hessians[0], x.T @ (x * weights))
                    assert (statistics.drift is not None) == (name in after)
                    if name in after:
                        want, have = (
                            seen[block][1] if after[name] == block else seen[after[name]][0][0]
                            for seen in (clean, noisy)
                        )
                        assert_near(statistics.drift, (want - have).flatten(0, 1).T @ (x * weights))
                    damage = 0.01 * torch.randn_like(layers[name].weight)
                    layers[name].weight.add_(damage)
                    changed.get_submodule(name).weight += damage
                stages += 1
    assert stages == 8


@torch.no_grad()
def test_each_expert_counts_only_its_own_tokens(tiny_folder, tiny_model):
    source, name = lazy(tiny_folder("mixtral", **MIXTURE)), "model.layers.0.mlp.experts"
    (x, chosen, routing), _ = record(tiny_model("mixtral", **MIXTURE), [name])[name]
    with source.loaded("model.layers.0"):
        (stage,) = Streams(source, [TOKENS]).at_once("model.layers.0", layers_of(source, "model.layers.0"), {})
    for expert, hessian in enumerate(stage[f"{name}.gate_up_proj"].hessians):
        mine = x * (routing * (chosen == expert)).sum(1, keepdim=True)
        assert_near(hessian, mine.T @ mine)


def test_the_sweep_gives_the_whole_models_gradients(tiny_folder, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "PANEL", 64)
    source, model = lazy(tiny_folder()), tiny_model()
    names = [name for block in source.blocks for name in layers_of(source, block)]
    sensitivity.measure(
        source, {name: source.model.get_submodule(name) for name in names}, [TOKENS], tmp_path, 0, quiet
    )
    measured = {k: v for block in source.blocks for k, v in sensitivity.load(tmp_path, block, "cpu").items()}

    outputs = {name: output for name, (_, output) in record(model, [*names, "lm_head"]).items()}
    logits = outputs.pop("lm_head")
    draw = sensitivity.logit_gradient(logits.detach(), torch.Generator().manual_seed(0))
    for name, gradient in zip(outputs, torch.autograd.grad(logits, list(outputs.values()), draw), strict=True):
        panels = gradient.flatten(0, 1).unflatten(1, (-1, min(64, gradient.shape[-1]))).transpose(0, 1)
        assert (measured[name].outputs - panels.mT @ panels).norm() < 0.01 * measured[name].outputs.norm()
        energy = gradient.square().sum(-1)
        assert measured[name].first == pytest.approx(
            (energy[:, 0].mean() / energy[:, 1:].mean()).item(), abs=1e-3, rel=1e-3
        )


def test_the_drawn_gradients_have_the_fisher_covariance():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -torch.inf])
    draws, p = (
        sensitivity.logit_gradient(logits.expand(20_000, -1), torch.Generator().manual_seed(0)),
        logits.softmax(0),
    )
    torch.testing.assert_close(draws.T @ draws / len(draws), p.diag() - p.outer(p), atol=0.005, rtol=0)


def test_samples_are_seeded_varied_and_some_are_chats(tiny_folder, tokenizer):
    source = lazy(tiny_folder())
    first, again, other = (sample(source, 9, 40, seed, quiet) for seed in (0, 0, 1))
    assert first.shape == (9, 40)
    assert first.equal(again)
    assert not first.equal(other)
    assert len(first[:, 20:].unique()) > 100
    assert sum(tokenizer.decode(row).startswith("<s>user: ") for row in first) == 3


def test_grouping_the_heads_leaves_the_samples_alone(tiny_folder, monkeypatch):
    source = lazy(tiny_folder())
    assert source.model.config.num_key_value_heads < source.model.config.num_attention_heads
    grouped = sample(source, 4, 20, 0, quiet)
    monkeypatch.setattr("quantkit.calibration.sampling._GroupedAttention", contextlib.nullcontext)
    assert grouped.equal(sample(source, 4, 20, 0, quiet))


def test_every_token_is_used_once_and_none_is_padding(tiny_folder, tokenizer, tmp_path):
    text = "".join(chr(33 + index * index % 89) for index in range(3000))
    (tmp_path / "text.txt").write_text(text)
    corpus = gather(lazy(tiny_folder()), str(tmp_path / "text.txt"), 1600, 0, quiet)
    batches = in_batches(corpus.windows, torch.device("cpu"))
    assert tokenizer.decode(torch.cat([batch.flatten() for batch in batches])) == text[:1600]
    assert tokenizer.decode(torch.cat(corpus.held_out)) == text[1600:2000]
