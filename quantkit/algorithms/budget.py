"""Spend a budget of bits on the layers whose errors cost the model most.

A layer's cost in a format is the second-order estimate of the KL that it adds: each weight's squared rounding error,
times how much its output matters and how much of its input the other inputs cannot make up for.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.algorithms.calibrated import INPUT_DAMPING, OUTPUT_DAMPING, TEMPER
from quantkit.algorithms.curvature import Curvature
from quantkit.algorithms.gptq import Cost
from quantkit.calibration import sensitivity
from quantkit.calibration.corpus import gather, in_batches
from quantkit.calibration.streams import Streams
from quantkit.calibration.walk import can_walk
from quantkit.errors import QuantKitError, blame
from quantkit.formats import Format
from quantkit.hf.layers import Experts
from quantkit.hf.structure import REST, inside
from quantkit.method import Job

TOKENS = {"fast": 2**11, "default": 2**13, "best": 2**15}  # to measure on, by effort
STEPS = 2**17  # in which the spare bytes are counted


@dataclass(frozen=True)
class Item:
    """Layers that take one format together, with their bytes and their cost in each of the choices."""

    names: list[str]
    sizes: list[int]
    costs: list[float]


def choose(items: Sequence[Item], budget: float) -> list[int]:
    """The choices with the least total cost that fit: a knapsack, solved over the bytes above the smallest ones."""
    spare = max(0, int(budget) - sum(min(item.sizes) for item in items))
    unit = spare // STEPS + 1
    least, picks = torch.zeros(spare // unit + 1, dtype=torch.float64), []  # the cost so far, by the units allowed
    steps = [[min(math.ceil((size - min(item.sizes)) / unit), STEPS + 1) for size in item.sizes] for item in items]
    for item, extras in zip(items, steps, strict=True):
        shifted = torch.stack([F.pad(least, (extra, 0), value=math.inf)[: len(least)] for extra in extras])
        least, pick = (shifted + least.new_tensor(item.costs)[:, None]).min(0)
        picks.append(pick.to(torch.uint8))
    chosen, left = [], len(least) - 1
    for pick, extras in zip(reversed(picks), reversed(steps), strict=True):
        chosen.append(int(pick[left]))
        left -= extras[chosen[-1]]
    return chosen[::-1]


@torch.no_grad()
def allocate(job: Job, choices: Mapping[str, Sequence[Format]]) -> dict[str, int]:
    """For each layer in `choices`, which of them to take so that the whole plan stays within the recipe's bits."""
    assert job.recipe.bits is not None
    shapes = {name: job.layers[name].shape for name in job.plan}
    weights = {name: n * k for name, (n, k) in shapes.items()}
    with job.source.loaded(REST):
        groups, costs = _measure(job, choices)
    if not costs:
        raise QuantKitError("--bits needs a backward pass through the layers, and this model has none; use rules")

    # What was not measured, as fused experts are not, is taken to be typical.
    typical = [*map(statistics.median, zip(*([c / weights[n] for c in costs[n]] for n in costs), strict=True))]
    costs = {name: costs.get(name) or [cost * weights[name] for cost in typical] for name in choices}
    sizes = {name: [format.nbytes(shapes[name]) for format in formats] for name, formats in choices.items()}
    items = [Item(names, _totals(sizes, names), _totals(costs, names)) for names in groups]
    fixed = sum(format.nbytes(shapes[name]) for name, format in job.plan.items() if name not in choices)
    chosen = choose(items, job.recipe.bits * sum(weights.values()) / 8 - fixed)
    return {name: choice for item, choice in zip(items, chosen, strict=True) for name in item.names}


def _totals(table: Mapping[str, list], names: list[str]) -> list:
    return [sum(column) for column in zip(*(table[name] for name in names), strict=True)]


def _measure(job: Job, choices: Mapping[str, Sequence[Format]]) -> tuple[list[list[str]], dict[str, list[float]]]:
    """The layers that read the same tensor, which engines fuse only if they have one format, and each one's costs."""
    source, recipe, folder = job.source, job.recipe, job.scratch / "budget"
    if source.model.config.is_encoder_decoder or not (source.blocks and can_walk(source, torch.arange(3, 11)[None])):
        raise QuantKitError("--bits measures layers on text, which this model does not run on alone; use rules")
    corpus = gather(source, recipe.calibration, TOKENS[recipe.effort], recipe.seed, job.status)
    batches = in_batches(corpus.windows, job.device)
    layers = {name: job.layers[name] for name in choices if not isinstance(job.layers[name], Experts)}
    folder.mkdir(exist_ok=True)
    try:
        modules = {name: layer.module for name, layer in layers.items()}
        sensitivity.measure(source, modules, batches, folder, recipe.seed, job.status)
    except sensitivity.NoGradient:
        return [], {}

    groups, costs, streams = [[name] for name in choices if name not in layers], {}, Streams(source, batches)
    for block in source.blocks:
        job.status(f"trying each format: {block}")
        outputs = sensitivity.load(folder, block, job.device)
        with source.loaded(block):
            within = {name: layer for name, layer in layers.items() if inside(name, [block])}
            first = {name: max(1.0, known.first) ** TEMPER for name, known in outputs.items()}
            (stage,) = streams.at_once(block, within, first)
            readers = defaultdict(list)
            for name, shared in stage.items():
                readers[shared].append(name)
            for shared, names in readers.items():
                groups.append(names)
                inputs = _curvature(job, shared.hessians[0][None], INPUT_DAMPING)
                for name in outputs.keys() & names:
                    cost = Cost([inputs], _curvature(job, outputs[name].outputs, OUTPUT_DAMPING))
                    importance = cost.importance() * (inputs.unit * cost.outputs.unit).nan_to_num(posinf=0.0)
                    with blame(name):
                        costs[name] = list(_costs(layers[name].weight.float(), importance, choices[name]))
    return groups, costs


def _curvature(job: Job, panels: Tensor, damping: float) -> Curvature:
    """A method that rounds to nearest lets no weight make up for another."""
    return Curvature.of(panels.triu().tril() if job.recipe.method in ("rtn", "awq") else panels, damping)


def _costs(weight: Tensor, importance: Tensor, formats: Sequence[Format]) -> Iterator[float]:
    for format in formats:
        yield (format.quantize(weight, importance).dequantize() - weight).square_().mul_(importance).sum().item()
