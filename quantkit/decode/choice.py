"""From logits to tokens, with transformers' own processors and torch's own random numbers."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from quantkit.decode.graphs import Function, capture

# These look only at the scores' values, and never raise a token that top-k has removed.
BY_VALUE = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


class Choice:
    """One call's choices, and the logits and scores that it was asked to keep."""

    def __init__(self, processors: LogitsProcessorList, config: Any, logits: Tensor, idle: list["Shortlist"]) -> None:
        self.processors, self.samples, self.idle = processors, config.do_sample, idle
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.shortlist = None
        if self.samples and self.scores is None and (warpers := _from_top_k(processors)):
            self.processors = LogitsProcessorList(processors[: -len(warpers)])
            kept = [idle.pop()] if idle else []
            self.shortlist = kept[0] if kept and kept[0].key == _key(warpers, logits) else Shortlist(warpers, logits)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """[B, 1]. The next step overwrites `logits`."""
        if self.processors or self.logits is not None or self.scores is not None:
            logits = logits.to(torch.float32, copy=True)
        scores = self.processors(input_ids, logits)
        if self.logits is not None:
            self.logits += (logits,)
        if self.scores is not None:
            self.scores += (scores,)
        if self.shortlist is not None:
            return self.shortlist.sample(scores)
        return torch.multinomial(scores.float().softmax(-1), 1) if self.samples else _argmax(scores)

    def close(self) -> None:
        """The next call may have the same settings."""
        if self.shortlist is not None:
            self.idle[:] = [self.shortlist]


class Shortlist:
    """Sampling after top-k, among the likeliest tokens alone. Warpers would sort the whole vocabulary."""

    def __init__(self, warpers: list[Any], like: Tensor) -> None:
        self.key, self.warpers = _key(warpers, like), LogitsProcessorList(warpers)
        top_k = next(warper.top_k for warper in warpers if type(warper) is TopKLogitsWarper)
        self.length = min(like.shape[1], 2 * top_k + 64)  # top-k also keeps the tokens that tie with its last
        with torch.inference_mode(False), torch.no_grad():  # this outlives the caller's mode
            self.scores, self.noise = torch.ones(2, *like.shape, dtype=torch.float32, device=like.device)
            self._replay: Function | None = capture(self._choose, like.device) if like.is_cuda else None

    def sample(self, scores: Tensor) -> Tensor:
        """`torch.multinomial` draws the same noise, so a seed gives the same tokens."""
        self.scores.copy_(scores)
        self.noise.exponential_()
        return (self._replay or self._choose)()

    def _choose(self) -> Tensor:
        tokens = self.scores.topk(self.length, sorted=False).indices.sort().values  # top-p breaks ties by this order
        chances = self.warpers(tokens, self.scores.gather(1, tokens)).softmax(-1)  # type: ignore[arg-type]
        top, place = (chances / self.noise.gather(1, tokens)).max(1, keepdim=True)
        torch._assert_async((top > 0).all(), "cannot sample: the probabilities contain nan")
        return tokens.gather(1, place)


def _from_top_k(processors: list[Any]) -> list[Any]:
    """The last processors, if they all go by value and the first to remove tokens is top-k."""
    for start in range(len(processors)):
        last = processors[start:]
        if all(type(p) in BY_VALUE and getattr(p, "filter_value", -math.inf) == -math.inf for p in last):
            cuts = [type(p) for p in last if type(p) is not TemperatureLogitsWarper]
            if cuts[:1] == [TopKLogitsWarper]:
                return last
    return []


def _key(warpers: list[Any], like: Tensor) -> object:
    """All that a captured graph depends on."""
    return like.shape, like.device, [(type(warper), dict(vars(warper))) for warper in warpers]


def _argmax(scores: Tensor) -> Tensor:
    """[B, 1], in two rounds: torch gives a whole row to one of a GPU's processors."""
    width = math.gcd(scores.shape[1], 256)
    tops, places = scores.unflatten(1, (-1, width)).max(2)
    best = tops.argmax(1, keepdim=True)
    return places.gather(1, best).add_(best, alpha=width)
