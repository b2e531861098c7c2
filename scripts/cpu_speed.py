"""The CPU kernels against dense weights: a model through `generate`, and one large layer.

With OMP_NUM_THREADS=1 it reads the thread's CPU time, which other programs disturb less. Variants take turns, and each
one's best time counts.
"""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM

import quantkit

CLOCK = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
DTYPES = torch.float32, torch.bfloat16
FORMATS = "lut3", "int4", "int8"
PROMPT, NEW, LONG_PROMPT = 16, 24, 256


def best_times(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds + 1):  # the first compiles
        for name, call in calls.items():
            began = CLOCK()
            call()
            best[name] = min(best[name], CLOCK() - began)
    return best


def report(label: str, times: Mapping[str, float]) -> None:
    cells = (f"{name} {1e3 * seconds:.2f} ms ({times['dense'] / seconds:.2f}x)" for name, seconds in times.items())
    print(f"{label:<36}", *cells, sep="  ", flush=True)


def time_generate(models: Mapping[str, Any], prompt: int, new: int, rounds: int) -> dict[str, float]:
    options = {"inputs": torch.arange(1, prompt + 1)[None], "max_new_tokens": new, "eos_token_id": None}
    return best_times({name: functools.partial(model.generate, **options) for name, model in models.items()}, rounds)


def time_model(name: str, rounds: int) -> None:
    recipes = {format: {"format": format} for format in FORMATS} | {"int4+head": {"format": "int4", "head": "int8"}}
    load = functools.partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.bfloat16)
    models = {"dense": load()} | {n: load(quantization_config=quantkit.QuantKitConfig(**r)) for n, r in recipes.items()}
    for dtype in DTYPES:
        cast = {name: torch.nn.Module.to(copy.deepcopy(model), dtype) for name, model in models.items()}
        for mode in ("plain", "optimised"):
            first, whole = (time_generate(cast, PROMPT, new, rounds) for new in (1, NEW + 1))
            report(f"{dtype}, {mode}, a token", {name: (whole[name] - first[name]) / NEW for name in cast})
            report(f"{dtype}, {mode}, a prompt", time_generate(cast, LONG_PROMPT, 1, rounds))
            cast = {name: quantkit.optimize(model) for name, model in cast.items()}


def time_layer(side: int, rounds: int) -> None:
    dense = torch.nn.Linear(side, side, bias=False)
    layers = {"dense": dense} | {format: quantkit.QuantLinear.from_linear(dense, format) for format in FORMATS}
    for dtype in DTYPES:
        for tokens in (1, 8, 64, 256):
            x = torch.randn(tokens, side, dtype=dtype)
            calls = {name: functools.partial(layer.to(dtype), x) for name, layer in layers.items()}
            report(f"{dtype}, {side} x {side}, {tokens} tokens", best_times(calls, rounds))


@torch.no_grad()
def main(model: str = "HuggingFaceTB/SmolLM2-135M", side: int = 8192, rounds: int = 3) -> None:
    time_model(model, rounds)
    time_layer(side, rounds)


if __name__ == "__main__":
    typer.run(main)
