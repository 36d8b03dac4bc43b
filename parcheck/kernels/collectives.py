"""Collectives that autograd can run backwards.

They come in pairs, each the other's backward. Which one is right depends on what follows: after
`gather` and `all_reduce` every rank computes the same loss, and after `all_gather` and `copy`
each computes its own share of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None
Sizes = Sequence[int] | None


def gather(tensor: Tensor, dim: int, group: Group = None, *, sizes: Sizes = None) -> Tensor:
    """Forward joins the ranks' pieces along `dim`; backward keeps this rank's piece.

    `sizes` are the pieces' lengths. Giving them saves the collective that finds them out.
    """
    cut = dim, group, piece_sizes(tensor, dim, group, sizes)
    return _Pair.apply(tensor, lambda t: _join(t, *cut), lambda t: _keep_own(t, *cut))


def split(tensor: Tensor, dim: int, group: Group = None, *, sizes: Sizes = None) -> Tensor:
    """Forward keeps this rank's piece (by `sizes`, or as torch.chunk cuts); backward joins them."""
    cut = dim, group, _cut_sizes(tensor, dim, group, sizes)
    return _Pair.apply(tensor, lambda t: _keep_own(t, *cut), lambda t: _join(t, *cut))


def copy(tensor: Tensor, group: Group = None) -> Tensor:
    """Forward changes nothing; backward sums the ranks' gradients."""
    return _Pair.apply(tensor, _unchanged, partial(_sum, group=group))


def all_reduce(tensor: Tensor, group: Group = None) -> Tensor:
    """Forward sums the ranks' tensors; backward changes nothing."""
    return _Pair.apply(tensor, partial(_sum, group=group), _unchanged)


def all_gather(tensor: Tensor, dim: int, group: Group = None, *, sizes: Sizes = None) -> Tensor:
    """Forward is `gather`'s; backward sums the ranks' gradients and keeps this rank's piece."""
    cut = dim, group, piece_sizes(tensor, dim, group, sizes)
    return _Pair.apply(tensor, lambda t: _join(t, *cut), lambda t: _sum_own(t, *cut))


def reduce_scatter(tensor: Tensor, dim: int, group: Group = None, *, sizes: Sizes = None) -> Tensor:
    """Forward sums the ranks' tensors and keeps the piece that `split` would; backward joins."""
    cut = dim, group, _cut_sizes(tensor, dim, group, sizes)
    return _Pair.apply(tensor, lambda t: _sum_own(t, *cut), lambda t: _join(t, *cut))


def all_to_all(
    tensor: Tensor, split_dim: int, gather_dim: int, group: Group = None, *, sizes: Sizes = None
) -> Tensor:
    """Forward turns a piece along `gather_dim` into one along `split_dim`; backward turns it back.

    `sizes` are the incoming pieces' lengths, as in `gather`. `split_dim` is cut as by torch.chunk.
    """
    new = (split_dim, _cut_sizes(tensor, split_dim, group, None))
    if split_dim % tensor.dim() == gather_dim % tensor.dim():
        raise ValueError(f"split_dim {split_dim} and gather_dim {gather_dim} are the same dim")
    old = (gather_dim, piece_sizes(tensor, gather_dim, group, sizes))
    forward = partial(_recut, old=old, new=new, group=group)
    return _Pair.apply(tensor, forward, partial(_recut, old=new, new=old, group=group))


def place(group: Group) -> tuple[int, int]:
    """This rank's number in the group, and the group's size."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it was given")
    return rank, dist.get_world_size(group)


def chunk_sizes(length: int, world: int) -> list[int]:
    """The lengths that torch.chunk gives, and zeros for the ranks that it leaves out."""
    step = -(-length // world)
    return [max(0, min(step, length - rank * step)) for rank in range(world)]


def piece_sizes(piece: Tensor, dim: int, group: Group, sizes: Sizes = None) -> list[int]:
    """The length of every rank's piece: `sizes` once checked, else asked of the ranks."""
    rank, world = place(group)
    length = piece.size(dim)
    if sizes is None:
        sizes = _join(torch.tensor([length], device=piece.device), 0, group, [1] * world).tolist()
    if len(sizes) != world or min(sizes) < 0 or sizes[rank] != length:
        raise ValueError(
            f"sizes {list(sizes)} must give a length for each of {world} ranks, "
            f"and rank {rank} holds {length} along dim {dim}"
        )
    return list(sizes)


def _cut_sizes(whole: Tensor, dim: int, group: Group, sizes: Sizes) -> list[int]:
    _, world = place(group)
    length = whole.size(dim)
    if sizes is None:
        return chunk_sizes(length, world)
    if len(sizes) != world or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(
            f"sizes {list(sizes)} must give a length for each of {world} ranks "
            f"and add up to {length}, the length of dim {dim}"
        )
    return list(sizes)


class _Pair(torch.autograd.Function):
    """The backward of a pair is the pair the other way round, so gradients have gradients too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.reversed = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Pair.apply(grad, *ctx.reversed), None, None


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    total = _dense_copy(tensor)
    if place(group)[1] > 1 and total.numel():
        dist.all_reduce(total, group=group)
    return total


def _keep_own(whole: Tensor, dim: int, group: Group, sizes: list[int]) -> Tensor:
    return _dense_copy(whole.split(sizes, dim)[dist.get_rank(group)])


def _join(piece: Tensor, dim: int, group: Group, sizes: list[int]) -> Tensor:
    own = _padded(piece, dim, max(sizes))
    pieces = [own] * len(sizes)
    # Also with nothing to send: if `sizes` is wrong, the others must not be left waiting.
    if len(sizes) > 1:
        pieces = [own.new_empty(own.shape) for _ in sizes]
        dist.all_gather(pieces, own, group=group)
    return torch.cat([p.narrow(dim, 0, size) for p, size in zip(pieces, sizes, strict=True)], dim)


def _sum_own(whole: Tensor, dim: int, group: Group, sizes: list[int]) -> Tensor:
    if len(sizes) == 1 or not whole.numel():
        return _keep_own(whole, dim, group, sizes)
    terms = [_padded(piece, dim, max(sizes)) for piece in whole.split(sizes, dim)]
    total = whole.new_empty(terms[0].shape)
    dist.reduce_scatter(total, terms, group=group)
    own = sizes[dist.get_rank(group)]
    return total if own == max(sizes) else _dense_copy(total.narrow(dim, 0, own))


def _recut(
    piece: Tensor, old: tuple[int, list[int]], new: tuple[int, list[int]], group: Group
) -> Tensor:
    (old_dim, old_sizes), (new_dim, new_sizes) = old, new
    if len(old_sizes) == 1:
        return _dense_copy(piece)
    outgoing = piece.split(new_sizes, new_dim)
    shapes = [_resized(outgoing[dist.get_rank(group)], old_dim, size) for size in old_sizes]
    counts = [shape.numel() for shape in shapes]
    incoming = piece.new_empty(sum(counts))
    flat = torch.cat([part.flatten() for part in outgoing])
    dist.all_to_all_single(incoming, flat, counts, [part.numel() for part in outgoing], group=group)
    parts = zip(incoming.split(counts), shapes, strict=True)
    return torch.cat([part.view(shape) for part, shape in parts], old_dim)


def _padded(piece: Tensor, dim: int, length: int) -> Tensor:
    # gloo takes only pieces of one length, and mangles strided ones.
    if missing := length - piece.size(dim):
        piece = torch.cat([piece, piece.new_zeros(_resized(piece, dim, missing))], dim)
    return piece.contiguous()


def _resized(tensor: Tensor, dim: int, length: int) -> torch.Size:
    shape = list(tensor.shape)
    shape[dim] = length
    return torch.Size(shape)
