"""Attention from its definition, a block of queries at a time, in memory that is linear in length.

In float64 it is the truth. In 16 bits it rounds where a fused kernel does, and gives the noise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from parcheck.hooks.interception import aside, without_autocast
from parcheck.judge.limits import few_elements

# How many scores exist at once. A GPU needs large blocks to be busy, and a CPU likes its cache.
SCORES_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 22}


@dataclass(frozen=True)
class Block:
    """Some queries of (batch, heads, queries)."""

    batch: slice
    heads: slice
    rows: slice

    def of(self, tensor: Tensor, columns: int) -> Tensor:
        """This block's part of a tensor that broadcasts to (batch, heads, queries, keys)."""
        parts = (self.batch, self.heads, self.rows, slice(columns))
        sized = zip(parts, tensor.shape, strict=True)
        return tensor[tuple(part if size > 1 else slice(None) for part, size in sized)]


Modify = Callable[[Tensor, Block], Tensor]


@dataclass
class Attention:
    scale: float
    causal: bool = False
    on_scores: Modify | None = None  # masks and biases
    on_weights: Modify | None = None  # dropout
    statistics: bool = False  # whether to return each query's log-sum-exp and largest score too
    is_fused: bool = True  # or else the scores and weights are rounded, as with plain matmuls

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Attend. Tensors are (batch, heads, length, head), and query heads may share key heads."""
        batch, heads, length, _ = query.shape
        key, value = (_with_heads(t, heads).expand(batch, -1, -1, -1) for t in (key, value))
        rows = max(1, scores_at_once(query) // max(1, key.size(2)))
        if batch * heads * length <= rows:
            everything = Block(slice(0, batch), slice(0, heads), slice(0, length))
            return self._attend(everything, query, key, value)

        # Split, not sliced: the backward pass of each slice would fill a whole tensor with zeros.
        together = max(1, rows // length)
        groups = product(range(batch), range(0, heads, together))
        splits = (
            [h for b in t.split(1) for h in b.split(together, 1)] for t in (query, key, value)
        )
        results = []
        for (b, h), queries, keys, values in zip(groups, *splits, strict=True):
            parts = []
            for start, own in zip(range(0, length, rows), queries.split(rows, 2), strict=True):
                block = Block(
                    slice(b, b + 1), slice(h, h + own.size(1)), slice(start, start + own.size(2))
                )
                attend = partial(self._attend, block)
                parts.append(checkpoint(attend, own, keys, values, use_reentrant=False))
            results.append([torch.cat(each, 2) for each in zip(*parts, strict=True)])
        joined = (torch.cat(each, 1)[0] for each in zip(*results, strict=True))
        return [each.unflatten(0, (batch, heads)) for each in joined]

    @without_autocast()
    def _attend(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        working = torch.promote_types(query.dtype, torch.float32) if self.is_fused else query.dtype
        if self.causal:
            key, value = key[:, :, : block.rows.stop], value[:, :, : block.rows.stop]
        scores = (query.to(working) * self.scale) @ key.to(working).mT
        if self.causal:
            # Unseen by autograd, which gives a score of -inf no gradient anyway.
            diagonal = scores.detach()[..., block.rows.start :]
            future = diagonal.new_ones(diagonal.shape[2:], dtype=torch.bool).triu(1)
            diagonal.masked_fill_(future, -torch.inf)
        unseeing = None
        if self.on_scores is not None:
            scores = self.on_scores(scores, block)
            unseeing = scores.isneginf().all(-1, keepdim=True)  # such a query gives zeros
            scores = scores.masked_fill(unseeing, 0)
        weights = scores.softmax(-1)
        if self.on_weights is not None:
            weights = self.on_weights(weights, block)
        results = [weights.to(value.dtype) @ value]
        if value.dtype != working and scores.requires_grad:
            results = [_with_fused_backward(results[0], scores, weights, value)]
        if self.statistics:
            results += [scores.logsumexp(-1, keepdim=True), scores.amax(-1, keepdim=True)]
        if unseeing is None:
            return results
        empty = (0, -torch.inf, -torch.inf)
        return [
            each.masked_fill(unseeing, fill) for each, fill in zip(results, empty, strict=False)
        ]


def _with_fused_backward(out: Tensor, scores: Tensor, weights: Tensor, value: Tensor) -> Tensor:
    """The same values, with the errors that a fused kernel's backward makes in 16 bits.

    It rounds the gradient of the scores, and takes the softmax's row sums from the rounded output.
    Those errors do not cancel along a row, and so dominate where keys or values are alike.
    """
    scores.register_hook(lambda gradient: gradient.to(value.dtype).to(scores.dtype))
    error = out.detach() - weights.detach() @ value.detach().to(weights.dtype)
    total = scores.logsumexp(-1, keepdim=True)
    return out - (error * (total - total.detach())).to(out.dtype)


def with_rounded_row_sums(
    scores: Tensor, softmax: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> Tensor:
    """Apply `softmax`, with the error of `_with_fused_backward` at its usual size.

    The output is not at hand, so the weights' gradient stands for its product with grad_output.
    In a saturated row this error is as large as the whole gradient of the scores.
    """
    scores = scores.view_as(scores)
    weights = softmax(scores)
    values, errors = weights.detach(), []

    @aside()
    def estimate(gradient: Tensor) -> None:
        shares, is_seen = values.float(), values > 0
        squares = gradient.float().square().where(is_seen, 0).sum(-1, keepdim=True)
        size = (squares / is_seen.sum(-1, keepdim=True)).sqrt() * few_elements(values.size(-1))
        rounding = torch.finfo(dtype).eps / 4 * shares.norm(dim=-1, keepdim=True)
        # An output that is nearly one of the values rounds to it, and loses only the others' share.
        others = shares.scatter(-1, shares.argmax(-1, keepdim=True), 0).sum(-1, keepdim=True)
        errors.append(size * (rounding.minimum(others) + torch.finfo(torch.float32).eps) * shares)

    if weights.requires_grad:
        weights.register_hook(estimate)
        scores.register_hook(lambda gradient: gradient - errors.pop().to(gradient.dtype))
    return weights


def scores_at_once(tensor: Tensor) -> int:
    return SCORES_AT_ONCE["cuda" if tensor.is_cuda else "cpu"]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    return (
        tensor if tensor.size(1) == heads else tensor.repeat_interleave(heads // tensor.size(1), 1)
    )
