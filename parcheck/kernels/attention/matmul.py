"""Attention's two matrix products, with the sequence split into equal, contiguous pieces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from parcheck.kernels.attention.ring import Bundle, Ring
from parcheck.kernels.collectives import Group
from parcheck.kernels.precision import autocast_inputs, widened


def ring_qk(query: Tensor, key: Tensor, group: Group = None) -> Tensor:
    """This rank's rows of `query @ key.mT`, from (..., piece, head) pieces of both."""
    if query.shape[:-2] != key.shape[:-2] or query.size(-1) != key.size(-1):
        raise ValueError(
            f"query {tuple(query.shape)} and key {tuple(key.shape)} may differ only in length"
        )
    return _RingQK.apply(*autocast_inputs(query, key), Ring(group))


def ring_av(scores: Tensor, value: Tensor, group: Group = None) -> Tensor:
    """This rank's rows of `scores @ value`, from its rows of both."""
    ring = Ring(group)
    columns = ring.size * value.size(-2)
    if scores.shape[:-2] != value.shape[:-2] or scores.size(-1) != columns:
        raise ValueError(
            f"scores {tuple(scores.shape)} must have the batch dims of value {tuple(value.shape)} "
            f"and {columns} columns: {value.size(-2)} for each of {ring.size} ranks"
        )
    return _RingAV.apply(*autocast_inputs(scores, value), ring)


class _RingQK(torch.autograd.Function):
    """Forward passes the keys round. Backward does so again, and then their gradients."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, ring: Ring) -> Tensor:
        ctx.save_for_backward(query, key)
        ctx.ring = ring
        return _against_all(query, key, ring)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        query, key = ctx.saved_tensors
        return _mix_all(grad, key, ctx.ring), _sum_at_home(grad, query, ctx.ring), None


class _RingAV(torch.autograd.Function):
    """Forward passes the values round. Backward does so again, and then their gradients."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, value: Tensor, ring: Ring) -> Tensor:
        ctx.save_for_backward(scores, value)
        ctx.ring = ring
        return _mix_all(scores, value, ring)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        scores, value = ctx.saved_tensors
        return _against_all(grad, value, ctx.ring), _sum_at_home(scores, grad, ctx.ring), None


def _against_all(rows: Tensor, own: Tensor, ring: Ring) -> Tensor:
    """`rows @ whole.mT`, where `own` is this rank's piece of the whole."""
    products = {source: rows @ piece.mT for source, (piece,) in ring.circulate([own])}
    return torch.cat([products[source] for source in range(ring.size)], -1)


def _mix_all(weights: Tensor, own: Tensor, ring: Ring) -> Tensor:
    """`weights @ whole`."""
    columns = weights.tensor_split(ring.size, -1)
    total = widened(own.new_zeros(*weights.shape[:-1], own.size(-1)))
    for source, (piece,) in ring.circulate([own]):
        total += columns[source] @ piece
    return total.to(own.dtype)


def _sum_at_home(weights: Tensor, rows: Tensor, ring: Ring) -> Tensor:
    """This rank's piece of `weights.mT @ rows`, summed over the ranks.

    Each piece's sum starts one rank past its home and gains a term at every hop.
    """
    columns = weights.tensor_split(ring.size, -1)
    total = widened(columns[ring.ahead(-1)].mT @ rows)
    for step in range(2, ring.size + 1):
        transfer = ring.shift(Bundle.of([total]), Bundle.empty(total, [total.shape]))
        term = columns[ring.ahead(-step)].mT @ rows
        total = transfer.wait()[0] + term
    return total.to(rows.dtype)
