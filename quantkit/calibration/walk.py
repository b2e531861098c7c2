"""Run one block of any causal language model, with no other block in memory.

The model's own `forward` does the work, so masks, positions and whatever else a family passes to its blocks are
right by construction. The blocks that are not wanted just hand back what the previous one is known to give.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST

Inputs = tuple[Any, ...]  # a call's arguments, in order
State = Any  # what a module returns: the hidden states [B, T, width], alone or first in a tuple


class Stop(Exception):
    """Raised by a hook that has seen all it needs, to cut a forward pass short."""


def advance(source: LazyModel, part: str, tokens: Tensor, state: State) -> State:
    """A block's output, given that of the block before it (None for the first). For REST, the last part, the logits."""
    model, outputs = source.model, []

    def finish(module: nn.Module, inputs: Any, output: State) -> None:
        outputs.append(output)
        raise Stop

    earlier = source.blocks if part == REST else source.blocks[: source.blocks.index(part)]
    with ExitStack() as stack, suppress(Stop):
        stack.enter_context(replaying(dict.fromkeys(map(model.get_submodule, earlier), moved(state, source.device))))
        if part != REST:
            stack.enter_context(model.get_submodule(part).register_forward_hook(finish))
        return model(input_ids=tokens.to(source.device), use_cache=False).logits
    return outputs[0] if outputs else None


def can_walk(source: LazyModel, tokens: Tensor) -> bool:
    """Whether a block at a time gives the whole model's logits. It does not where blocks share more than a stream."""
    try:
        with source.streamed() as model:
            expected = model(input_ids=tokens.to(source.device), use_cache=False).logits
        state = None
        for block in source.blocks:
            with source.loaded(block):
                state = advance(source, block, tokens, state)
        logits = advance(source, REST, tokens, state)
        return logits.shape[:2] == tokens.shape and torch.allclose(logits, expected, rtol=0.02, atol=0.02)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # it wants more than tokens
        return False


@contextmanager
def replaying(outputs: Mapping[nn.Module, State]) -> Iterator[None]:
    """These modules give these outputs, and compute nothing."""
    for module, output in outputs.items():
        module.forward = lambda *args, _output=output, **kwargs: _output
    try:
        yield
    finally:
        for module in outputs:
            del module.forward


@contextmanager
def watching(modules: Mapping[str, nn.Module], see: Callable[[str, Inputs, State], Any]) -> Iterator[None]:
    """Call `see(name, inputs, output)` whenever one of these modules has run. What it returns replaces the output."""

    def hook(name: str, module: nn.Module, args: Inputs, kwargs: dict[str, Any], output: State) -> Any:
        return see(name, (*args, *kwargs.values()), output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def hidden(state: State) -> Tensor:
    return state if isinstance(state, Tensor) else state[0]


def with_hidden(state: State, tensor: Tensor) -> State:
    return tensor if isinstance(state, Tensor) else type(state)([tensor, *state[1:]])


def moved(state: State, device: torch.device) -> State:
    """A copy, since some blocks write into their inputs."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), state)
