"""Time a mixture of Qwen3-30B-A3B's shape: quantkit's experts against each of transformers' graph-safe bf16 paths."""

import argparse
import copy
import functools

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from quantkit.evaluate.timing import time_calls
from quantkit.formats import get_format
from quantkit.hf import experts
from quantkit.nn.experts import QuantExperts

WIDTH, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="lut3")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16])
    args = parser.parse_args()

    torch.set_default_device("cuda")
    config = Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=INNER, num_experts=EXPERTS)
    dense = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
    quantised = copy.deepcopy(dense)
    for name, weight in dense.named_parameters():
        delattr(quantised, name)
        setattr(quantised, name, QuantExperts.from_dense(weight.normal_(std=0.02), get_format(args.format)))

    for tokens in args.tokens:
        x, weights = torch.randn(tokens, WIDTH).bfloat16(), torch.rand(tokens, TOP_K).bfloat16()
        # The calls go through all the experts in turn, so none is still in the cache.
        routings = torch.stack([torch.randperm(EXPERTS).view(-1, TOP_K) for _ in range(tokens)], 1)
        times = {}
        for path in ("grouped_mm", "batched_mm", args.format):
            config._experts_implementation_internal = path
            run = functools.partial(experts.forward, quantised) if path == args.format else dense
            times[path] = time_calls([functools.partial(run, x, chosen, weights) for chosen in routings])[0]
        print(f"{tokens} tokens:", ", ".join(f"{path} {us:.1f} us" for path, us in times.items()))


if __name__ == "__main__":
    main()
