"""Quantise a model a block at a time, from its files to a new folder."""

import json
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from quantkit import __version__
from quantkit.algorithms import choose
from quantkit.checkpoint.hub import locate, name_of
from quantkit.checkpoint.manifest import MARKER, Manifest, Packed
from quantkit.checkpoint.shards import CONFIG, read_json
from quantkit.checkpoint.summary import Summary
from quantkit.checkpoint.writer import Writer, check_output
from quantkit.errors import QuantKitError
from quantkit.formats import Format
from quantkit.hf import auto
from quantkit.hf.layers import find_layers, other_weights
from quantkit.hf.lazy import LazyModel
from quantkit.hf.structure import REST
from quantkit.method import Block, Fitted, Job, Method
from quantkit.ranks import choose_device, launched
from quantkit.recipe import Recipe
from quantkit.text import check_source

SAVING_SHARE = 0.1  # of a run's time may go to saving the state that a resume needs

# Constants that old checkpoints store and that transformers now computes. GPT-2's masks alone are 50 MB.
OBSOLETE = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\bposition_ids$")


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    text: str  # the part in hand, or what the method is doing
    error: float | None = None  # of the part that was finished last


def quantize(
    model: str | Path,
    recipe: Recipe,
    output: str | Path | None = None,
    *,
    device: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: Callable[[Progress], None] = lambda progress: None,
) -> Summary:
    """Write a quantised copy of a folder or hub model. After an interruption, the same call resumes."""
    name = name_of(model)
    output = Path(output or f"{name}-{recipe.format.name}").expanduser()
    with launched() as ranks, ExitStack() as stack:
        if (place := choose_device(device)).type == "cuda":
            stack.enter_context(torch.cuda.device(place))  # Triton launches on the current device
        check_recipe(model, recipe, trust_remote_code)
        check_output(output, overwrite, locate(model, weights=False))
        source = LazyModel(locate(model), place, trust_remote_code)
        layers = find_layers(source.model)
        plan = recipe.resolve(layers, dict(source.model.named_modules()))
        manifest = Manifest({n: Packed(f, layers[n].shape) for n, f in plan.formats.items()}, recipe.to_record())

        writer = Writer(output, source.folder, _settings(source, recipe), overwrite)
        ranks.first(lambda: bool(stack.enter_context(writer)))
        replaced = sum(source.weights.headers[layers[name].key].nbytes for name in manifest.layers)
        writer.check_room(source.shards.nbytes - replaced + manifest.nbytes)
        run = _Run(writer, progress, [*source.blocks, REST])
        # A tied matrix is fitted as the head: that is where its errors cost most, and where it has inputs to go by.
        heads = {layer.origin: name for name, layer in layers.items() if layer.role == "head"}
        formats = {heads.get(name, name): format for name, format in plan.formats.items()}
        method = choose(Job(source, recipe, layers, formats, writer.scratch, ranks, run.status))
        if plan.choices:
            chosen = ranks.first(lambda: _spend_bits(method.job, plan.choices))
            formats.update({name: plan.choices[name][choice] for name, choice in chosen.items()})
            manifest.layers.update({name: Packed(formats[name], layers[name].shape) for name in chosen})
        run.walk(method)

        run.status("checking the result")
        result = _open_result(source, run.files, manifest)
        figures = method.finish(result)
        summary = Summary(
            source=name if Path(model).expanduser().exists() else str(model),
            output=output,
            loader=auto.auto_class_name(source.model),
            manifest=manifest,
            dense=plan.dense | other_weights(source.model, layers),
            bytes_before=source.shards.nbytes,
            bytes_after=result.shards.nbytes,
            figures=figures,
            notes=method.notes,
        )
        config = read_json(source.folder / CONFIG) | {"quantization_config": manifest.to_dict()}
        ranks.first(lambda: writer.copy_companions(source.folder))
        ranks.first(lambda: writer.publish(run.files, config, summary.card(source.folder)))
    return summary


class _Run:
    """The walk over the parts. Each becomes a shard."""

    def __init__(self, writer: Writer, progress: Callable[[Progress], None], parts: list[str]) -> None:
        self.writer, self.progress, self.parts = writer, progress, parts
        self.files = [writer.shard(index, len(parts)) for index in range(len(parts))]
        self.done = 0
        self.error: float | None = None
        self.next_save = 0.0

    def status(self, text: str) -> None:
        self.progress(Progress(self.done, len(self.parts), text, self.error))

    def walk(self, method: Method) -> None:
        source = method.job.source
        source.load(REST)
        if state := self.writer.load_state():
            self.done, method.notes = state["done"], state["notes"]
            method.load_state_dict(state["method"])
        else:
            self.status("checking the source")
            source.check_finite()
            method.start()
            self.save(method)
        for part in self.parts[self.done :]:
            self.status(part or "embeddings and head")
            if part == REST:
                self.step(method, part, source.model)
            else:
                with source.loaded(part) as module:
                    self.step(method, part, module)
                self.save(method)

    def step(self, method: Method, part: str, module: torch.nn.Module) -> None:
        job = method.job
        keys = set(job.source.names(part))
        fitted = method.quantize(Block(part, module, {n: f for n, f in job.plan.items() if job.layers[n].key in keys}))
        if job.ranks.rank == 0:
            self.writer.write_shard(self.done, len(self.parts), _tensors(job, part, fitted))
        job.ranks.first(lambda: None)  # no rank reads a shard before it is there
        self.done, self.error = self.done + 1, fitted.error

    def save(self, method: Method) -> None:
        """Calibration's state can be gigabytes, so it is saved less often if that is slow. A resume redoes the gap."""
        if method.job.ranks.rank == 0 and (began := time.monotonic()) >= self.next_save:
            self.writer.save_state({"done": self.done, "notes": method.notes, "method": method.state_dict()})
            self.next_save = began + (time.monotonic() - began) / SAVING_SHARE


def check_recipe(model: str | Path, recipe: Recipe, trust_remote_code: bool = False) -> None:
    """Make the checks that need no weights, before they are downloaded."""
    if recipe.calibration:
        check_source(recipe.calibration)
    config = auto.read_config(folder := locate(model, weights=False), trust_remote_code)
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        raise QuantKitError(f"{model} is quantised already; start from the original model")
    skeleton = auto.skeleton(folder, config, torch.float32, trust_remote_code)
    recipe.resolve(find_layers(skeleton), dict(skeleton.named_modules()))


def _spend_bits(job: Job, choices: dict[str, list[Format]]) -> dict[str, int]:
    """Measured once: a resumed run must keep to the formats of the shards that it has."""
    from quantkit.algorithms.budget import allocate  # rounding to nearest has no other use for calibration

    if not (record := job.scratch / "choices.json").exists():
        (draft := record.with_suffix(".draft")).write_text(json.dumps(allocate(job, choices)))
        draft.replace(record)
    return read_json(record)


def _settings(source: LazyModel, recipe: Recipe) -> dict[str, Any]:
    """All that decides the output's bytes."""

    def stamp(file: Path) -> list[Any]:
        return [file.name, file.stat().st_size, file.stat().st_mtime_ns]

    text = Path(recipe.calibration or "").expanduser()
    return recipe.to_dict() | {
        "source": [stamp(file) for file in (source.folder / CONFIG, *source.shards.files)],
        "calibration": stamp(text) if text.is_file() else recipe.calibration,
        "device": source.device.type,
        "version": [__version__, torch.__version__, transformers.__version__],
    }


def _open_result(source: LazyModel, files: list[Path], manifest: Manifest) -> LazyModel:
    """A model may use a layer in a way that nothing gave away. If the source runs on made-up input, so must this."""
    result = LazyModel(source.folder, source.device, source.trust_remote_code, files, manifest)
    result.dtype = source.dtype
    result.load(REST)
    if (failure := result.failure()) and not source.failure():
        raise QuantKitError(f"the quantised model does not run ({failure}); --skip the layers at fault")
    return result


def _tensors(job: Job, part: str, fitted: Fitted) -> dict[str, Tensor]:
    """A part's shard."""
    source = job.source
    tensors = source.state(part)
    for name, weight in fitted.weights.items():
        layer = job.layers[job.layers[name].origin or name]
        tensors |= layer.tensors(weight, like=tensors.pop(layer.key))
    if part == REST:
        tensors |= source.shards.read(key for key in source.weights.extras if not OBSOLETE.search(key))
        tensors[MARKER] = torch.empty(0)
    return tensors
