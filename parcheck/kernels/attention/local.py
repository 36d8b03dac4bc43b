"""Attention on one device, and the arguments that every attention function shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

Boundaries = Tensor | Sequence[int] | None


def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens: Boundaries = None,
) -> Tensor:
    """torch's fused attention, within each packed document."""
    key, value = (with_heads(tensor, query.size(1)) for tensor in (key, value))
    attend = partial(F.scaled_dot_product_attention, is_causal=causal, scale=scale)
    if cu_seqlens is None:
        return attend(query, key, value)
    lengths = [end - start for start, end in documents(cu_seqlens, query.size(2))]
    parts = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    with without_cudnn():
        return torch.cat([attend(q, k, v) for q, k, v in parts], 2)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN compiles a kernel for each new shape, and documents bring new shapes every step."""
    backends = torch.backends.cuda
    enabled = backends.cudnn_sdp_enabled()
    backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(enabled)


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, each head repeated until there are `heads`."""
    if tensor.size(1) == heads:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, heads // tensor.size(1), -1, -1).flatten(1, 2)


def documents(cu_seqlens: Tensor | Sequence[int], length: int) -> tuple[tuple[int, int], ...]:
    """The start and end of each document that is not empty."""
    edges = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    whole_numbers = all(isinstance(edge, Integral) for edge in edges)
    if not whole_numbers or edges[:1] != [0] or edges[-1] != length or edges != sorted(edges):
        raise ValueError(
            f"cu_seqlens must be integers that rise from 0 to {length}, "
            f"the length of the whole sequence; got {edges}"
        )
    return tuple((int(start), int(end)) for start, end in pairwise(edges) if end > start)


def require_attention_shapes(
    query: Tensor, key: Tensor, value: Tensor, *, same_length: bool, enable_gqa: bool
) -> None:
    def refuse(rule: str) -> ValueError:
        q, k, v = (tuple(tensor.shape) for tensor in (query, key, value))
        return ValueError(f"{rule}; got query {q}, key {k} and value {v}")

    if any(tensor.dim() != 4 or not tensor.numel() for tensor in (query, key, value)):
        raise refuse("attention takes (batch, heads, sequence, head) tensors that are not empty")
    if key.shape[:3] != value.shape[:3]:
        raise refuse("key and value may differ only in head size")
    if (query.size(0), query.size(3)) != (key.size(0), key.size(3)):
        raise refuse("query and key need the same batch and head size")
    if query.size(1) % key.size(1):
        raise refuse(f"{query.size(1)} query heads cannot share {key.size(1)} key heads evenly")
    if query.size(1) != key.size(1) and not enable_gqa:
        raise refuse("with enable_gqa=False, query and key need the same number of heads")
    if same_length and query.size(2) != key.size(2):
        raise refuse("with causal or cu_seqlens, query and key need the same length")
    if not query.dtype == key.dtype == value.dtype:
        raise refuse(f"the dtypes differ ({query.dtype}, {key.dtype}, {value.dtype})")
