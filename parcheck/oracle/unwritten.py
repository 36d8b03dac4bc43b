"""The elements of a buffer that a pass leaves alone.

A cache from torch.empty has other values there on every rank and in the oracle. They say nothing
about the pass, and if they are ever read, its results show it.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from parcheck.judge.case import Sharded
from parcheck.layouts import Layout, Placement
from parcheck.layouts.shards import widened
from parcheck.oracle.fitting import best_fit, placed
from parcheck.oracle.state import same_bits


def fit_of_writes(
    after: Sharded, truth: Tensor, before: Sharded, start: Tensor
) -> tuple[Sharded, Layout] | None:
    """Find a buffer's layout by the elements that changed. The oracle began with `start`."""
    pairs = zip(before.shards, after.shards, strict=True)
    writes = [None if new is None else _only_writes(old, new) for old, new in pairs]
    fit = best_fit(replace(after, shards=writes), _only_writes(start, truth), (), (before, start))
    return fit and (placed(after, fit[1], truth.shape), fit[1])


def as_oracles(after: Sharded, before: Sharded, truth: Tensor, start: Tensor) -> Sharded:
    """The ranks' shards, with the oracle's values wherever neither side has written."""
    if after.misfit() or not after.placements[0].full_shape == truth.shape == start.shape:
        return after

    def filled(placement: Placement, old: Tensor | None, new: Tensor | None) -> Tensor | None:
        began = placement.take(start)
        if old is None or new is None or placement.partials > 1 or same_bits(old, began):
            return new
        own = placement.take(truth)
        idle = _kept(old, new) & _kept(began, own).to(new.device)
        return torch.where(idle, own.to(new), new)

    return replace(after, shards=list(map(filled, after.placements, before.shards, after.shards)))


def _kept(old: Tensor | None, new: Tensor) -> Tensor:
    if old is None or old.shape != new.shape:
        return torch.zeros_like(new, dtype=torch.bool)
    old, new = widened(old.detach().to(new.device)), widened(new)
    # `state.written` has made zeros of the NaN that are left.
    return (old == new) | (old.isnan() & (new.isnan() | (new == 0)))


def _only_writes(old: Tensor | None, new: Tensor) -> Tensor:
    return widened(new).masked_fill(_kept(old, new), 0)
