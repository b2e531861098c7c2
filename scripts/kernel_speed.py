"""Time QuantLinear against cuBLAS bf16 and other people's 4-bit kernels, in one run on one GPU."""

import argparse
import functools
import statistics

import torch
from peer_kernels import PEERS

from quantkit.evaluate.shapes import random_layer
from quantkit.evaluate.timing import cold_copies, time_calls


def time_row(name: str, shape: tuple[int, int], token_counts: list[int]) -> list[float]:
    layer = PEERS[name](*shape) if name in PEERS else random_layer(shape, None if name == "bf16" else name)
    copies = cold_copies(layer)
    inputs = (torch.randn(tokens, shape[1], dtype=torch.bfloat16, device="cuda") for tokens in token_counts)
    return [time_calls([functools.partial(twin, x) for twin in copies]) for x in inputs]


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
    times: dict[str, list[list[float]]] = {name: [] for name in ["bf16", *args.peers, *args.formats]}
    for shape in args.shapes:
        n, k = map(int, shape.split("x"))
        for name, rows in times.items():
            rows.append(time_row(name, (n, k), args.tokens))
            print(f"{shape:12} {name:9}", " / ".join(f"{us:.1f}" for us in rows[-1]), flush=True)

    rivals = torch.tensor([times[name] for name in args.peers or ["bf16"]]).amin(0)
    print(f"Geometric mean of the speed-up over {'the fastest peer' if args.peers else 'bf16'}:")
    for name in args.formats:
        ratios = (rivals / torch.tensor(times[name])).T.tolist()
        print(f"{name:9}", " / ".join(f"{statistics.geometric_mean(column):.2f}" for column in ratios))


if __name__ == "__main__":
    main()
