"""The calibration text on its way through the model, and the statistics that each layer sees of it.

The text takes two ways: a clean one through the original blocks, and a noisy one through the blocks as they are
quantised. Layers are fitted to their inputs on the second. One that ends a branch also aims to bring it back to the
first, so that errors are mended on the way and do not pile up.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.calibration.statistics import Statistics
from quantkit.calibration.walk import Inputs, State, Stop, advance, hidden, moved, replaying, watching
from quantkit.calibration.wiring import Wiring
from quantkit.hf.layers import Layer
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST

COPIES = 6  # of the hidden states that a block's turn may hold
CARD_SHARE = 0.2  # of a GPU's memory that they may take; past that they wait on the host

Stage = dict[str, Statistics]  # by layer; those that read the same tensor share one


@dataclass
class _Batch:
    tokens: Tensor
    clean: State = None  # what the last block gave
    noisy: State = None
    wanted: dict[str, Tensor] = field(default_factory=dict)  # by branch: its clean output, or the clean stream after it
    settled: dict[str, State] = field(default_factory=dict)  # the noisy outputs of branches that are quantised


class Streams:
    def __init__(self, source: LazyModel, batches: Sequence[Tensor]) -> None:
        self.source, self.batches = source, [_Batch(tokens) for tokens in batches]
        self.home = source.device
        if self.home.type == "cuda":
            width = source.model.config.get_text_config().hidden_size * source.dtype.itemsize
            needed = COPIES * width * sum(tokens.numel() for tokens in batches)
            if needed > CARD_SHARE * torch.cuda.get_device_properties(self.home).total_memory:
                self.home = torch.device("cpu")

    def state_dict(self) -> dict[str, Any]:
        return {"streams": [(batch.clean, batch.noisy) for batch in self.batches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for batch, streams in zip(self.batches, state["streams"], strict=True):
            batch.clean, batch.noisy = moved(streams, self.home)

    def sample(self, part: str, modules: Mapping[str, nn.Module], count: int) -> dict[str, Tensor]:
        """These modules' inputs for the first `count` tokens or so, [tokens, K]. The streams stay where they are."""
        rows: dict[str, list[Tensor]] = {name: [] for name in modules}
        with watching(modules, lambda name, inputs, _: rows[name].append(inputs[0].flatten(0, -2))):
            for batch in self.batches:
                if count > 0:
                    advance(self.source, part, batch.tokens, batch.clean)
                count -= batch.tokens.numel()
        return {name: torch.cat(parts) for name, parts in rows.items()}

    def at_once(self, part: str, layers: Mapping[str, Layer], first: Mapping[str, float]) -> Iterator[Stage]:
        """Take only the clean stream past a part, and give all its layers' statistics as one stage.

        `first` says how many times a window's first token counts for each layer.
        """
        stage = self._stage(layers, self._wiring(part, layers).leaders if part != REST else {}, first)
        with watching(_leading(stage), lambda name, inputs, _: stage[name].add(inputs, batch.tokens.shape)):
            for batch in self.batches:
                output = advance(self.source, part, batch.tokens, batch.clean)
                batch.clean = None if part == REST else moved(output, self.home)
        yield stage

    def in_turn(self, part: str, layers: Mapping[str, Layer], first: Mapping[str, float]) -> Iterator[Stage]:
        """Take both streams past a block. The caller quantises each stage's layers in place before it asks for more."""
        wiring = self._wiring(part, layers)
        branches = {branch.name: self.source.model.get_submodule(branch.name) for branch in wiring.branches}
        for batch in self.batches:
            self._pass_clean(part, batch, branches, wiring.additive)
        finished: dict[str, nn.Module] = {}
        for branch in wiring.branches:
            for names, aim in ((branch.inner, None), (branch.writers, branch.name)):
                if names:
                    stage = self._stage({name: layers[name] for name in names}, wiring.leaders, first)
                    for batch in self.batches:
                        self._gather(part, batch, finished, stage, aim, wiring.additive)
                    yield stage
            finished[branch.name] = branches[branch.name]
        for batch in self.batches:
            batch.noisy = moved(self._run_noisy(part, batch, finished), self.home)
            batch.wanted, batch.settled = {}, {}

    def _wiring(self, part: str, layers: Mapping[str, Layer]) -> Wiring:
        batch, block = self.batches[0], self.source.model.get_submodule(part)
        return Wiring.trace(part, block, layers, lambda: advance(self.source, part, batch.tokens, batch.clean))

    def _stage(self, layers: Mapping[str, Layer], leaders: Mapping[str, str], first: Mapping[str, float]) -> Stage:
        stage: Stage = {}
        for name, layer in layers.items():
            if name not in stage:
                peers = [other for other in layers if leaders.get(other, other) == leaders.get(name, name)]
                weight = sum(first.get(peer, 1.0) for peer in peers) / len(peers)
                stage |= dict.fromkeys(peers, Statistics(layer, weight, self.source.device))
        return stage

    def _pass_clean(self, part: str, batch: _Batch, branches: Mapping[str, nn.Module], additive: bool) -> None:
        stream = hidden(batch.clean).to(self.source.device) if additive and batch.clean is not None else 0

        def note(name: str, inputs: Inputs, output: State) -> None:
            nonlocal stream
            stream = hidden(output) + (stream if additive else 0)
            batch.wanted[name] = stream.to(self.home)

        with watching(branches, note):
            batch.clean = moved(advance(self.source, part, batch.tokens, batch.clean), self.home)

    def _gather(
        self, part: str, batch: _Batch, finished: Mapping[str, nn.Module], stage: Stage, aim: str | None, additive: bool
    ) -> None:
        """Add a batch to a stage's statistics. `aim` names the branch whose output the stage's layer gives."""
        modules = _leading(stage)
        waiting = set(modules)

        def see(name: str, inputs: Inputs, output: Tensor) -> None:
            shortfall = None
            if aim is not None:
                before = [batch.noisy, *batch.settled.values()] if additive else []
                stream = sum(hidden(state).to(output.device) for state in before if state is not None)
                shortfall = batch.wanted[aim].to(output.device) - stream - output
            stage[name].add(inputs, batch.tokens.shape, shortfall)
            waiting.discard(name)
            if not waiting:
                raise Stop

        with watching(modules, see):
            self._run_noisy(part, batch, finished)

    def _run_noisy(self, part: str, batch: _Batch, finished: Mapping[str, nn.Module]) -> State:
        """A finished branch runs once more, and is replayed from then on."""
        known = {finished[name]: moved(output, self.source.device) for name, output in batch.settled.items()}
        fresh = {name: branch for name, branch in finished.items() if branch not in known}
        with (
            replaying(known),
            watching(fresh, lambda name, _, out: batch.settled.update({name: moved(out, self.home)})),
        ):
            return advance(self.source, part, batch.tokens, batch.noisy)


def _leading(stage: Stage) -> dict[str, nn.Module]:
    """One module for each of the stage's statistics."""
    return {statistics.layer.name: statistics.layer.module for statistics in stage.values()}
