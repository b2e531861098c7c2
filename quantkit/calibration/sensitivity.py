"""How much the model's predictions suffer from an error in each layer's output.

To second order, an error e in a layer's output costs KL = (g . e)**2 / 2, where g is the gradient of the
log-likelihood of a label drawn from the model itself. One sweep back through the blocks gives every layer's g.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantkit.calibration.statistics import product
from quantkit.calibration.walk import Inputs, State, advance, hidden, watching, with_hidden
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST, inside

PANEL = 2048  # outputs whose correlations are kept; a wider layer is cut into equal panels
LOGIT_ROWS = 128  # tokens whose float32 probabilities are held at a time


class NoGradient(Exception):
    """The model runs forwards only, as one does that overwrites what a backward pass needs."""


@dataclass
class Sensitivity:
    outputs: Tensor  # [panels, n, n]: the diagonal blocks of the sum of g g^T
    first: float  # the mean of |g|**2 at a window's first token, which attention uses as a sink, over that elsewhere

    def rescale(self, factors: Tensor) -> None:
        """Follow a layer whose outputs were multiplied by `factors`, [N]."""
        factors = factors.view(self.outputs.shape[:2])
        self.outputs = self.outputs / factors[:, :, None] / factors[:, None, :]


def measure(
    source: LazyModel,
    layers: Mapping[str, nn.Module],
    batches: Sequence[Tensor],
    folder: Path,
    seed: int,
    status: Callable[[str], None],
) -> None:
    """Write each block's sensitivities to `folder`. The blocks' inputs wait there too, so memory holds one block's."""
    states: list[State] = [None] * len(batches)
    for block in source.blocks:
        status(f"sensitivity, forward: {block}")
        torch.save(states, folder / f"{block}.inputs")
        with source.loaded(block), torch.no_grad():
            states = [advance(source, block, *pair) for pair in zip(batches, states, strict=True)]

    status("sensitivity: the head")
    generator = torch.Generator(source.device).manual_seed(seed)
    gradients = [
        _backward(source, REST, tokens, state, partial(logit_gradient, generator=generator))
        for tokens, state in zip(batches, states, strict=True)
    ]
    for block in reversed(source.blocks):
        status(f"sensitivity, backward: {block}")
        states = torch.load(folder / f"{block}.inputs", source.device)
        (folder / f"{block}.inputs").unlink()
        tally = _Tally()
        with source.loaded(block), watching({n: m for n, m in layers.items() if inside(n, [block])}, tally.watch):
            for index, (tokens, state) in enumerate(zip(batches, states, strict=True)):
                tally.shape = tokens.shape
                gradients[index] = _backward(source, block, tokens, state, gradients[index])
        torch.save(tally.stored(), folder / f"{block}.sensitivity")


def load(folder: Path, block: str, device: torch.device) -> dict[str, Sensitivity]:
    """By layer name. A layer that no token reached has none."""
    stored = torch.load(folder / f"{block}.sensitivity", device)
    return {name: Sensitivity(outputs.float(), first) for name, (outputs, first) in stored.items()}


class _Tally:
    """Sums the gradients at one block's layers."""

    def __init__(self) -> None:
        self.shape = torch.Size()  # of the tokens in hand
        self.outputs: dict[str, Tensor] = {}
        self.energy: dict[str, list[Tensor]] = defaultdict(list)  # |g|**2 of each batch, [B, T]

    def watch(self, name: str, inputs: Inputs, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # as in DeepSeek's indexer, which only picks tokens
            return output
        output = output if output.requires_grad else output.requires_grad_().clone()
        output.register_hook(lambda gradient: self._add(name, gradient))
        return output

    def _add(self, name: str, gradient: Tensor) -> None:
        width = gradient.shape[-1]
        size = next(size for size in range(min(width, PANEL), 0, -1) if width % size == 0)
        panels = gradient.reshape(-1, width).split(size, 1)
        self.outputs[name] = torch.stack([product(panel, panel) for panel in panels]) + self.outputs.get(name, 0)
        if gradient.shape[:-1].numel() == self.shape.numel():  # an expert sees only some tokens
            self.energy[name].append(gradient.float().square().sum(-1).reshape(self.shape))

    def stored(self) -> dict[str, tuple[Tensor, float]]:
        """The damping that these matrices get dwarfs bfloat16's rounding."""
        return {name: (outputs.bfloat16(), self._first(name)) for name, outputs in self.outputs.items()}

    def _first(self, name: str) -> float:
        if not self.energy[name]:
            return 1.0
        first, others = (torch.cat([e[:, at].flatten() for e in self.energy[name]]) for at in (0, slice(1, None)))
        return (first.mean() / others.mean()).nan_to_num(1.0, 1.0).item()


def _backward(
    source: LazyModel, part: str, tokens: Tensor, state: State, at_output: Tensor | Callable[[Tensor], Tensor]
) -> Tensor:
    """The gradient at a part's input, or nothing useful for the first block, whose input is the tokens."""
    leaf = torch.empty(0) if state is None else hidden(state).detach().requires_grad_()
    # A GPU's fused attention adds up its gradients in no fixed order, and the same command must give the same bytes.
    with torch.enable_grad(), nullcontext() if source.device.type == "cpu" else sdpa_kernel(SDPBackend.MATH):
        state = None if state is None else with_hidden(state, leaf)
        output = hidden(advance(source, part, tokens, state))
        if output.requires_grad:
            try:
                output.backward(at_output(output.detach()) if callable(at_output) else at_output)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise NoGradient from error
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def logit_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A draw with the covariance of a sampled label's gradient, diag(p) - p p^T, but without its heavy tails."""
    vocabulary, gradient = logits.shape[-1], torch.empty_like(logits)
    rows = logits.shape[:-1].numel()
    signs = torch.randint(2, (vocabulary + rows,), generator=generator, device=logits.device) * 2.0 - 1
    shifted = signs.unfold(0, vocabulary, 1)[:rows]  # a view: each token gets the same signs, one place further on
    for out, some, sign in zip(
        *(t.reshape(rows, -1).split(LOGIT_ROWS) for t in (gradient, logits, shifted)), strict=True
    ):
        probability = some.float().softmax(-1)
        draw = probability.sqrt().mul_(sign)
        out.copy_(draw.addcmul_(probability, draw.sum(1, keepdim=True), value=-1))
    return gradient
