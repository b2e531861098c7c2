"""Scale a layer's input channels up, and the module that feeds them down, so that the model computes the same.

Channels with large weights round finely and channels with small inputs too, so the scales trade one for the other.
AWQ and SmoothQuant propose scales; here the best proposal is picked by trial and folded into the weights.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from quantkit.formats import Format
from quantkit.formats.activations import ACTIVATIONS
from quantkit.hf.families import Feed
from quantkit.method import Job

SAMPLE_TOKENS = 4096
TRIAL_ROWS = 128  # of each reader, on which a proposal is tried
LIMIT = 2.0**6  # on a scale and its inverse, so that nothing leaves float16's range

Proposer = Callable[[Tensor, Tensor], Iterable[Tensor]]  # inputs [T, K] and weights [N, K] -> scales [K] to try


def foldable(job: Job, feed: Feed) -> bool:
    """A layer that stays dense must stay as it is."""
    return all(name in job.plan for name in (*feed.readers, feed.source) if name in job.layers)


def search(job: Job, feed: Feed, inputs: Tensor, proposers: Iterable[Proposer]) -> Tensor:
    """A scale for each of the source's outputs that the readers see: the proposal that rounds best, or ones."""
    inputs, channels = inputs.float(), _channels(job, feed)
    readers = {name: job.layers[name].weight for name in feed.readers}
    proposals = [scales for propose in proposers for scales in propose(inputs, torch.cat([*readers.values()]).float())]
    # Inputs that come from one output must share a scale: their geometric mean.
    members = channels.argsort(stable=True).view(int(channels.max()) + 1, -1)
    logs = [scales.log()[members].mean(1).nan_to_num(0.0, 0.0, 0.0) for scales in proposals]
    candidates = [(log - log.median()).exp().clamp(1 / LIMIT, LIMIT) for log in (torch.zeros_like(logs[0]), *logs)]
    trials = [_Trial(job.plan[name], weight, inputs) for name, weight in readers.items()]
    return min(candidates, key=lambda scales: _error(inputs, trials, scales[channels]))


def fold(job: Job, feed: Feed, scales: Tensor) -> Tensor:
    """Divide the source's last outputs by `scales`, and multiply the readers' columns. Returns each output's factor."""
    model, count = job.source.model, len(scales)
    if feed.source in job.layers:
        rows = job.layers[feed.source].weight
        rows[-count:] = rows[-count:] / scales[:, None]
    else:  # the readers get the scales that the gain can hold, once it is rounded as the checkpoint will have it
        key = f"{feed.source}.weight"
        rows, stored = model.get_parameter(key).data, job.source.weights.headers[key]
        gain = rows.float() + feed.offset
        rows.copy_((gain / scales - feed.offset).to(stored.dtype))
        scales = (gain / (rows.float() + feed.offset)).nan_to_num(1.0, 1.0, 1.0).where(gain != 0, scales)
    if (bias := getattr(model.get_submodule(feed.source), "bias", None)) is not None:
        bias.data[-count:] = bias[-count:] / scales
    for name in feed.readers:
        weight = job.layers[name].weight
        weight.copy_(weight * scales[_channels(job, feed)])
    return torch.cat([scales.new_ones(len(rows) - count), 1 / scales])


def _channels(job: Job, feed: Feed) -> Tensor:
    return feed.channels(job.layers[feed.readers[0]].shape[1], job.source.model.config.get_text_config()).to(job.device)


class _Trial:
    """Some rows of one reader, and their true outputs, which no proposal changes."""

    def __init__(self, format: Format, weight: Tensor, inputs: Tensor) -> None:
        self.format, self.weight = format, weight[:: -(-len(weight) // TRIAL_ROWS)].float()
        self.exact = inputs @ self.weight.T
        self.sizes = self.exact.square().sum(1)


def _error(inputs: Tensor, trials: Sequence[_Trial], scales: Tensor) -> float:
    """How far the readers' outputs move when weights, and inputs if the format says so, are scaled and rounded."""
    scaled, total = inputs / scales, 0.0
    importance = scaled.square().mean(0)
    kinds = {trial.format.activations for trial in trials}
    rounded = {kind: ACTIVATIONS[kind](scaled) if kind else scaled for kind in kinds}
    for trial in trials:
        weight = trial.format.quantize(trial.weight * scales, importance).dequantize()
        error = (rounded[trial.format.activations] @ weight.T).sub_(trial.exact)
        # Relative for each token, or the few whose outputs are huge would decide alone.
        total += (error.square_().sum(1) / trial.sizes).nan_to_num(0.0, 0.0).mean().item()
    return total
