"""Counters with which a kernel's programs find the last to finish. Each use leaves them at zero."""

import functools
import itertools

import torch
from triton.experimental import gluon

from quantkit.kernels import ptx
from quantkit.kernels.launch import current_stream
from quantkit.kernels.ptx import Value

STREAMS = 128  # torch hands out fewer
COUNTERS = 4096  # for one launch


@gluon.jit
def is_last(counter: Value, count: Value) -> Value:
    """Whether this is the last of `count` warps to get here. If so, it sees all that they stored before."""
    ptx.sync_warp()
    last = ptx.from_first_lane(ptx.count_in_global(counter, count - 1, when=ptx.thread() & 31 == 0)) == count - 1
    ptx.sync_warp()
    return last


@functools.cache
def reserve(device: torch.device) -> torch.Tensor:
    """Call this before any graph is captured, or the graph would own the memory."""
    return torch.zeros(STREAMS, COUNTERS, dtype=torch.int32, device=device)


def counters(device: torch.device) -> int:
    """Their address. Each stream has its own, since streams run side by side."""
    return _for_stream(device, current_stream(device))


@functools.cache
def _for_stream(device: torch.device, stream: int) -> int:
    return reserve(device)[next(_turns(device))].data_ptr()


@functools.cache
def _turns(device: torch.device) -> "itertools.cycle[int]":
    return itertools.cycle(range(STREAMS))
