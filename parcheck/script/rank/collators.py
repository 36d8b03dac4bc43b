"""Tries a collator on a few samples, which are the same few on every rank and at one rank.

That is how it is compared where one rank cannot be given the ranks' samples to collate.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from parcheck.script import samples
from parcheck.script.recording import CollatedField
from parcheck.script.store import Store
from parcheck.watch import recorder

Batch = dict[str, Tensor]

_SAMPLES = 8
_MOST_ROWS = 64  # more are tokens, or the like


def probe(
    collate: Callable[[Any], Any], dataset: Any, size: int, store: Store
) -> dict[str, CollatedField] | None:
    """Describe the fields that it makes of the samples. None if it cannot be tried."""
    if not size:  # a stream, of which no two ranks need have the same samples
        return None
    indices = samples.probed_indices(size)[:_SAMPLES]
    half = max(1, len(indices) // 2)

    def collated(chosen: Sequence[int], seed: int = 1) -> Batch:
        samples.seed_generators(0)
        read = [dataset[index] for index in chosen]  # anew, as a collator may change them
        samples.seed_generators(seed)
        made = samples.tensors_of(copy.copy(collate)(read))
        return {name: each.detach().cpu() for name, each in made.items() if each.dim()}

    # A collective would make another batch of these samples on each number of ranks.
    with samples.generators_restored(), recorder.forbidden():
        try:
            batch, again, reseeded = collated(indices), collated(indices), collated(indices, 2)
            backwards = collated(indices[::-1])
            halves = [collated(indices[:half]), collated(indices[half:] or indices)]
            # These two have the same longest sample, and so get the same draws.
            extended = [collated([*indices, extra]) for extra in (indices[0], indices[-1])]
        except Exception:  # the script's own code, on a batch of a size that it may not take
            return None
    found = {}
    for name, values in batch.items():
        is_drawn = not _has(reseeded, name, values)
        is_index = not is_drawn and _is_index(values, [each.get(name) for each in halves])
        # Left out: what a generator of its own draws, and what is the same for any samples.
        is_of_samples = is_drawn or is_index or not _has(backwards, name, values)
        if _has(again, name, values) and is_of_samples:
            if is_drawn:  # a statistic changes every row, and a pairing of samples only a few
                is_mixed = _kept(name, *extended) == 0
            else:
                is_mixed = min(_kept(name, halves[0], batch), _kept(name, batch, extended[0])) < 1
            identifies = samples.identifies(list(values), indices)
            found[name] = CollatedField(store.put(values), identifies, is_drawn, is_mixed, is_index)
    return found


def _has(batch: Batch, name: str, values: Tensor) -> bool:
    return name in batch and samples.are_close(batch[name], values)


def _is_index(values: Tensor, halves: Sequence[Tensor | None]) -> bool:
    """Whether these are whole numbers that only the larger batch has."""
    if values.dim() != 1 or values.is_floating_point():
        return False
    known = {value for half in halves if half is not None for value in half.flatten().tolist()}
    return not known.issuperset(values.tolist())


def _kept(name: str, one: Batch, other: Batch) -> float:
    """Measure the share of a field's rows that another batch has too, if it is padded alike."""

    def row_shapes(batch: Batch) -> dict[str, torch.Size]:
        return {name: each.shape[1:] for name, each in batch.items()}

    rows = one.get(name, ())
    if row_shapes(one) != row_shapes(other) or not 1 < len(rows) <= _MOST_ROWS:
        return 1.0
    return fmean(any(samples.are_close(row, each) for each in other[name]) for row in rows)
