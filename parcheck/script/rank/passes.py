"""One pass over a loader, and the samples that it reads up to its end."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, default_collate, default_convert

from parcheck.hooks import torch_private
from parcheck.script import samples
from parcheck.script.rank import collators
from parcheck.script.recording import Epoch, Habit
from parcheck.script.store import Store

# How far an epoch is read ahead. A sampler gives a million indices a second.
_MOST_SECONDS, _MOST_SAMPLES = 3.0, 10_000_000
# Two shuffles may begin alike by chance, but not against these odds.
_COMPARED_SAMPLES, _ODDS = 16, 100_000


@dataclass(eq=False)
class LoaderPass:
    source: str
    epoch: int = 0
    length: int | None = None
    batch_size: int | None = None
    size: int | None = None  # of the dataset
    workers: int = 0
    may_repeat: bool = False  # its shuffle, until the sampler is told of another epoch
    dataset: Any = None
    iterator: Callable[[], Any] = lambda: None  # a weak reference, as it keeps workers alive
    collate: Callable[[Any], Any] | None = None
    planned_epoch: int | None = None
    read: list[int] = field(default_factory=list)  # the samples' indices, or a stream's hashes
    batches: int = 0  # that those make
    given: int = 0  # how many of them the script has had
    has_ended: bool = False
    is_cut: bool = False  # it is to end early

    @classmethod
    def over(cls, loader: Any, iterator: Any) -> LoaderPass:
        size = length = None
        with suppress(TypeError):
            size = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
            length = len(loader)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        return cls(
            f"{type(loader.dataset).__name__} {size} {type(loader.sampler).__name__}",
            length=length,
            batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
            size=size,
            workers=loader.num_workers,
            may_repeat=isinstance(sampler, DistributedSampler)
            and getattr(sampler, "shuffle", False),
            dataset=loader.dataset,
            iterator=weakref.ref(iterator),
            collate=loader.collate_fn,
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def order_after(self, earlier: LoaderPass) -> list[Habit]:
        """Say how its first samples compare with those of an earlier epoch."""
        count = min(len(self.read), len(earlier.read), _COMPARED_SAMPLES)
        if self.read[:count] != earlier.read[:count]:
            return [Habit.RESHUFFLES]
        is_telling = math.perm(len(earlier.read), count) > _ODDS
        return [Habit.REPEATS_SHUFFLE] if earlier.may_repeat and is_telling else []

    def note_indices(self, indices: Any) -> None:
        if not self.is_stream:
            indices = indices.tolist() if hasattr(indices, "tolist") else indices
            for index in indices if isinstance(indices, list) else [indices]:
                is_number = hasattr(index, "__index__")
                self.read.append(int(index) if is_number else samples.fingerprint(index))
            self.batches += 1

    def note_batch(self, batch: Any) -> None:
        if self.is_stream:
            self.read += samples.row_hashes(batch)
            self.batches += 1

    def read_to_end(self, store: Store) -> Epoch:
        """Read on, without the script. A sampler is asked for its indices alone."""
        iterator, deadline = self.iterator(), time.monotonic() + _MOST_SECONDS
        is_whole = self.has_ended
        advance = next if self.is_stream else torch_private.next_indices
        with samples.generators_restored(), suppress(Exception):  # of the script's own dataset
            try:
                while iterator is not None and time.monotonic() < deadline:
                    if len(self.read) > _MOST_SAMPLES:
                        break
                    advance(iterator)
            except StopIteration:
                is_whole = True
        rows = -(-len(self.read) // max(1, self.batches))
        is_whole &= bool(self.read)  # a stream of other things than tensors shows nothing
        epoch = Epoch(store.put(torch.tensor(self.read, dtype=torch.long)), self.batches, is_whole)
        epoch.spare = rows * (max(1, self.workers) if self.is_stream else 1)
        if self.size and not self.is_stream:
            epoch.size, epoch.fields = self.size, samples.probe(self.dataset, self.size)
            hashes = samples.content_hashes(self.dataset, self.read)
            epoch.contents = store.put(torch.tensor(hashes, dtype=torch.long))
        if self.collate and self.collate not in (default_collate, default_convert):
            epoch.collated = collators.probe(self.collate, self.dataset, epoch.size or 0, store)
        return epoch
