"""The text to calibrate on, and other text to judge the result by."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.calibration.sampling import sample, start_tokens
from quantkit.errors import QuantKitError
from quantkit.hf.lazy import LazyModel
from quantkit.text import read_tokens

# Each window brings one first token, on which much depends, so many short windows beat a few long ones.
WINDOWS, SHORTEST, LONGEST = 128, 512, 2048
SAMPLE_LENGTHS = 64, 256  # a sample takes a pass over the model for each token, so it is shorter still
HELD_OUT = 4096  # tokens, at most
ENOUGH = 256  # tokens to judge by
CPU_BATCH, GPU_BATCH = 2048, 4096  # tokens


@dataclass(frozen=True)
class Corpus:
    windows: list[Tensor]  # each [T]; the last may be shorter
    held_out: list[Tensor]
    held_out_is_sampled: bool


def gather(source: LazyModel, text: str | None, count: int, seed: int, status: Callable[[str], None]) -> Corpus:
    """The first `count` tokens of `text` and those that follow, or without `text` the model's own samples."""
    limit = getattr(source.model.config.get_text_config(), "max_position_embeddings", None) or LONGEST
    limit = limit if limit > 1 else LONGEST  # some write -1 for none
    spare = min(HELD_OUT, max(ENOUGH, count // 4))
    length = min(limit, _clamp(count // WINDOWS, *SAMPLE_LENGTHS))
    if text is None:
        used = -(-count // length)
        samples = sample(source, used + -(-spare // length), length, seed, status)
        return Corpus(list(samples[:used].flatten()[:count].split(length)), list(samples[used:]), True)

    if source.tokenizer is None:
        raise QuantKitError("the model has no tokenizer to read the calibration text with")
    status("reading the calibration text")
    tokens, start = read_tokens(text, source.tokenizer, count + spare), start_tokens(source.tokenizer)
    context = min(limit, _clamp(count // WINDOWS, SHORTEST, LONGEST))

    def cut(tokens: Tensor) -> list[Tensor]:
        return [torch.cat([tokens.new_tensor(start), window]) for window in tokens.split(context - len(start))]

    if len(tokens) >= count + ENOUGH:
        return Corpus(cut(tokens[:count]), cut(tokens[count:]), False)
    return Corpus(cut(tokens[:count]), list(sample(source, -(-spare // length), length, seed, status)), True)


def in_batches(windows: list[Tensor], device: torch.device) -> list[Tensor]:
    """Batches [B, T] of windows of one length, so that there is no padding. The first is small, for trial runs."""
    size = CPU_BATCH if device.type == "cpu" else GPU_BATCH
    batches: list[list[Tensor]] = []
    for window in windows:
        if len(batches) < 2 or len(window) != len(batches[-1][0]) or (len(batches[-1]) + 1) * len(window) > size:
            batches.append([])
        batches[-1].append(window)
    return [torch.stack(batch) for batch in batches]


def spread(windows: list[Tensor], count: int) -> list[Tensor]:
    """About `count` tokens' worth of windows, from all over the text."""
    wanted = min(len(windows), -(-count // len(windows[0])))
    return [windows[index * len(windows) // wanted] for index in range(wanted)]


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(high, value))
