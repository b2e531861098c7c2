"""`optimize`: transformers' `generate`, with its token-by-token loop replaced.

transformers still reads the options and builds the logits processors and stopping criteria. So an option means what it
always does, and one that the loop here cannot honour goes to transformers' own.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput

from quantkit.decode.choice import Choice
from quantkit.decode.sequence import Sequence
from quantkit.decode.steps import Steps
from quantkit.errors import QuantKitError

UNDERSTOOD = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer"}


def optimize[Model](model: Model) -> Model:
    """Make `model.generate` fast, in place. It takes the same arguments and gives the same results."""
    inner: Any = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper calls that one's `generate`
    if not isinstance(inner, GenerationMixin):
        raise QuantKitError(f"optimize needs a transformers model that can generate, not a {type(model).__name__}")
    if not isinstance(vars(inner).get("generate"), FastGenerate):
        inner.generate = FastGenerate(inner)
    return model


class FastGenerate:
    def __init__(self, model: Any) -> None:
        self.model, self.steps = model, Steps(model)
        self.custom = vars(model).get("generate")  # that the model's own repository brought

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.custom is not None:
            return self.custom(*args, **kwargs)
        # generate looks its loop up on the class, so it runs on a twin of another class with the same attributes.
        twin: Any = object.__new__(_with_fast_loop(self.model.__class__))
        object.__setattr__(twin, "__dict__", vars(self.model))
        return type(self.model).generate(twin, *args, **kwargs)


@functools.cache
def _with_fast_loop(kind: Any) -> type:
    if kind._sample is not GenerationMixin._sample:
        return kind
    members = {"_sample": _sample, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), members)


def _sample(
    twin: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    model, steps, config = twin.generate.model, twin.generate.steps, generation_config
    name = _cache_argument(arguments)
    covered = not (synced_gpus or config.output_attentions or config.output_hidden_states or config.is_assistant)
    if name is None or not covered or input_ids.device != model.device or (make := steps.maker(name)) is None:
        return model._sample(input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **arguments)

    cache = arguments[name]
    logits = steps.prefill(input_ids, config, arguments, cache)
    sequence = Sequence(
        steps, make, cache, arguments.get("attention_mask"), arguments.get("position_ids"), len(input_ids)
    )
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    running = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    choose, beside = Choice(logits_processor, config, logits, steps.shortlists), _SideStream(input_ids.device)
    while True:
        tokens = choose(input_ids, logits)
        if pads:
            tokens = tokens.where(running[:, None], config._pad_token_tensor)

        # The next step starts before the host learns whether it is needed, so the GPU never waits for the host.
        beside.catch_up()
        if ahead := input_ids.shape[1] + 1 < (stopping_criteria.max_length or math.inf):
            logits = sequence.extend(tokens)
        with beside:
            input_ids = torch.cat([input_ids, tokens], 1)
            running = running > stopping_criteria(input_ids, choose.scores)
            if streamer is not None:
                streamer.put(tokens[:, 0].cpu())
            if not running.cpu().any():
                break
    input_ids = input_ids.clone()  # into the memory of the caller's stream
    choose.close()
    sequence.close(unused=ahead, keep=config.return_dict_in_generate or getattr(cache, "_is_user_defined", False))
    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(input_ids, choose.scores, choose.logits, **{name: cache})
    return input_ids


def _cache_argument(arguments: dict[str, Any]) -> str | None:
    """Its name, if the cache is an ordinary one and the model gets no argument that a step would not pass on."""
    others = [name for name, value in arguments.items() if value is not None and name not in UNDERSTOOD]
    if len(others) != 1 or type(cache := arguments[others[0]]) is not DynamicCache or cache.offloading:
        return None
    ordinary = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return others[0] if ordinary and arguments.get("use_cache") else None


class _SideStream(torch.cuda.StreamContext):
    """Work that runs beside the next step. The host waits for it before going on. On a CPU this does nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.cuda.Stream(device) if device.type == "cuda" else None)

    def catch_up(self) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
