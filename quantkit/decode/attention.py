"""Attention for one new token over a static cache, and the pieces of it that a prompt needs too."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.nn.engine import has_kernels


def choose(keys: Tensor, query_heads: int) -> Callable[..., Tensor]:
    """The fastest function for a cache like `keys`."""
    if has_kernels(keys.device):
        from quantkit.kernels import attention

        if attention.fits(keys.dtype, group := query_heads // keys.shape[1], keys.shape[3]):
            return attention.Attend(keys, group)
    return attend_in_torch


def attend_in_torch(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    length: Tensor,
    rope: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    scaling: float,
    window: int | None,
) -> Tensor:
    """[B, query heads * D], after writing the new key and value at `length`.

    qkv is [B, (query heads + 2 * heads) * D], the cache [B, heads, capacity, D], the mask [B, capacity], RoPE's cosine
    and sine [B, 2, D], and `norms` the gains of q and of k with their epsilon.
    """
    batch, heads, capacity, width = keys.shape
    q, k, v = split_heads(qkv, heads, rope, norms)
    keys.index_copy_(2, length[None], k[:, :, None])
    values.index_copy_(2, length[None], v[:, :, None])

    live = int(length) + 1 if length.is_cpu else capacity  # on a GPU, asking would stall the host
    age = length - torch.arange(live, device=length.device)
    visible = mask[:, None, None, :live] & (age >= 0) & (age < (window or capacity))
    q = q.reshape(batch, heads, -1, width)  # the query heads of a group pass as its positions
    return F.scaled_dot_product_attention(q, keys[:, :, :live], values[:, :, :live], visible, scale=scaling).reshape(
        batch, -1
    )


def split_heads(
    qkv: Tensor, heads: int, rope: Tensor, norms: tuple[Tensor, Tensor, float] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [..., their heads, D], after the norms and RoPE, whose cosine and sine are [..., 2, D]."""
    qk, v = qkv.unflatten(-1, (-1, rope.shape[-1])).tensor_split([-heads], -2)
    if norms is not None:
        q, k = qk.tensor_split([-heads], -2)
        qk = torch.cat([rms_norm(q, norms[0], norms[2]), rms_norm(k, norms[1], norms[2])], -2)
    (cos, sin), (first, second) = rope.chunk(2, -2), qk.chunk(2, -1)
    q, k = (qk * cos + torch.cat([-second, first], -1) * sin).tensor_split([-heads], -2)
    return q, k, v


def rms_norm(x: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gains.shape, gains, epsilon)
