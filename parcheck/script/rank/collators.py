"""Tries a collator on a few samples, which are the same few on every rank and at one rank.

That is how it is compared where one rank cannot be given the ranks' samples to collate.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.script import samples
from parcheck.script.recording import CollatedField
from parcheck.script.store import Store

Batch = dict[str, Tensor]

_SAMPLES = 8


def probe(
    collate: Callable[[Any], Any], dataset: Any, size: int, store: Store
) -> dict[str, CollatedField] | None:
    """Describe the fields that it makes of the samples. None if it cannot be tried."""
    if not size:  # a stream, of which no two ranks need have the same samples
        return None
    indices = samples.probed_indices(size)[:_SAMPLES]
    half = indices[: max(1, len(indices) // 2)]

    def collated(chosen: Sequence[int], seed: int = 1) -> Batch:
        _seed(0)
        read = [dataset[index] for index in chosen]  # anew, as a collator may change them
        _seed(seed)
        made = samples.tensors_of(copy.copy(collate)(read))
        return {name: each.detach().cpu() for name, each in made.items() if each.dim()}

    with samples.generators_restored():
        try:
            batch, again, reseeded = collated(indices), collated(indices), collated(indices, 2)
            backwards = collated(indices[::-1])
            nested = (collated(half), batch), (batch, collated(indices + half))
        except Exception:  # the script's own code, on a batch of a size that it may not take
            return None
    return {
        name: CollatedField(
            store.put(values),
            identifies=samples.identifies(list(values), indices),
            is_drawn=not _has(reseeded, name, values),
            is_mixed=any(_is_mixed(name, *pair) for pair in nested),
        )
        # Left out: what a generator of its own draws, and what only numbers the rows.
        for name, values in batch.items()
        if _has(again, name, values) and not _has(backwards, name, values)
    }


def _seed(seed: int) -> None:
    for seeding in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seeding(seed)


def _has(batch: Batch, name: str, values: Tensor) -> bool:
    return name in batch and samples.are_close(batch[name], values)


def _is_mixed(name: str, part: Batch, whole: Batch) -> bool:
    """Whether more samples change a field's rows. Other padding would, and rightly."""

    def row_shapes(batch: Batch) -> dict[str, torch.Size]:
        return {name: each.shape[1:] for name, each in batch.items()}

    if row_shapes(part) != row_shapes(whole) or max(map(len, whole.values())) > 8 * _SAMPLES:
        return False
    return not all(any(samples.are_close(row, each) for each in whole[name]) for row in part[name])
