"""The GPU time of one layer's call, with its weight in memory and not in the cache."""

import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import nn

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
    return time_calls([functools.partial(twin, x) for twin in cold_copies(layer)])


@torch.no_grad()
def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """Microseconds a call when they run back to back in one CUDA graph: the median of its replays."""
    calls = [*calls] * -(-MIN_CALLS // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # compiles
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        marks = []
        for _ in range(REPLAYS + 1):
            graph.replay()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) / len(calls)
