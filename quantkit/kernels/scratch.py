"""Counters with which a kernel's programs wait for each other. Each use leaves them at zero."""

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
def add(counter: Value, amount: Value) -> None:
    """Once for the warp."""
    ptx.sync_warp()
    ptx.add_to_count(counter, amount, when=ptx.one_lane())


@gluon.jit
def take(counter: Value, amount: Value) -> None:
    """Wait until so much has been added. The warp then sees all that those who added had stored before."""
    ptx.wait_for_count(counter, amount)
    ptx.sync_warp()
    ptx.store("global", counter, (0,), when=ptx.one_lane())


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
