"""The last norm and an unquantised head for one token: a small model's largest read, which torch does slowly."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.cpu.inputs import widened
from quantkit.cpu.launch import load
from quantkit.cpu.layout import AHEAD, RUN
from quantkit.cpu.targets import Target, host
from quantkit.cpu.vectors import FLOATS, LANES, WRITABLE, Value, Variable, claim, fma, load_floats, loop, read_words

SHARE = 512  # rows that a thread claims at a time


@dataclass(frozen=True)
class Head:
    target: Target
    dtype: torch.dtype

    def emit(self, address: Value) -> None:
        _, rows, columns, weight, x, out = read_words(address, 6)
        size = self.dtype.itemsize
        with claim(address, rows.like(SHARE), rows) as row:
            sums = [Variable(x.constant(FLOATS, 0.0)) for _ in range(RUN // LANES)]
            with loop(rows.like(0), columns, RUN) as first:
                for index, total in enumerate(sums):
                    column = first + index * LANES
                    place = weight + (row * columns + column) * size
                    (place + AHEAD).prefetch()
                    total.set(fma(load_floats(place, self.dtype), (x + column * 4).load(FLOATS), total.get()))
            (out + row * 4).store((sums[0].get() + sums[1].get()).total())


def normed_product(x: Tensor, gains: Tensor, epsilon: float, weight: Tensor) -> Tensor | None:
    """`rms_norm(x) @ weight.T`, or None where this kernel is not the one for it."""
    target, (rows, columns) = host(), weight.shape
    plain = all(t.is_cpu and t.is_contiguous() and t.dtype == x.dtype for t in (x, gains, weight))
    fits = x.shape == (1, columns) and gains.shape == (columns,) and columns % RUN == 0
    if not (target and plain and fits and x.dtype in WRITABLE):
        return None
    inputs, out = widened(target, x, 1, columns, (gains, epsilon)), x.new_empty(1, rows, dtype=torch.float32)
    arguments = array("q", (0, rows, columns, weight.data_ptr(), inputs.buffer_info()[0], out.data_ptr()))
    load(Head(target, x.dtype))(arguments, torch.get_num_threads())
    return out.to(x.dtype)
