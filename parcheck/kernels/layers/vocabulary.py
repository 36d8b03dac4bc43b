"""Embedding and cross-entropy with the vocabulary split over ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from parcheck.kernels.agreement import warn_of_unequal_seeds
from parcheck.kernels.collectives import Group, all_reduce, chunk_sizes, piece_sizes, place
from parcheck.kernels.layers.linear import Device, sum_over_ranks
from parcheck.kernels.precision import widened


class VocabParallelEmbedding(nn.Module):
    """nn.Embedding with its rows cut as by torch.chunk, and the same values from the same seed.

    Every rank passes all the tokens. With `sequence_parallel` it gets its piece of the sequence.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        padding_idx: int | None = None,
        *,
        sequence_parallel: bool = False,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        if padding_idx is not None and not -vocabulary <= padding_idx < vocabulary:
            raise ValueError(f"padding_idx {padding_idx} is outside a vocabulary of {vocabulary}")
        rank, world = place(group)
        sizes = chunk_sizes(vocabulary, world)
        self.vocabulary, self.first = vocabulary, sum(sizes[:rank])
        self.sequence_parallel, self.group = sequence_parallel, group
        warn_of_unequal_seeds(group)
        whole = nn.Embedding(vocabulary, width, padding_idx, device=device, dtype=dtype)
        self.weight = nn.Parameter(whole.weight.detach().split(sizes)[rank].clone())
        row = -1 if whole.padding_idx is None else whole.padding_idx - self.first
        self.padding_row = row if 0 <= row < sizes[rank] else None

    def forward(self, tokens: Tensor) -> Tensor:
        _require_in_vocabulary(tokens, self.vocabulary, "token")
        rows, own = _own_rows(tokens, self.first, len(self.weight))
        # A rank with no rows still has to take part in backward.
        table = self.weight if len(self.weight) else F.pad(self.weight, (0, 0, 0, 1))
        found = F.embedding(rows, table, self.padding_row).masked_fill(~own.unsqueeze(-1), 0)
        return sum_over_ranks(found, self.sequence_parallel, self.group)


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    vocabulary: int | None = None,
    group: Group = None,
) -> Tensor:
    """F.cross_entropy of (..., piece of the vocabulary) logits, the same on every rank.

    Give the `vocabulary`'s size, if it is cut as by torch.chunk, to save a collective.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be one of mean, sum, none; got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing}")
    if logits.shape[:-1] != target.shape:
        raise ValueError(
            f"logits {tuple(logits.shape)} must be the shape of target {tuple(target.shape)} "
            "with the vocabulary as one more, last dim"
        )
    known = None if vocabulary is None else chunk_sizes(vocabulary, place(group)[1])
    sizes = piece_sizes(logits, -1, group, known)
    counted = target != ignore_index
    _require_in_vocabulary(target.masked_fill(~counted, 0), sum(sizes), "target")

    loss = _CrossEntropy.apply(logits, target, label_smoothing, sizes, group)
    loss = loss.masked_fill(~counted, 0)
    if reduction != "none":
        loss = loss.sum() / counted.sum() if reduction == "mean" else loss.sum()
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


class _CrossEntropy(torch.autograd.Function):
    """A token's loss is the log-sum-exp of its logits less their mean under the smoothed target.

    Forward takes one all-reduce: it adds up the means, and each rank's log-sum-exp has a slot of
    its own. Backward needs no collective.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float, sizes: list[int], group: Group
    ) -> Tensor:
        rank, world = place(group)
        columns, own = _own_rows(target.unsqueeze(-1).long(), sum(sizes[:rank]), sizes[rank])
        wide = widened(logits)
        chosen = wide.gather(-1, columns).masked_fill(~own, 0) if sizes[rank] else wide
        expected = (1 - smoothing) * chosen.sum(-1)
        if smoothing:
            expected += smoothing / sum(sizes) * wide.sum(-1)
        # A rank may hold no logits, or only masked ones.
        top = wide.amax(-1) if sizes[rank] else torch.zeros_like(expected)
        top = top.clamp(min=torch.finfo(top.dtype).min)
        # One number a token, so float64 is cheap; in float32, large logits would cost digits.
        own_lse = top + (wide - top.unsqueeze(-1)).exp_().sum(-1).double().log()
        parts = own_lse.new_zeros(world + 1, *own_lse.shape)
        parts[rank], parts[-1] = own_lse, expected
        parts = all_reduce(parts, group)
        lse = parts[:-1].logsumexp(0)
        ctx.save_for_backward(logits, top, (top - lse).exp().to(top.dtype), columns, own)
        ctx.smoothing, ctx.vocabulary = smoothing, sum(sizes)
        return (lse - parts[-1]).to(wide.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, top, top_probability, columns, own = ctx.saved_tensors
        softmax = (logits - top.unsqueeze(-1)).exp_().mul_(top_probability.unsqueeze(-1))
        excess = softmax.sub_(ctx.smoothing / ctx.vocabulary)
        if logits.size(-1):
            excess.scatter_add_(-1, columns, own.to(excess.dtype) * (ctx.smoothing - 1))
        return excess.mul_(grad.unsqueeze(-1)).to(logits.dtype), None, None, None, None


def _own_rows(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each id's place in this rank's piece (0 if it is another rank's), and whether it is ours."""
    own = (ids >= first) & (ids < first + count)
    return (ids - first).masked_fill(~own, 0), own


def _require_in_vocabulary(ids: Tensor, vocabulary: int, what: str) -> None:
    # No rank would claim such an id, and it would silently count as zeros.
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if outside.numel():
        raise ValueError(f"{what} {int(outside[0])} is outside a vocabulary of {vocabulary}")
