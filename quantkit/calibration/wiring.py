"""How a block is wired, found by running a few tokens through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from quantkit.calibration.walk import Inputs, State, hidden, watching
from quantkit.hf.layers import Experts, Layer
from quantkit.hf.structure import inside

TOLERANCE = 0.02  # for a sum taken in 16 bits


@dataclass(frozen=True)
class Branch:
    """A child of the block that has matrices, such as the attention."""

    name: str
    inner: list[str]  # its layers to quantise, but for the writer
    writers: list[str]  # the layer whose output is the branch's, if there is one


@dataclass(frozen=True)
class Wiring:
    branches: list[Branch]  # in the order in which they run
    leaders: dict[str, str]  # for each layer, the first one that reads the same tensor
    additive: bool  # the block's output is its input plus its branches' outputs

    @classmethod
    def trace(cls, name: str, block: nn.Module, layers: Mapping[str, Layer], run: Callable[[], State]) -> Self:
        """`run` sends a batch through the block."""
        children = {f"{name}.{key}": child for key, child in block.named_children()}
        children = {key: child for key, child in children.items() if any(p.dim() > 1 for p in child.parameters())}
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def see(key: str, arguments: Inputs, output: State) -> None:
            inputs[key] = arguments[0]
            if isinstance(output, Tensor | tuple | list):
                outputs[key] = hidden(output).clone()

        with watching({name: block} | children | {key: layer.module for key, layer in layers.items()}, see):
            run()

        branches, plain = [], [key for key in inputs if key in layers and not isinstance(layers[key], Experts)]
        for child in dict.fromkeys([key for key in (*inputs, *children) if key in children]):
            own = [layer for layer in layers if inside(layer, [child])]
            writers = [layer for layer in plain if layer in own and _same(outputs[layer], outputs.get(child))][-1:]
            branches.append(Branch(child, [layer for layer in own if layer not in writers], writers))
        leaders = {layer: next(first for first in plain if inputs[first] is inputs[layer]) for layer in plain}
        terms = [inputs.get(name), *(outputs.get(child) for child in children)]
        total = outputs.get(name)
        additive = all(_alike(term, total) for term in terms) and _near(sum(terms), total)  # type: ignore[arg-type]
        return cls(branches, {layer: leaders.get(layer, layer) for layer in layers}, additive)


def _alike(a: Tensor | None, b: Tensor | None) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and a.equal(b)


def _near(a: Tensor, b: Tensor) -> bool:
    """Judged by the typical token, since a few have huge values."""
    return bool(((a - b).float().norm(dim=-1) / b.float().norm(dim=-1)).median() < TOLERANCE)
