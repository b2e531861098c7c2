"""Calibration text that the model writes itself, so that there is nothing to download."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from quantkit.errors import blame
from quantkit.hf.lazy import LazyModel

ROWS = 128  # samples written side by side, at most
CPU_MEMORY = 2**31  # for blocks that stay loaded and the attention cache together
CARD_SHARE = 0.6  # of a GPU's memory, for the same

# Left alone, a model mostly writes what it saw most. These steer some samples to other kinds of text.
OPENINGS = (
    "import ", "def ", "#include <", "function ", "public class ", "SELECT ", '{\n  "', "<!DOCTYPE html>\n",
    "# ", "Chapter 1\n\n", '"I ', "Once upon a time", "Dear ", "Abstract\n", "Theorem 1.", "Question:",
    "In 18", "In 19", "Born in", "The Battle of", "The album", "The film", "The season", "LONDON -",
    "Der ", "Le ", "El ", "Для ", "我们", "Ingredients:\n", "Section 2.", "| Name |",
)  # fmt: skip
REQUESTS = (
    "Explain how", "Write a Python function that", "Write a short story about", "What is the difference between",
    "Solve this step by step:", "Summarise this text:", "Translate into French:", "Give me advice on",
    "Why does", "Fix the bug in this code:", "Who was", "Rewrite this email:", "List five", "Hi! Can you",
)  # fmt: skip


def sample(source: LazyModel, count: int, length: int, seed: int, status: Callable[[str], None]) -> Tensor:
    """`count` samples of `length` tokens, [count, length], drawn from the model's whole distribution."""
    memory = CPU_MEMORY
    if source.device.type == "cuda":
        memory = int(torch.cuda.get_device_properties(source.device).total_memory * CARD_SHARE)
    rows = max(1, min(ROWS, memory // 3 // (length * _cache_bytes(source))))
    generator = torch.Generator().manual_seed(seed)
    prompts = [prompt[: length // 2] for prompt in itertools.islice(_prompts(source, generator), count)]

    samples = []
    attention = _GroupedAttention() if source.device.type == "cpu" else nullcontext()
    with source.streamed(keep=memory * 2 // 3) as model, attention:
        # The model's own settings, such as a repetition penalty or an end token, would narrow the text or cut it short.
        own, model.generation_config = model.generation_config, GenerationConfig(max_length=length, pad_token_id=0)
        try:
            for done in range(0, count, rows):
                status(f"writing calibration text: {done * length:,} of {count * length:,} tokens")
                some = prompts[done : done + rows]
                first = torch.tensor([prompt[:1] for prompt in some], device=source.device)
                draw = LogitsProcessorList([_Draw(some, generator)])
                with blame("the model cannot generate; give text with --calibration, or use --method rtn", ValueError):
                    samples.append(model.generate(first, attention_mask=torch.ones_like(first), logits_processor=draw))
        finally:
            model.generation_config = own
    return torch.cat(samples).cpu()


def start_tokens(tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """What the tokenizer puts before every text: the start token, or nothing."""
    if tokenizer is None or tokenizer.bos_token_id is None:
        return []
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


class _Draw(LogitsProcessor):
    """Leaves greedy decoding one choice: the prompt's next token, or after it a draw. So no prompt needs padding."""

    def __init__(self, prompts: list[list[int]], generator: torch.Generator) -> None:
        self.prompts, self.generator = prompts, generator

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        # Whole numbers add up the same in any order, and a GPU's running sum has no fixed one.
        running = scores.softmax(-1).mul_(2**30).int().cumsum_(-1)
        luck = torch.rand(len(tokens), 1, generator=self.generator, dtype=torch.float64).to(scores.device)
        drawn = torch.searchsorted(running, (luck * running[:, -1:]).int(), right=True).clamp_max(scores.shape[1] - 1)
        step = tokens.shape[1]
        given = drawn.new_tensor([prompt[step : step + 1] or [-1] for prompt in self.prompts])
        return scores.fill_(-torch.inf).scatter_(1, given.where(given >= 0, drawn), 0.0)


class _GroupedAttention(TorchFunctionMode):
    """For one new token, passes the heads that share their keys as positions of one head.

    It is the same sum, and in bfloat16 a CPU takes a fifth of the time for it.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and options.get("enable_gqa"):
            q, k, v = args
            if q.shape[-2] == 1 and options.get("attn_mask") is None and not options.get("is_causal"):
                grouped = q.squeeze(-2).unflatten(-2, (k.shape[-3], -1))
                return function(grouped, k, v, **options).flatten(-3, -2).unsqueeze(-2)
        return function(*args, **options)


def _prompts(source: LazyModel, generator: torch.Generator) -> Iterator[list[int]]:
    """In turn: a random token, one of the openings, and, if the model has a chat template, a request."""
    tokenizer, start = source.tokenizer, start_tokens(source.tokenizer)
    vocabulary = min(source.model.config.get_text_config().vocab_size, len(tokenizer) if tokenizer else 2**31)

    def shuffled(texts: tuple[str, ...]) -> Iterator[str]:
        return itertools.cycle([texts[index] for index in torch.randperm(len(texts), generator=generator)])

    for opening, request in zip(shuffled(OPENINGS), shuffled(REQUESTS), strict=False):
        # A tokenizer numbers its common tokens first, so small numbers are favoured.
        yield [*start, int(vocabulary * torch.rand((), generator=generator) ** 2)]
        if tokenizer is None:
            continue
        if tokens := tokenizer(opening.rstrip(" "), add_special_tokens=False)["input_ids"]:
            yield start + tokens
        if tokenizer.chat_template:
            yield _chat(tokenizer, request)


def _chat(tokenizer: PreTrainedTokenizerBase, request: str) -> list[int]:
    """A conversation that stops within the user's turn: the model finishes the request, then answers it."""
    with blame("the model's chat template refuses a conversation; give text with --calibration", Exception):
        text = str(tokenizer.apply_chat_template([{"role": "user", "content": request}], tokenize=False))
    return list(tokenizer("".join(text.rpartition(request)[:2]) or text, add_special_tokens=False)["input_ids"])


def _cache_bytes(source: LazyModel) -> int:
    """Of one token's keys and values, roughly."""
    config = source.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    return max(1, int(2 * len(source.blocks) * config.hidden_size * share * source.dtype.itemsize))
