"""The calibrated methods: gather text, measure sensitivities, then fold and fit each block as the text reaches it."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantkit.algorithms import awq, folding, smoothquant
from quantkit.algorithms.curvature import Curvature
from quantkit.algorithms.descent import descend
from quantkit.algorithms.gptq import Cost, gptq
from quantkit.algorithms.rtn import DataFree
from quantkit.algorithms.settings import settings_for
from quantkit.calibration import sensitivity
from quantkit.calibration.corpus import Corpus, gather, in_batches, spread
from quantkit.calibration.sensitivity import Sensitivity
from quantkit.calibration.statistics import Statistics
from quantkit.calibration.streams import Stage, Streams
from quantkit.calibration.walk import can_walk
from quantkit.evaluate.quality import score
from quantkit.formats import QuantWeight
from quantkit.hf.families import find_feeds
from quantkit.hf.layers import Experts
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST
from quantkit.method import Block, Fitted, Job

# Both are far above GPTQ's usual 0.01: the sums come from few tokens, and trusting them less does better on new text.
INPUT_DAMPING, OUTPUT_DAMPING = 0.05, 0.2
TEMPER = 0.5  # the power to which a first token's weight is raised, for the same reason


class Calibrated(DataFree):
    """A model that text cannot be run through a block at a time is fitted without data."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.settings = settings_for(job.recipe)
        self.corpus: Corpus | None = None
        self.streams = Streams(job.source, [])
        self.measured = False  # the sensitivities are in the scratch folder
        job.source.dtype = _working_dtype(job.source)

    @torch.no_grad()
    def start(self) -> None:
        corpus, self.measured, notes = self.job.ranks.first(self._prepare)
        self.notes += notes
        self._begin(corpus)

    def state_dict(self) -> dict[str, Any]:
        return {"corpus": self.corpus and vars(self.corpus), "measured": self.measured} | self.streams.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.measured = state["measured"]
        self._begin(state["corpus"] and Corpus(**state["corpus"]))
        self.streams.load_state_dict(state)

    @torch.no_grad()
    def quantize(self, block: Block) -> Fitted:
        if self.corpus is None:
            return super().quantize(block)
        job = self.job
        layers = {name: job.layers[name] for name in block.plan if job.layers[name].role != "embeddings"}
        weights = super().quantize(Block(block.name, block.module, _without(block.plan, layers))).weights
        if block.name == REST and not layers:
            return Fitted(weights)

        outputs = sensitivity.load(job.scratch, block.name, job.device) if self.measured and block.name != REST else {}
        self._fold(block, outputs)
        first = {name: max(1.0, known.first) ** TEMPER for name, known in outputs.items()}
        in_turn = self.settings.follow_drift and block.name != REST
        errors = []
        for stage in (self.streams.in_turn if in_turn else self.streams.at_once)(block.name, layers, first):
            for name, (weight, error) in self._fit(stage, outputs).items():
                weights[name] = weight
                errors.append(error)
                if in_turn:
                    job.source.model.get_parameter(layers[name].key).copy_(layers[name].as_dense(weight.dequantize()))
        return Fitted(weights, sum(errors) / len(errors) if errors else None)

    def finish(self, result: LazyModel) -> dict[str, float]:
        if self.corpus is None:
            return {}
        self.streams = Streams(self.job.source, [])
        windows = [window for window in self.corpus.held_out if len(window) > 1]
        batches = [torch.stack([w for w in windows if len(w) == size]) for size in sorted({len(w) for w in windows})]
        with self.job.source.streamed() as original, result.streamed() as model:
            scored = score(model, batches, original)
        assert scored.kl is not None and scored.reference_perplexity is not None
        kind = "that the original wrote" if self.corpus.held_out_is_sampled else "of the calibration text"
        self.notes.append(f"KL and perplexity are of {scored.tokens:,} held-out tokens {kind}")
        return {"KL": scored.kl, "Perplexity": scored.perplexity, "Original's perplexity": scored.reference_perplexity}

    def _begin(self, corpus: Corpus | None) -> None:
        self.corpus = corpus
        self.streams = Streams(self.job.source, in_batches(corpus.windows if corpus else [], self.job.device))

    def _prepare(self) -> tuple[Corpus | None, bool, list[str]]:
        """The text, whether sensitivities were measured on it, and notes. Of several ranks, the first does this."""
        job, source, recipe = self.job, self.job.source, self.job.recipe
        job.status("trying the model on a few tokens")
        causal = source.model.can_generate() and not source.model.config.is_encoder_decoder
        if not (causal and source.blocks and can_walk(source, torch.arange(3, 11)[None])):
            return None, False, ["fitted without data: this model cannot be calibrated on text alone"]
        corpus = gather(source, recipe.calibration, self.settings.tokens, recipe.seed, job.status)
        origin = "the given text" if recipe.calibration else "text that the model wrote"
        notes = [f"calibrated on {sum(map(len, corpus.windows)):,} tokens of {origin}"]
        measured = self.settings.sensitivity_tokens > 0
        if measured:
            batches = in_batches(spread(corpus.windows, self.settings.sensitivity_tokens), job.device)
            layers = {name: job.layers[name] for name in job.plan}
            modules = {name: layer.module for name, layer in layers.items() if not isinstance(layer, Experts)}
            try:
                sensitivity.measure(source, modules, batches, job.scratch, recipe.seed, job.status)
            except sensitivity.NoGradient:
                measured = False
                notes.append("every output counts alike: this model has no backward pass to measure them by")
        return corpus, measured, notes

    def _fold(self, block: Block, outputs: dict[str, Sensitivity]) -> None:
        job = self.job
        proposers: list[folding.Proposer] = [awq.propose] if self.settings.awq else []
        if any(format.activations for format in block.plan.values()):
            proposers.append(smoothquant.propose)
        if block.name == REST or not proposers:
            return
        feeds = [feed for feed in find_feeds(job.source.model, block.name) if folding.foldable(job, feed)]
        readers: dict[str, nn.Module] = {feed.readers[0]: job.layers[feed.readers[0]].module for feed in feeds}
        inputs = self.streams.sample(block.name, readers, folding.SAMPLE_TOKENS)
        for feed in reversed(feeds):  # a layer's rows are scaled before its columns' scales are tried
            factors = folding.fold(job, feed, folding.search(job, feed, inputs.pop(feed.readers[0]), proposers))
            if feed.source in block.plan:  # errors in its rows no longer cost what they did
                alike = Sensitivity(torch.ones_like(factors)[:, None, None], 1.0)
                outputs.setdefault(feed.source, alike).rescale(factors)

    def _fit(self, stage: Stage, outputs: Mapping[str, Sensitivity]) -> dict[str, tuple[QuantWeight, float]]:
        """Each layer's quantised weight and the relative error of its outputs."""
        job, settings = self.job, self.settings
        shared = {statistics: _Factors(statistics, diagonal=not settings.passes) for statistics in stage.values()}
        factors = {name: shared[statistics] for name, statistics in stage.items()}
        del shared  # so that each is let go with its last layer

        def fit(name: str) -> tuple[QuantWeight, float]:
            weight, inputs = job.layers[name].weight.float(), factors.pop(name).get()
            if name in outputs:
                cost = Cost(inputs, Curvature.of(outputs[name].outputs, OUTPUT_DAMPING))
            else:
                cost = Cost(inputs, Curvature.flat(len(weight) // len(inputs), job.device))
            if (drift := stage[name].drift) is not None:
                weight = weight + inputs[0].solve(drift)
            fitted = gptq(weight, job.plan[name], cost, settings.passes)
            if settings.sweeps:
                fitted = descend(weight, fitted, cost, settings.sweeps)
            return fitted, cost.relative(weight - fitted.dequantize(), weight)

        return job.map(fit, list(stage))


class _Factors:
    """The Hessians of some layers' shared inputs, factorised by whichever layer's thread asks first."""

    def __init__(self, statistics: Statistics, diagonal: bool) -> None:
        """Rounding to nearest has use only for the `diagonal`, each channel's own size."""
        self.hessians, self.diagonal, self.lock = statistics.hessians, diagonal, threading.Lock()
        self.curvatures: list[Curvature] = []

    def get(self) -> list[Curvature]:
        with self.lock:
            while self.hessians:  # each is let go as soon as it is used
                hessian = self.hessians.pop(0)[None]
                self.curvatures.append(
                    Curvature.of(hessian.triu_().tril_() if self.diagonal else hessian, INPUT_DAMPING)
                )
        return self.curvatures


def _without(plan: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: format for name, format in plan.items() if name not in names}


def _working_dtype(source: LazyModel) -> torch.dtype:
    """The checkpoint's own type where the device is fast in it, or else float32, which holds every value of it."""
    if source.device.type == "cpu":
        fast = source.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    else:
        fast = source.dtype in (torch.bfloat16, torch.float16)
    return source.dtype if fast else torch.float32
