"""Replaying a function's kernels as a CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[], Tensor]


def capture(function: Function, device: torch.device) -> Function | None:
    """Run `function` once, and return what replays it into the same result. None if it makes the host wait."""
    with torch.cuda.device(device):
        stream, graph, result = torch.cuda.Stream(), torch.cuda.CUDAGraph(), None
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if _runs_without_waiting(function):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    result = function()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
    if result is None:
        return None

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _runs_without_waiting(function: Function) -> bool:
    """This run also compiles the kernels."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return not any("called a synchronizing" in str(warning.message) for warning in caught)
