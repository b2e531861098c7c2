"""Which step can run a model, and keeping the fused one between calls."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from quantkit.decode.choice import Shortlist
from quantkit.decode.fused import FusedModel, FusedStep
from quantkit.decode.step import GeneralStep, Step
from quantkit.hf.anatomy import dissect

HEADROOM = 512  # tokens, or a quarter of the length if that is more. A cache that fills up is replaced.

Maker = Callable[[int, int], Step]  # batch, capacity


class Steps:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._fingerprint: object = None
        self._fused: FusedModel | None = None
        self._idle: list[Step] = []  # a step in use is not here, so two threads never share one
        self.shortlists: list[Shortlist] = []  # likewise

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """A copy of the model captures graphs of its own."""
        return Steps, (self.model,)

    def maker(self, cache_argument: str) -> Maker | None:
        """None where only transformers' own loop would do what the user has set up."""
        model, device, modules = self.model, self.model.device, [*self.model.modules()]
        if model.training or torch.is_autocast_enabled(device.type) or any(map(_is_watched, modules)):
            return None
        if any(p.device != device or type(p.data) is not Tensor for p in _tensors(modules, "_parameters")):
            return None
        if self._fingerprint != _fingerprint(modules):
            self._idle, self._fused = [], None
            uniform = {p.dtype for p in model.parameters() if p.dim() == 1 and p.numel() > 1} == {model.dtype}
            if uniform and (anatomy := dissect(model)):
                self._fused = FusedModel(anatomy)
            self._fingerprint = _fingerprint(modules)
        if self._fused is not None:
            return partial(FusedStep, model, parts=self._fused)
        return partial(GeneralStep, model, cache_argument=cache_argument) if _can_be_a_graph(model) else None

    def prefill(self, tokens: Tensor, config: Any, arguments: dict[str, Any], cache: Cache) -> Tensor:
        """The logits after the prompt. transformers runs it unless it is new text in which no token is hidden."""
        fused, mask, positions = self._fused, arguments.get("attention_mask"), arguments.get("position_ids")
        if (
            fused is None
            or cache.get_seq_length()
            or config.prefill_chunk_size is not None
            or arguments.get("inputs_embeds") is not None
            or any(tokens.shape[1] > (block.window or math.inf) for block in fused.anatomy.blocks)
            or (mask is not None and (mask.shape != tokens.shape or not mask.all()))
        ):
            return self.model._prefill(tokens, config, arguments).logits[:, -1]
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return fused.prefill(tokens, positions, cache)

    def take(self, make: Maker, batch: int, length: int) -> Step:
        """A step with room for more than `length` tokens."""
        idle, self._idle = self._idle, []
        while idle:
            if (step := idle.pop()).batch == batch and step.capacity > length:
                return step
            del step  # frees its cache before the new one is made
        return make(batch, (length + max(HEADROOM, length // 4)) // 64 * 64)

    def give_back(self, step: Step) -> None:
        """A general step is not kept: its graph froze whatever Python decided, such as which adapter is on."""
        if isinstance(step, FusedStep) and step.parts is self._fused:
            self._idle = [step]


def _tensors(modules: list[Any], kind: str) -> list[Tensor]:
    """Every call of `generate` looks at them all, and torch's own walks take milliseconds."""
    return [tensor for module in modules for tensor in getattr(module, kind).values() if tensor is not None]


def _fingerprint(modules: list[Any]) -> object:
    """Changes when a module is swapped or a tensor moves, either of which leaves a graph stale."""
    tensors = _tensors(modules, "_parameters") + _tensors(modules, "_buffers")
    return [id(module) for module in modules], [tensor.data_ptr() for tensor in tensors]


def _is_watched(module: torch.nn.Module) -> bool:
    """Hooks and patched forwards expect to run at every token. transformers' own only record outputs on request."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return "forward" in vars(module) or any(not hook.__module__.startswith("transformers.") for hook in hooks)


def _can_be_a_graph(model: Any) -> bool:
    """The model takes a static cache, and needs nothing from one step to the next but that."""
    usual = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    return (
        model.device.type == "cuda"
        and model._can_compile_fullgraph
        and model.config._attn_implementation in ("sdpa", "eager")
        and "position_ids" in inspect.signature(model.forward).parameters
        and all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in usual)
    )
