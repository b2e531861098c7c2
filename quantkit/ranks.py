"""Share one run among the processes that `torchrun` or `accelerate launch` started."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from quantkit.errors import QuantKitError

PATIENCE = timedelta(hours=12)  # the others wait while the first rank downloads or evaluates


@dataclass(frozen=True)
class Ranks:
    """Every rank walks the same blocks and must make the same calls. Only the first one writes."""

    rank: int = 0
    size: int = 1

    def map[T, U](self, function: Callable[[T], U], items: Sequence[T], device: torch.device | str = "cpu") -> list[U]:
        """`function` of every item, each computed on one rank. Tensors in the results arrive on `device`."""
        if self.size == 1:
            return [function(item) for item in items]
        try:
            mine: Any = [function(item) for item in items[self.rank :: self.size]]
        except QuantKitError as error:  # every rank raises it, so that none is left waiting
            mine = error
        torch.save(mine, buffer := io.BytesIO())
        messages: list[Any] = [None] * self.size
        dist.all_gather_object(messages, buffer.getvalue())
        shares = [torch.load(io.BytesIO(message), device, weights_only=False) for message in messages]
        for share in shares:
            if isinstance(share, QuantKitError):
                raise share
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def first[U](self, function: Callable[[], U]) -> U:
        """Call `function` on the first rank alone. Every rank gets its result."""
        return self.map(lambda _: function(), [None])[0]


@contextmanager
def launched() -> Iterator[Ranks]:
    """Join the launcher's other processes, if there are any."""
    own = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if own:
        dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Ranks()
    finally:
        if own:
            dist.destroy_process_group()


def choose_device(name: str | None = None) -> torch.device:
    """The device of this name, or else this process's GPU if there is one."""
    if name is None:
        cards = torch.cuda.device_count()
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % cards) if cards else torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise QuantKitError(f"there is no device {name!r} here") from None
