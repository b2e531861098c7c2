"""Tokens a second through `model.generate`, with prefill and decode apart."""

import resource
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantKitError
from quantkit.hf.structure import is_experts


@dataclass(frozen=True)
class Speed:
    device: str
    batch: int
    prompt_tokens: int
    new_tokens: int
    first_call_seconds: float  # with any compiling
    first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # over the whole batch
    peak_memory_bytes: int  # torch's on a GPU, the process's on a CPU
    weight_bytes: int  # that one decoding step reads
    gigabytes_per_second: float


def measure(
    model: Any, batch: int = 1, prompt_tokens: int = 128, new_tokens: int = 128, repeats: int = 3, **options: Any
) -> Speed:
    """Medians of wall-clock time. Decode is the time of a whole generation less that of its first token.

    `options` go to `generate`.
    """
    device, vocabulary = model.device, model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (batch, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(device)
    weight_bytes = _weight_bytes(model, batch)

    cold = _seconds(model, prompt, new_tokens, options)
    _seconds(model, prompt, 1, options)
    first = statistics.median(_seconds(model, prompt, 1, options) for _ in range(repeats))
    whole = statistics.median(_seconds(model, prompt, new_tokens, options) for _ in range(repeats))
    if whole <= first:
        raise QuantKitError("decoding was lost in the noise of the prefill's time; ask for more new tokens")
    steps_per_second = (new_tokens - 1) / (whole - first)
    return Speed(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        batch=batch,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        first_call_seconds=cold,
        first_token_seconds=first,
        prefill_tokens_per_second=batch * prompt_tokens / first,
        decode_tokens_per_second=batch * steps_per_second,
        peak_memory_bytes=_peak_memory(device),
        weight_bytes=weight_bytes,
        gigabytes_per_second=weight_bytes * steps_per_second / 1e9,
    )


def _seconds(model: Any, prompt: Tensor, tokens: int, options: dict[str, Any]) -> float:
    began = time.perf_counter()
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()  # the copy waits for the GPU
    return time.perf_counter() - began


def _weight_bytes(model: Any, batch: int) -> int:
    """Tables are only looked up, unless the head shares them. Of a layer's experts, a step reads at most the routed."""
    modules = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    read = {id(p): float(p.nbytes) for module in modules for p in module.parameters(recurse=False)}
    if routed := getattr(model.config.get_text_config(), "num_experts_per_tok", None):
        for module in filter(is_experts, modules):
            read |= {id(p): p.nbytes * min(1, batch * routed / module.num_experts) for p in module.parameters()}
    return int(sum(read.values()))


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return sum(torch.cuda.max_memory_allocated(card) for card in range(torch.cuda.device_count()))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
