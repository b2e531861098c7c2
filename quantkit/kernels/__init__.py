"""Triton kernels: the loops, one decoder a format, and the layout that they read."""

import torch

from quantkit.formats import Format, Shape


def cuda_engine(format: Format, shape: Shape, device: torch.device) -> None:
    return None
