"""A quantised model in the tools that people use it with."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import transformers
from test_embeddings import TOKENS, stored
from transformers import AutoModelForCausalLM
from transformers.utils.import_utils import is_serve_available

import quantkit
from quantkit.cli import main


@pytest.fixture
def folder(tiny_folder, quantized):
    return quantized(tiny_folder())


def greedy(folder, tokenizer, prompt, count):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    generated = AutoModelForCausalLM.from_pretrained(folder).generate(tokens, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(generated[0, tokens.shape[1] :], skip_special_tokens=True)


def test_a_pipeline_generates(folder, tokenizer):
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    assert isinstance(pipeline.model.model.layers[0].mlp.up_proj, quantkit.QuantLinear)
    (answer,) = pipeline("Once upon", max_new_tokens=6, do_sample=False, return_full_text=False)
    assert answer["generated_text"] == greedy(folder, tokenizer, "Once upon", 6)


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("gpt2", {"head": "int8"})])
def test_lora_trains_saves_reloads_and_merges(tiny_folder, quantized, tmp_path, family, settings):
    peft = pytest.importorskip("peft")
    folder = quantized(tiny_folder(family), **settings)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(target_modules="all-linear")
    )
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert all("lora_" in name for name in trained)
    optimizer, losses = torch.optim.Adam(trained.values(), 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    want = model.eval()(TOKENS).logits

    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    torch.testing.assert_close(reloaded(TOKENS).logits, want)
    merged = reloaded.merge_and_unload()
    torch.testing.assert_close(merged(TOKENS).logits, want, atol=1e-4, rtol=1e-4)
    merged.save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(TOKENS).logits, want, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("family", "settings"), [("gemma3_text", {"embeddings": "int4"}), ("mixtral", {})])
def test_dequantize_gives_an_ordinary_model(tiny_folder, quantized, tmp_path, family, settings):
    model = quantkit.optimize(AutoModelForCausalLM.from_pretrained(quantized(tiny_folder(family), **settings)))
    want, text = model(TOKENS).logits, model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    model.dequantize()
    assert torch.equal(model.generate(TOKENS, max_new_tokens=3, do_sample=False), text)
    model.save_pretrained(tmp_path / "dense")
    assert stored(tmp_path / "dense").keys() == stored(tiny_folder(family)).keys()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")(TOKENS).logits, want)


def test_lm_eval_scores_a_folder(folder, tokenizer, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "Two and two make", "answer": "four"}))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(folder)}, [task], device="cpu", task_manager=manager, bootstrap_iters=0
    )

    tokens = tokenizer("Two and two make four", return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits[0, -6:-1], tokens[0, -5:], reduction="sum")
    assert report["results"]["sums"]["perplexity,none"] == pytest.approx(loss.exp().item(), rel=1e-4)


@pytest.mark.skipif(not is_serve_available(), reason="needs transformers[serving]")
def test_serve_answers_on_localhost(folder, tokenizer, tmp_path):
    with socket.create_server(("localhost", 0)) as spare:
        port = spare.getsockname()[1]
    messages = [{"role": "user", "content": "Hello"}]
    body = json.dumps({"model": str(folder), "messages": messages, "max_tokens": 6, "temperature": 0}).encode()
    request = urllib.request.Request(
        f"http://localhost:{port}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    command, log = (
        [sys.executable, "-m", "quantkit", "serve", folder, "--port", str(port), "--device", "cpu"],
        tmp_path / "log",
    )
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text()
                if "running on" in log.read_text():
                    break
                time.sleep(0.2)
            answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120))
        finally:
            server.terminate()
    assert f"http://localhost:{port}" in log.read_text()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert answer["choices"][0]["message"]["content"] == greedy(folder, tokenizer, prompt, 6)


def test_serve_names_a_missing_model(tmp_path):
    with pytest.raises(SystemExit, match=r"not a model folder|pip install"):
        main(["serve", str(tmp_path)])
    with pytest.raises(SystemExit, match="name the model first"):
        main(["serve", "--device", "cpu", str(tmp_path)])
