"""The GPU time of one layer's call, with its weight in memory and not in the cache."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

COLD_BYTES = 256 * 2**20  # five times an H100's L2
MAX_COPIES = 256
MIN_CALLS = 32  # in a graph, so that launching it weighs little
REPLAYS = 11


def cold_copies(layer: nn.Module) -> list[nn.Module]:
    """Enough copies that each has left the cache when its turn comes again."""
    size = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
    return [copy.deepcopy(layer) for _ in range(min(MAX_COPIES, COLD_BYTES // size + 1))]


def time_layer(layer: nn.Linear, tokens: int, dtype: torch.dtype = torch.bfloat16) -> float:
    """Microseconds for `layer(x)`."""
    x = torch.randn(tokens, layer.in_features, dtype=dtype, device=layer.weight.device)
    return time_calls([functools.partial(twin, x) for twin in cold_copies(layer)])[0]


@torch.no_grad()
def time_calls(*rivals: Sequence[Callable[[], object]]) -> list[float]:
    """Microseconds a call when each rival's run back to back in a CUDA graph. The rivals take turns at replays."""
    torch.cuda.empty_cache()  # the memory of earlier graphs, which a capture cannot reclaim
    stream, graphs = torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for calls in rivals:
            calls[0]()  # compiles
            graph, repeated = torch.cuda.CUDAGraph(), [*calls] * -(-MIN_CALLS // len(calls))
            graph.capture_begin()
            for call in repeated:
                call()
            graph.capture_end()
            graphs.append((graph, len(repeated)))
        marks = []
        for graph, _ in graphs * (REPLAYS + 1):
            graph.replay()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    spans = [a.elapsed_time(b) for a, b in itertools.pairwise(marks[len(graphs) - 1 :])]  # the first round warms up
    times = steady(torch.tensor(spans).view(REPLAYS, len(graphs))).tolist()
    return [1e3 * time / count for time, (_, count) in zip(times, graphs, strict=True)]


def steady(times: Tensor) -> Tensor:
    """[rounds, rivals] -> each rival's median, at the median round's clock.

    At its power limit a card's clock can drop by 15% at once, and plain medians may fall on both sides of that.
    """
    pace = times.log().mean(1, keepdim=True).exp()
    return (times / pace).median(0).values * pace.median()
