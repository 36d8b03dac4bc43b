"""Batches from DataLoaders or from a named function: recorded, or replaced by the plan's."""

from __future__ import annotations

import functools
import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from parcheck.errors import CannotTell, Reason
from parcheck.hooks import frames, patches, torch_private
from parcheck.layouts import trees
from parcheck.script.rank.data import Data, Lineage, PendingBatch
from parcheck.script.recording import (
    Habit,
    LoadedBatch,
    Plan,
    PlannedBatch,
    ScriptRecording,
)

FUNCTION = "the function"


@dataclass
class _Pass:
    """One iteration over a loader."""

    source: str
    epoch: int = 0
    length: int | None = None
    batch_size: int | None = None
    planned_epoch: int | None = None


class Loaders:
    def __init__(
        self,
        data: Data,
        recording: ScriptRecording,
        plan: Plan | None,
        unwatched: Callable[[], AbstractContextManager[Any]],
    ):
        self._data, self._recording, self._plan, self._unwatched = data, recording, plan, unwatched
        self._planned = {source: deque(own) for source, own in plan.batches.items()} if plan else {}
        self._numbers: Counter[str] = Counter()
        self._epochs: Counter[str] = Counter()

    def install(self, from_loaders: bool) -> None:
        patches.wrap(DataLoader, "__len__", self._length)
        if from_loaders:
            torch_private.wrap_loader_iterators(self._begin, self._next)

    def _length(self, original: patches.Original, loader: DataLoader[Any]) -> int:
        if frames.owner_of(frames.patched_from()) is frames.Owner.USER:
            self._recording.habits.add(Habit.ASKS_FOR_LENGTH)
        length: int = original(loader)
        return dict(self._plan.lengths).get(length, length) if self._plan else length

    def _begin(
        self, original: patches.Original, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._data.pause():  # which its workers inherit
            original(iterator, loader, *args, **kwargs)
        size = length = None
        with suppress(TypeError):
            size = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
            length = len(loader)
        source = f"{type(loader.dataset).__name__} {size} {type(loader.sampler).__name__}"
        self._epochs[source] += 1
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        iterator.parcheck_pass = _Pass(source, self._epochs[source], length, batch_size)

    def _next(self, original: patches.Original, iterator: Any) -> Any:
        current = iterator.parcheck_pass
        if self._data.paused:  # a loader within a dataset
            return original(iterator)
        if self._has_ended(current):
            raise StopIteration
        try:
            with self._data.pause():
                batch = original(iterator)
        except StopIteration:
            self._recording.ended_epochs.append((current.source, current.epoch))
            raise
        return self._loaded(batch, current)

    def _has_ended(self, current: _Pass) -> bool:
        """End an epoch where it did on the ranks, which got through the data sooner."""
        if self._plan is None or current.planned_epoch is None:
            return False
        if waiting := self._planned[current.source]:
            return waiting[0].epoch != current.planned_epoch
        return (current.source, current.planned_epoch) in self._plan.ended_epochs

    def taking_batches_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the function that returns or yields the batches."""

        def each(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in batches:
                yield self._loaded(batch, _Pass(FUNCTION))

        @functools.wraps(function)
        def taking(*args: Any, **kwargs: Any) -> Any:
            made = function(*args, **kwargs)
            return each(made) if inspect.isgenerator(made) else self._loaded(made, _Pass(FUNCTION))

        return taking

    def _loaded(self, batch: Any, current: _Pass) -> Any:
        site = (
            f"{current.source} {frames.innermost_line(frames.Owner.USER)} {torch.is_grad_enabled()}"
        )
        number = self._numbers[site]
        self._numbers[site] += 1
        with self._unwatched():
            planned = self._take(current.source, site, number)
            if planned is not None:
                current.planned_epoch = planned.epoch
                batch = self._replaced(batch, planned)
            else:  # tensors of its own, as views of one dataset would share their origin
                batch = trees.rebuild(batch, lambda _, v: v[...] if isinstance(v, Tensor) else v)
            tensors = _tensors(batch)
            copies = {at: tensor.detach().clone() for at, tensor in tensors.items()}
        loaded = LoadedBatch(current.source, site, number, {}, current.epoch)
        loaded.length, loaded.batch_size = current.length, current.batch_size
        origin = Lineage(
            frozenset([PendingBatch(loaded, copies, planned.step if planned else None)])
        )
        for tensor in tensors.values():
            self._data.origins[tensor] = origin
        return batch

    def _take(self, source: str, site: str, number: int) -> PlannedBatch | None:
        if self._plan is None or number < self._plan.first_batches.get(site, number + 1):
            return None
        return self._planned[source].popleft() if self._planned.get(source) else None

    def _replaced(self, batch: Any, planned: PlannedBatch) -> Any:
        if _tensors(batch).keys() != planned.tensors.keys():
            raise CannotTell(
                Reason.UNJOINABLE_BATCHES,
                "a batch holds other tensors at one rank than on several, so the ranks' batches "
                "cannot take its place. Name a function that returns alike ones with --batches.",
            )

        def change(path: trees.Path, own: Any) -> Any:
            if not isinstance(own, Tensor):
                return own
            return self._data.load(planned.tensors[".".join(path)]).to(own.device)

        return trees.rebuild(batch, change)


def _tensors(batch: Any) -> dict[str, Tensor]:
    return {".".join(at): v for at, v in trees.leaves(batch).items() if isinstance(v, Tensor)}
