"""The seam between the pipeline, which reads and writes blocks, and a method, which chooses their codes."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import blame
from quantkit.formats import Format, QuantWeight
from quantkit.hf.layers import Layer
from quantkit.hf.lazy import LazyModel
from quantkit.ranks import Ranks
from quantkit.recipe import Recipe

SMALL = 2**22  # weights in a layer whose operations are too short for a CPU's threads to share well
SIDE_BY_SIDE = 4  # such layers, at most: more would only wait for the interpreter's lock


@dataclass(frozen=True)
class Job:
    """One run's fixed facts."""

    source: LazyModel
    recipe: Recipe
    layers: dict[str, Layer]  # every layer of the model, by name
    plan: dict[str, Format]  # those to quantise
    scratch: Path  # lasts as long as the run, through a resume too
    ranks: Ranks = field(default_factory=Ranks)
    status: Callable[[str], None] = lambda text: None  # tells the user what is going on

    @property
    def device(self) -> torch.device:
        return self.source.device

    def map[T](self, function: Callable[[str], T], names: Sequence[str]) -> dict[str, T]:
        """`function` of each layer's name. Several ranks or threads share the calls, and all get all the results."""

        def call(name: str) -> T:
            with blame(name):
                return function(name)

        sizes = {name: math.prod(self.layers[name].shape) for name in names}
        workers = min(torch.get_num_threads(), len(names), SIDE_BY_SIDE)
        if self.device.type != "cpu" or self.ranks.size > 1 or workers < 2 or max(sizes.values()) > SMALL:
            return dict(zip(names, self.ranks.map(call, names, self.device), strict=True))
        results = _in_threads(call, sorted(names, key=lambda name: -sizes[name]), workers)  # so that they end together
        return {name: results[name] for name in names}


def _in_threads[T](function: Callable[[str], T], names: Sequence[str], workers: int) -> dict[str, T]:
    """Each worker has an equal share of torch's threads, so a result does not depend on which one took it."""
    threads, inference = torch.get_num_threads(), torch.is_inference_mode_enabled()

    def call(name: str) -> T:
        with torch.inference_mode(inference), torch.no_grad():  # a new thread inherits neither
            return function(name)

    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
            return dict(zip(names, pool.map(call, names), strict=True))
    finally:
        torch.set_num_threads(threads)  # the workers' setting is also the default for later threads


@dataclass(frozen=True)
class Block:
    """A loaded part of the model. The last one of a run is REST, and its module is the whole model."""

    name: str
    module: nn.Module
    plan: dict[str, Format]  # its layers to quantise, by their full names; there may be none


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, QuantWeight]  # one for each layer in the block's plan
    error: float | None = None  # relative, in the method's own measure


class Method:
    """Rounds each weight to its nearest value. Subclasses do better.

    The constructor runs with nothing loaded, on every start, and may set `job.source.dtype` to the type to work in.
    REST is loaded from then on. The pipeline saves a block's dense tensors as `quantize` leaves them.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: list[str] = []  # for the summary and the model card

    def start(self) -> None:
        """Prepare for the first block. A resumed run calls `load_state_dict` in place of this."""

    def quantize(self, block: Block) -> Fitted:
        layers = self.job.layers

        def round_layer(name: str) -> QuantWeight:
            return block.plan[name].quantize(layers[name].weight, self.importance(name))

        weights = self.job.map(round_layer, list(block.plan))
        error = sum((weights[name].dequantize() - layers[name].weight).square().sum().item() for name in weights)
        total = sum(layers[name].weight.float().square().sum().item() for name in weights)
        return Fitted(weights, (error / total) ** 0.5 if total else None)

    def importance(self, name: str) -> Tensor | None:
        """How much an error matters at each of a layer's inputs, where that is known."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """All that the next block depends on, as tensors and plain values. That includes changes made to REST."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a `state_dict`, whose tensors come back on the CPU."""

    def finish(self, result: LazyModel) -> dict[str, float]:
        """Figures for the summary and the model card, by label. `result` reads the shards that were just written."""
        return {}
