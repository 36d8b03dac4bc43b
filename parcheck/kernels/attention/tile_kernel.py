"""Attention over one tile, with its log-sum-exp: fused wherever torch has a kernel for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from parcheck.kernels.attention.local import with_heads
from parcheck.kernels.precision import widened
from parcheck.kernels.private import Attended, Backward, fused_attention


def attend(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    """The backward takes the `out` and `lse` of whole rows, and gives this tile's share."""
    query, key, value = _dense(query, key, value)
    kernel = fused_attention(query, key, value, causal) or _unfused
    out, lse, backward = kernel(query, key, value, causal, scale)
    return out, lse, partial(_grouped_backward, backward)


def _dense(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    key, value = (with_heads(tensor, query.size(1)) for tensor in (key, value))
    return query.contiguous(), key.contiguous(), value.contiguous()


def _grouped_backward(
    backward: Backward, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Sequence[Tensor]:
    lse = lse.clone(memory_format=torch.contiguous_format)  # a slice of it may be misaligned
    dq, dk, dv = backward(grad.contiguous(), *_dense(q, k, v), out.contiguous(), lse)
    if k.size(1) != q.size(1):
        dk, dv = (shared.unflatten(1, (k.size(1), -1)).sum(2) for shared in (dk, dv))
    return dq, dk, dv


def _unfused(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    def scores(q: Tensor, k: Tensor) -> Tensor:
        products = q @ k.mT * scale
        if causal:
            future = q.new_ones(products.shape[2:], dtype=torch.bool).triu(1)
            products.masked_fill_(future, -torch.inf)
        return products

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = map(widened, tensors)
        p = (scores(q, k) - lse.unsqueeze(-1)).exp()
        ds = p * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
        return [d.to(tensors[0].dtype) for d in (ds @ k, ds.mT @ q, p.mT @ grad)]

    s = scores(widened(query), widened(key))
    return s.softmax(-1) @ widened(value), s.logsumexp(-1), backward
