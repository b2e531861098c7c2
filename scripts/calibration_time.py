"""Time a default run on a few random blocks of a large model's shape, and extrapolate to its whole depth."""

import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import quantkit
from quantkit.pipeline import Progress

SHAPES = {"tiny": (256, 512, 4, 2, 4), "8b": (4096, 14336, 32, 8, 32), "70b": (8192, 28672, 64, 8, 80)}
WORDS = [f"w{index}" for index in range(10_000)]


def main(shape: str = "8b", blocks: int = 2, tokens: int = 128 * 2048, format: str = "lut3") -> None:
    width, inner, heads, shared_heads, depth = SHAPES[shape]
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        max_position_embeddings=8192,
    )
    with tempfile.TemporaryDirectory() as folder:
        source, text = Path(folder, "source"), Path(folder, "text.txt")
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, WORDS[0]))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(source)
        text.write_text(" ".join(random.Random(0).choices(WORDS, k=tokens + 8192)))
        recipe = quantkit.Recipe.from_dict({"format": format, "calibration": str(text), "calibration_tokens": tokens})
        seconds = timed_steps(source, recipe, Path(folder, "output"))

    for step, taken in seconds.items():
        print(f"{taken:7.2f} s  {step}")
    # The first block pays for compilation, so the last stands for those that were left out. The final check is
    # counted as if it all grew with the depth.
    each = sum(taken for step, taken in seconds.items() if step.endswith(f"layers.{blocks - 1}"))
    each += seconds["checking the result"] / blocks
    print(f"{each:.2f} s a block; {depth} blocks extrapolate to {seconds.total() + (depth - blocks) * each:.0f} s")
    if torch.cuda.is_available():
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def timed_steps(source: Path, recipe: quantkit.Recipe, output: Path) -> Counter[str]:
    seconds: Counter[str] = Counter()
    step, since = "opening", time.perf_counter()

    def lap(progress: Progress) -> None:
        nonlocal step, since
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[step] += time.perf_counter() - since
        step, since = progress.text, time.perf_counter()

    quantkit.quantize(source, recipe, output, progress=lap)
    lap(Progress(0, 0, "done"))
    return seconds


if __name__ == "__main__":
    typer.run(main)
