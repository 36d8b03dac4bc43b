"""Joins the parts of each sample that the ranks take in context parallelism."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from msgspec import structs
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.layouts import Grid, Layout, Shard, Striped, Zigzag
from parcheck.layouts.shards import assemble
from parcheck.script.batches.rebatching import (
    loaded,
    loaded_samples,
    model_inputs,
    numbered,
    readers,
    samples,
)
from parcheck.script.recording import DRAWN, Argument, Microbatch, ScriptRecording
from parcheck.script.samples import row_hashes, split
from parcheck.script.step import Recordings

_LAYOUTS = (Shard(1), Zigzag(1), Striped(1))
_CUT = 0.75  # of a sample's length: a rank that has less of it has a shard, and no shifted copy


class SequenceSplit:
    def __init__(self, runs: Recordings, ranks: Sequence[ScriptRecording]):
        self._store, self._grid, self._ranks = runs.store, runs.grid, ranks
        self._own = runs.own.microbatches[0]
        self._layout: Layout | None = None  # which matters unless a loader has the whole samples
        self.groups: list[list[int]] = []
        if all(rank.microbatches and samples(rank.microbatches[0]) for rank in (runs.own, *ranks)):
            has_loader = self._own.batches and all(rank.microbatches[0].batches for rank in ranks)
            self.groups = (self._by_batches() if has_loader else []) or self._by_values()

    def _by_batches(self) -> list[list[int]]:
        """Find ranks that load the same samples, and give their models parts of each."""
        first = self._ranks[0].microbatches[0]
        given, batch = samples(first), first.batches[0]
        assert given is not None
        if self._share(first) < _CUT * self._share(self._own):
            return readers(self._ranks, loaded)
        if not (batch.samples and self._own.batches[0].is_remade):
            return []
        rows = len(next(iter(map(self._store.get, batch.tensors.values())), ()))
        if rows < len(split(self._store.get_bytes(batch.samples))):
            return []  # the collator deals out whole samples
        groups = readers(self._ranks, loaded_samples)
        return [g for g in groups if len(readers([self._ranks[r] for r in g], loaded)) > 1]

    def _share(self, microbatch: Microbatch) -> float:
        """Measure a sample as the model gets it, against its size as it was loaded."""
        given, tensors = samples(microbatch), microbatch.batches[0].tensors.values()
        size = max((self._store.get(key).shape[1:].numel() for key in tensors), default=1)
        return math.prod(given.shape[1:]) / max(1, size) if given else 1.0

    def _by_values(self) -> list[list[int]]:
        """Find the axis and the layout by which the parts make samples that one rank has too."""
        own, firsts = samples(self._own), [samples(r.microbatches[0]) for r in self._ranks]
        assert own and firsts[0]
        if own.shape[1:2] == firsts[0].shape[1:2]:
            return []
        wanted, axes = set(row_hashes(self._store.get(own.key))), self._grid.wide_axes
        for chosen in (each for n in range(len(axes)) for each in combinations(axes, n + 1)):
            parts = [firsts[rank] for rank in self._grid.peers(0, chosen)]
            for layout in _LAYOUTS:
                whole = _assembled([self._store.get(each.key) for each in parts if each], layout)
                rows = set() if whole is None else set(row_hashes(whole))
                if rows and (rows <= wanted or wanted <= rows):
                    self._layout = layout
                    return self._grid.groups(chosen)
        return []

    def joined(self, team: Sequence[ScriptRecording]) -> list[list[Microbatch]]:
        """Join what the ranks of one team were given, for each step."""
        holders = [team[group[0]] for group in readers(team, model_inputs)]
        members = holders if holders[1:] else team
        # What is the same in every step is no data, but the rank's own positions or mask.
        given = [[numbered(each) for each in rank.microbatches] for rank in members]
        constant = {
            name
            for name, argument in list(given[0][0].items())[1:]
            if argument.name not in DRAWN
            if all(len({each[name].key for each in own if name in each}) == 1 for own in given)
        }
        apart = {
            name
            for shares in zip(*given, strict=False)
            for name in shares[0]
            if len({each[name].key for each in shares if name in each}) > 1
        }
        steps = zip(*(rank.steps for rank in members), strict=False)
        return [
            [
                self._join(microbatches, apart, constant, is_cut=bool(holders[1:]))
                for microbatches in zip(*(step.fed for step in together), strict=False)
            ]
            for together in steps
        ]

    def _join(
        self, shares: Sequence[Microbatch], apart: set[str], constant: set[str], is_cut: bool
    ) -> Microbatch:
        given, own, first = [numbered(s) for s in shares], numbered(self._own), samples(shares[0])
        arguments = []
        for name, argument in given[0].items():
            parts = [each[name] for each in given if name in each]
            is_shorter = is_cut and name in own and own[name].shape[1:] != argument.shape[1:]
            if not (name in apart or is_shorter) or not first:
                arguments.append(argument)
            elif not is_cut:  # anything but a draw is then about the rank's own shard
                arguments += (
                    [self._of_peers(parts, own.get(name))] if argument.name in DRAWN else []
                )
            elif name not in constant or (self._layout and argument.shape[0] == first.shape[0]):
                arguments.append(self._of_sequence(parts, first.shape[0]))
        batches = [] if self._layout else shares[0].batches
        return structs.replace(shares[0], arguments=arguments, batches=batches)

    def _of_sequence(self, parts: Sequence[Argument], rows: int) -> Argument:
        tensors, first = [self._store.get(each.key) for each in parts], parts[0]
        # The order is of no account where one rank gets its batch from the loader.
        layout = self._layout or (_LAYOUTS[0] if first.from_loader or first.name in DRAWN else None)
        if layout is None or any(len(each) % rows for each in tensors):
            return first
        is_flat = len(tensors[0]) != rows  # as labels reach a loss
        whole = _assembled([t.unflatten(0, (rows, -1)) if is_flat else t for t in tensors], layout)
        if whole is None:
            return first
        return self._holding(first, whole.flatten(0, 1) if is_flat else whole)

    def _of_peers(self, parts: Sequence[Argument], own: Argument | None) -> Argument:
        """Join what tensor-parallel ranks have drawn for their own heads or features."""
        parts, shape = list({each.key: each for each in parts}.values()), parts[0].shape
        for dim in range(1, len(shape)) if own and all(p.shape == shape for p in parts) else ():
            if own and own.shape[dim : dim + 1] == [shape[dim] * len(parts)]:
                return self._holding(
                    parts[0], torch.cat([self._store.get(p.key) for p in parts], dim)
                )
        return parts[0]

    def _holding(self, argument: Argument, values: Tensor) -> Argument:
        return structs.replace(argument, key=self._store.put(values), shape=list(values.shape))


def _assembled(parts: Sequence[Tensor], layout: Layout) -> Tensor | None:
    if parts[0].dim() < 2 or len({(len(each), each.shape[2:]) for each in parts}) > 1:
        return None
    if layout == Shard(1):
        return torch.cat(list(parts), 1)
    shape = (len(parts[0]), sum(each.shape[1] for each in parts), *parts[0].shape[2:])
    grid, members = Grid.of(world=len(parts)), list(range(len(parts)))
    try:
        placements = [layout.placement(shape, grid, member) for member in members]
    except UsageError:
        return None
    fit = all(p.shape == part.shape for p, part in zip(placements, parts, strict=True))
    return assemble(placements, parts, members) if fit else None
