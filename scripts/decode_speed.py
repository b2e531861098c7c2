"""Tokens a second through `generate`, on a model of Llama 3's shape with random weights."""

import argparse
from typing import Any

from peer_kernels import TorchInt4
from torch import nn

import quantkit
from quantkit.evaluate.shapes import SHAPES, random_model
from quantkit.evaluate.speed import measure


def build(shape: str, format: str | None, head: str | None, loop: str) -> Any:
    model = random_model(shape, None if format == "torch-int4" else format, head)
    if format == "torch-int4":
        for name, layer in [*model.model.named_modules()]:
            if isinstance(layer, nn.Linear):
                model.model.set_submodule(name, TorchInt4(*layer.weight.shape))
    if loop == "compile":
        model.generation_config.cache_implementation = "static"
    return quantkit.optimize(model) if loop == "optimize" else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8b", choices=SHAPES)
    parser.add_argument("--format", help="bf16 if left out; torch-int4 is torch's own kernel")
    parser.add_argument("--head", help="the head's format; bf16 if left out")
    parser.add_argument("--loop", default="optimize", choices=["optimize", "eager", "compile"])
    parser.add_argument("--runs", nargs="+", default=["1x128+256"], help="BATCHxPROMPT+NEW")
    parser.add_argument("--sample", action="store_true", help="with temperature 0.7, top-k 50 and top-p 0.9")
    args = parser.parse_args()

    model = build(args.shape, args.format, args.head, args.loop)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9} if args.sample else {}
    for run in args.runs:
        speed = measure(model, *map(int, run.replace("+", "x").split("x")), **options)
        print(
            f"{args.shape} {args.format or 'bf16'}, head {args.head or 'bf16'}, {args.loop}, {run}:",
            f"{speed.decode_tokens_per_second:.0f} tokens/s, {speed.gigabytes_per_second:.0f} GB/s,",
            f"first token {1e3 * speed.first_token_seconds:.0f} ms, first call {speed.first_call_seconds:.1f} s,",
            f"peak {speed.peak_memory_bytes / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    main()
