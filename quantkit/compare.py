"""Quantise one model in several ways, and measure each result on the same text."""

import gc
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import pipeline
from quantkit.checkpoint.hub import locate, name_of
from quantkit.checkpoint.shards import CONFIG, Shards, weight_files
from quantkit.checkpoint.writer import check_output
from quantkit.decode import optimize
from quantkit.errors import QuantKitError
from quantkit.evaluate.quality import cut_windows, score
from quantkit.evaluate.speed import measure
from quantkit.hf import load
from quantkit.recipe import Recipe
from quantkit.text import read_tokens


@dataclass(frozen=True)
class Result:
    name: str
    bits: float  # a weight of the quantised layers, scales and padding included
    bytes: int  # of the whole checkpoint
    perplexity: float
    kl: float
    tokens_per_second: float | None  # decoding one sequence, on a GPU


def compare(
    model: str | Path,
    recipes: Mapping[str, Recipe],
    data: str | Path = "wikitext2",
    context: int = 1024,
    windows: int = 16,
    *,
    keep: Path | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    status: Callable[[str], None] = lambda text: None,
) -> Iterator[Result]:
    """The original's result, and then each recipe's. Checkpoints are deleted unless `keep` names a folder for them."""
    with TemporaryDirectory(prefix="quantkit-") as scratch:
        outputs = {name: (keep or Path(scratch)) / f"{name_of(model)}-{name}" for name in recipes}
        for name, recipe in recipes.items():
            if (outputs[name] / CONFIG).exists():  # check_output would advise an option that compare lacks
                raise QuantKitError(f"{outputs[name]} exists; remove it, or choose another output")
            check_output(outputs[name], False, locate(model, weights=False))
            pipeline.check_recipe(model, recipe, trust_remote_code)
        tokenizer = load.load_tokenizer(model, trust_remote_code)
        cut = cut_windows(read_tokens(data, tokenizer, context * windows, split="test"), context)

        def judge(name: str, folder: Path, bits: float, original: bool = False) -> Result:
            status(f"{name}: scoring")
            loaded = load.load_model(folder, device, None, trust_remote_code)
            load.check_length(loaded, len(cut[0]))
            tape = _Tape(Path(scratch), loaded if original else None)
            scored = score(tape, cut) if original else score(loaded, cut, tape)
            speed = measure(optimize(loaded)).decode_tokens_per_second if loaded.device.type == "cuda" else None
            return Result(name, bits, Shards(weight_files(folder)).nbytes, scored.perplexity, scored.kl or 0.0, speed)

        largest = max(Shards(weight_files(locate(model))).headers.values(), key=Tensor.numel)
        yield judge("original", locate(model), 8.0 * largest.itemsize, original=True)
        for name, recipe in recipes.items():
            gc.collect()  # the last model's memory
            summary = pipeline.quantize(
                model,
                recipe,
                outputs[name],
                device=device,
                trust_remote_code=trust_remote_code,
                progress=lambda progress, name=name: status(f"{name}: {progress.text}"),  # type: ignore[misc]
            )
            yield judge(name, summary.output, summary.manifest.bits)
            if keep is None:
                shutil.rmtree(summary.output)


class _Tape(nn.Module):
    """Writes a model's logits to a folder, or without a model plays them back, so that the original runs only once."""

    def __init__(self, folder: Path, model: Any = None) -> None:
        super().__init__()
        self.model, self.config = model, getattr(model, "config", None)
        self.files = (folder / f"logits-{index}.pt" for index in itertools.count())

    def forward(self, **inputs: Any) -> SimpleNamespace:
        if self.model is None:
            return SimpleNamespace(logits=torch.load(next(self.files), "cpu", mmap=True))
        logits = self.model(**inputs).logits
        with next(self.files).open("wb") as file:
            torch.save(logits, file)
        return SimpleNamespace(logits=logits)
