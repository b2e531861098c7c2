"""Time QuantLinear against cuBLAS bf16 and other people's 4-bit kernels, in one run on one GPU."""

import argparse
import functools
import statistics

import torch
from peer_kernels import PEERS

from quantkit.evaluate.shapes import random_layer
from quantkit.evaluate.timing import cold_copies, time_calls


def time_shape(names: list[str], shape: tuple[int, int], token_counts: list[int]) -> torch.Tensor:
    """[names, token counts]."""
    layers = [
        PEERS[name](*shape) if name in PEERS else random_layer(shape, None if name == "bf16" else name)
        for name in names
    ]
    rivals, times = [cold_copies(layer) for layer in layers], []
    for tokens in token_counts:
        x = torch.randn(tokens, shape[1], dtype=torch.bfloat16, device="cuda")
        times.append(time_calls(*([functools.partial(twin, x) for twin in copies] for copies in rivals)))
    return torch.tensor(times).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["lut3", "int4", "int8"])
    parser.add_argument("--peers", nargs="+", default=[], choices=PEERS)
    parser.add_argument(
        "--shapes", nargs="+", default=["8192x8192", "4096x4096", "28672x4096", "4096x14336"], help="NxK"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 1024])
    args = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}: microseconds at {' / '.join(map(str, args.tokens))} tokens")
    names, tables = ["bf16", *args.peers, *args.formats], []
    for shape in args.shapes:
        n, k = map(int, shape.split("x"))
        tables.append(time_shape(names, (n, k), args.tokens))
        for name, row in zip(names, tables[-1], strict=True):
            print(f"{shape:12} {name:9}", " / ".join(f"{us:.2f}" for us in row), flush=True)

    times = dict(zip(names, torch.stack(tables, 1), strict=True))  # each [shapes, token counts]
    fastest = torch.stack([times[name] for name in args.peers or ["bf16"]]).amin(0)
    print(f"Speed-up over {'the fastest peer' if args.peers else 'bf16'}, as geometric mean (worst):")
    for name in args.formats:
        columns = (fastest / times[name]).T.tolist()
        print(f"{name:9}", " / ".join(f"{statistics.geometric_mean(c):.2f} ({min(c):.2f})" for c in columns))


if __name__ == "__main__":
    main()
