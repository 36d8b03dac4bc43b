"""Batches from DataLoaders or from a named function: recorded, or replaced by the plan's."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from parcheck.errors import CannotTell, Reason
from parcheck.hooks import frames, patches, torch_private
from parcheck.layouts import trees
from parcheck.script import samples
from parcheck.script.rank.data import Data
from parcheck.script.rank.lineage import Lineage, PendingBatch
from parcheck.script.rank.passes import LoaderPass
from parcheck.script.recording import Habit, LoadedBatch, PlannedBatch, RunOptions, ScriptRecording
from parcheck.script.samples import Collated, SampleKeeper, tensors_of
from parcheck.script.store import Store

FUNCTION = "the function"

_EVALUATED_BATCHES = 2  # of a loader that training does not read, once an epoch has been cut


class Loaders:
    def __init__(
        self,
        data: Data,
        recording: ScriptRecording,
        options: RunOptions,
        store: Store,
        unwatched: Callable[[], AbstractContextManager[Any]],
    ):
        self._data, self._recording, self._unwatched = data, recording, unwatched
        self._store, self._options, self._plan = store, options, options.plan
        planned = self._plan.batches if self._plan else {}
        self._planned = {source: deque(own) for source, own in planned.items()}
        self._lengths = dict(self._plan.lengths if self._plan else options.short_epochs)
        recording.habits.update([Habit.HAS_SHORT_EPOCHS] if options.short_epochs else [])
        self._numbers: Counter[str] = Counter()
        self._passes: dict[tuple[str, int], LoaderPass] = {}  # by source and epoch
        self._of_iterator: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self._cut_sources: dict[str, LoaderPass] = {}  # each with the pass that was trained on
        self.has_restarted = False  # training has begun an epoch since one was cut

    def install(self, from_loaders: bool) -> None:
        patches.wrap(DataLoader, "__len__", self._length)
        patches.wrap(DistributedSampler, "set_epoch", self._set_epoch)
        if from_loaders:
            torch_private.wrap_loader_iterators(self._begin, self._again, self._next, self._indices)

    def cut_epochs(self) -> bool:
        """Record what is left of training's epochs, and end them. Says if there were any."""
        trained_on = [batch for step in self._recording.steps for batch in step.batches]
        ended = {source for source, _ in self._recording.ended_epochs}  # by themselves
        self._recording.has_ended_epoch = any(batch.source in ended for batch in trained_on)
        for batch in trained_on:
            current = self._passes.get((batch.source, batch.epoch))
            if current and batch.source not in self._cut_sources:
                self._cut_sources[batch.source] = current
                self._recording.has_ended_epoch |= self._is_at_short_end(current)
                self._recording.epochs[batch.source] = current.read_to_end(self._store)
        for current in self._passes.values():
            current.is_cut = current.source in self._cut_sources and not self._is_short(current)
        return bool(self._cut_sources)

    def _is_short(self, current: LoaderPass) -> bool:
        """Whether it has been given a length at which the script will end it by itself."""
        return any(current.length == short for _, short in self._options.short_epochs)

    def _is_at_short_end(self, current: LoaderPass) -> bool:
        return self._is_short(current) and current.given == current.length

    def _length(self, original: patches.Original, loader: DataLoader[Any]) -> int:
        if frames.owner_of(frames.patched_from()) is frames.Owner.USER:
            self._recording.habits.add(Habit.ASKS_FOR_LENGTH)
        length: int = original(loader)
        return self._lengths.get(length, length)

    def _set_epoch(self, original: patches.Original, *args: Any, **kwargs: Any) -> None:
        """A script that counts epochs by its steps may set the same one again after a cut."""
        for earlier in self._cut_sources.values():
            earlier.may_repeat = False
        original(*args, **kwargs)

    def _begin(
        self, original: patches.Original, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._data.pause():
            original(iterator, loader, *args, **kwargs)
        if loader.batch_sampler is not None:
            torch_private.set_collator(iterator, SampleKeeper(loader.collate_fn))
        self._begin_pass(iterator, loader)

    def _again(
        self, original: patches.Original, iterator: Any, loader: Any, first_iter: bool = False
    ) -> None:
        """Persistent workers have one iterator for all epochs."""
        original(iterator, loader, first_iter)
        if not first_iter:
            self._begin_pass(iterator, loader)

    def _begin_pass(self, iterator: Any, loader: Any) -> None:
        current = self._of_iterator[iterator] = LoaderPass.over(loader, iterator)
        current.epoch = 1 + sum(source == current.source for source, _ in self._passes)
        self._passes[current.source, current.epoch] = current
        self.has_restarted |= current.source in self._cut_sources

    def _indices(self, original: patches.Original, iterator: Any) -> Any:
        indices = original(iterator)
        current = self._of_iterator[iterator]
        current.note_indices(indices)
        if (earlier := self._cut_sources.get(current.source, current)) is not current:
            self._recording.habits.difference_update([Habit.RESHUFFLES, Habit.REPEATS_SHUFFLE])
            self._recording.habits.update(current.order_after(earlier))
        return indices

    def _next(self, original: patches.Original, iterator: Any) -> Any:
        current, is_followed = self._of_iterator[iterator], not self._data.paused
        try:
            if current.is_cut or (is_followed and self._ends_early(current)):
                self._recording.has_ended_epoch |= current.is_cut
                raise StopIteration
            with self._data.pause():
                made = original(iterator)
                collated = made if isinstance(made, Collated) else Collated(made, b"")
                if self._plan is None and not self._recording.epochs.get(current.source):
                    current.note_batch(collated.batch)
        except StopIteration:
            current.has_ended = True
            if is_followed:
                self._recording.ended_epochs.append((current.source, current.epoch))
            raise
        current.given += 1
        if current.source in self._cut_sources:
            self._recording.has_ended_epoch |= self._is_at_short_end(current)
        # What is not followed is a loader within a dataset, or comes after the recording.
        return self._loaded(collated, current) if is_followed else collated.batch

    def _ends_early(self, current: LoaderPass) -> bool:
        """Cut evaluation short. At one rank, end an epoch where it ended on the ranks."""
        if self._is_at_short_end(current):
            return True
        if self._cut_sources:
            return current.source not in self._cut_sources and current.given >= _EVALUATED_BATCHES
        if self._plan is None:
            return False
        if current.planned_epoch is None:
            is_later = 0 < self._plan.cut_after <= len(self._recording.steps)
            return is_later and current.given >= _EVALUATED_BATCHES
        if waiting := self._planned[current.source]:
            return waiting[0].epoch != current.planned_epoch
        return (current.source, current.planned_epoch) in self._plan.ended_epochs

    def taking_batches_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the function that returns or yields the batches."""

        def loaded(batch: Any) -> Any:
            return self._loaded(Collated(batch, b""), LoaderPass(FUNCTION))

        def each(batches: Iterator[Any]) -> Iterator[Any]:
            yield from map(loaded, batches)

        @functools.wraps(function)
        def taking(*args: Any, **kwargs: Any) -> Any:
            made = function(*args, **kwargs)
            return each(made) if inspect.isgenerator(made) else loaded(made)

        return taking

    def _loaded(self, collated: Collated, current: LoaderPass) -> Any:
        line = frames.innermost_line(frames.Owner.USER)
        site = f"{current.source} {line} {torch.is_grad_enabled()}"
        loaded = LoadedBatch(current.source, site, self._numbers[site], {}, current.epoch)
        loaded.length, loaded.batch_size = current.length, current.batch_size
        self._numbers[site] += 1
        with self._unwatched():
            if planned := self._take(current.source, site, loaded.number):
                current.planned_epoch = planned.epoch
                batch = self._replaced(collated.batch, planned, current)
            else:  # tensors of its own, as views of one dataset would share their origin
                batch = _with_tensors(collated.batch, lambda _, own: own[...])
            if self._options.tries_collator and collated.samples and current.collate:
                loaded.is_remade = samples.is_remade(current.collate, collated)
            tensors = tensors_of(batch)
            copies = {at: tensor.detach().clone() for at, tensor in tensors.items()}
        pending = PendingBatch(loaded, copies, collated.samples, planned.step if planned else None)
        for tensor in tensors.values():
            self._data.origins[tensor] = Lineage(frozenset([pending]))
        return batch

    def _take(self, source: str, site: str, number: int) -> PlannedBatch | None:
        if self._plan is None or number < self._plan.first_batches.get(site, number + 1):
            return None
        return self._planned[source].popleft() if self._planned.get(source) else None

    def _replaced(self, batch: Any, planned: PlannedBatch, current: LoaderPass) -> Any:
        if planned.samples and current.collate:
            pooled = samples.decode(self._store.get_bytes(planned.samples))
            return _with_tensors(current.collate(pooled), lambda _, own: self._data.jittered(own))
        if tensors_of(batch).keys() != planned.tensors.keys():
            raise CannotTell(
                Reason.UNJOINABLE_BATCHES,
                "a batch holds other tensors at one rank than on several, so the ranks' batches "
                "cannot take its place. Name a function that returns alike ones with --batches.",
            )
        return _with_tensors(
            batch, lambda at, own: self._data.load(planned.tensors[at]).to(own.device)
        )


def _with_tensors(batch: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    return trees.rebuild(
        batch, lambda at, leaf: change(".".join(at), leaf) if isinstance(leaf, Tensor) else leaf
    )
