"""Where the microseconds of one decoding step go, on a model of Llama 3's shape with random weights."""

import argparse
import itertools
import statistics

import torch

import quantkit
from quantkit.evaluate.shapes import SHAPES, random_model

KERNELS = "norm and q, k, v", "attention", "output and residual", "norm, gate, up and SiLU", "down and residual"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8b", choices=SHAPES)
    parser.add_argument("--format", default="lut3")
    parser.add_argument("--context", type=int, default=256)
    args = parser.parse_args()

    model = quantkit.optimize(random_model(args.shape, args.format))
    prompt = torch.randint(1, 1000, (1, args.context), device="cuda")
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    model.generate(prompt, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model.generate(prompt, **options).cpu()

    # Kernels overlap, so each is given the time from the end of the one before to its own end.
    ends = sorted((event.time_range.end, event.name) for event in profile.events() if event.device_type.name == "CUDA")
    spans = [end - before for (before, _), (end, _) in itertools.pairwise(ends)]
    firsts = [i - 1 for i, (_, name) in enumerate(ends[1:]) if name == "attention"]  # of each block
    blocks = model.config.num_hidden_layers
    step, after = firsts[-3 * blocks : -2 * blocks], firsts[-2 * blocks]
    total = sum(spans[step[0] : after])
    head = max(spans[step[-1] + len(KERNELS) : after])
    times = [statistics.median(spans[first + i] for first in step) for i in range(len(KERNELS))]
    for name, us in zip(KERNELS, times, strict=True):
        print(f"{name:26} {us:7.1f} x {blocks}")
    print(f"{'last norm and head':26} {head:7.1f}")
    print(f"{'the rest':26} {total - head - blocks * sum(times):7.1f}")
    print(f"{'step':26} {total:7.1f}")


if __name__ == "__main__":
    main()
