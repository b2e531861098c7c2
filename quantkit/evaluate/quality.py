"""Perplexity, and how far one model's predictions are from another's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantkit.errors import QuantKitError

ROWS = 256  # tokens whose float32 log-probabilities are held at a time


@dataclass(frozen=True)
class Score:
    tokens: int  # that were predicted
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # the mean of KL(reference || model) a token, in nats
    top1_agreement: float | None = None


def cut_windows(tokens: Tensor, context: int) -> list[Tensor]:
    """Windows of `context` tokens. The last may be shorter, but has something to predict."""
    windows = [window for window in tokens.split(context) if len(window) > 1]
    if not windows:
        raise QuantKitError("the text is too short to score: it needs two tokens")
    return windows


@torch.no_grad()
def score(model: nn.Module, windows: Iterable[Tensor], reference: nn.Module | None = None) -> Score:
    """Predict each token of each window from those before it. A window is [T], or [B, T] for several at once."""
    sums: dict[str, float] = defaultdict(float)
    for window in windows:
        window = torch.atleast_2d(window)
        logits = _logits(model, window)
        expected = logits if reference is None else _logits(reference, window).to(logits.device)
        if expected.shape != logits.shape:
            raise QuantKitError("the reference has another vocabulary than the model")
        for row, targets in enumerate(window[:, 1:, None].to(logits.device)):
            for target, ours, theirs in zip(
                *(t.split(ROWS) for t in (targets, logits[row], expected[row])), strict=True
            ):
                ours = ours.float().log_softmax(-1)
                sums["tokens"] += len(target)
                sums["loss"] -= ours.gather(1, target).sum().item()
                if reference is not None:
                    theirs = theirs.float().log_softmax(-1)
                    sums["reference_loss"] -= theirs.gather(1, target).sum().item()
                    sums["kl"] += (theirs.exp() * (theirs - ours)).where(~theirs.isneginf(), 0).sum().item()
                    sums["agreed"] += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
    tokens = int(sums["tokens"])
    mean = {key: total / tokens for key, total in sums.items()}
    if reference is None:
        return Score(tokens, math.exp(mean["loss"]))
    return Score(tokens, math.exp(mean["loss"]), math.exp(mean["reference_loss"]), mean["kl"], mean["agreed"])


def _logits(model: nn.Module, window: Tensor) -> Tensor:
    """[B, T - 1, vocabulary]."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise QuantKitError("perplexity needs a decoder-only language model")
    device = next((p.device for p in model.parameters() if not p.is_meta), window.device)
    return model(input_ids=window.to(device), use_cache=False).logits[:, :-1]
