"""Tokens a second through `generate`, on a model of Llama 3's shape with random weights."""

import argparse

import quantkit
from quantkit.evaluate.shapes import SHAPES, random_model
from quantkit.evaluate.speed import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8b", choices=SHAPES)
    parser.add_argument("--format", help="bf16 if left out")
    parser.add_argument("--head", help="the head's format; bf16 if left out")
    parser.add_argument("--loop", default="optimize", choices=["optimize", "eager", "compile"])
    parser.add_argument("--runs", nargs="+", default=["1x128+256"], help="BATCHxPROMPT+NEW")
    args = parser.parse_args()

    model = random_model(args.shape, args.format, args.head)
    if args.loop == "optimize":
        quantkit.optimize(model)
    elif args.loop == "compile":
        model.generation_config.cache_implementation = "static"
    for run in args.runs:
        speed = measure(model, *map(int, run.replace("+", "x").split("x")))
        print(
            f"{args.shape} {args.format or 'bf16'}, head {args.head or 'bf16'}, {args.loop}, {run}:",
            f"{speed.decode_tokens_per_second:.0f} tokens/s, {speed.gigabytes_per_second:.0f} GB/s,",
            f"first token {1e3 * speed.first_token_seconds:.0f} ms, first call {speed.first_call_seconds:.1f} s",
        )


if __name__ == "__main__":
    main()
