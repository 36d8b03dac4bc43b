"""The ranks' weights under one rank's names, with what is left to guess about their layouts."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from parcheck.errors import CannotTell, Reason, UsageError
from parcheck.script.batches.teams import Teams, named_axes
from parcheck.script.pairing.names import NameMap, Namer, pattern_of
from parcheck.script.pairing.placements import Placer, Shards, Split, Splits, described, like
from parcheck.script.pairing.stages import pipelines_of
from parcheck.script.pairing.translation import Translation
from parcheck.script.recording import ScriptRecording, StoredShard, are_apart
from parcheck.script.step import Recordings
from parcheck.verify.overrides import refuse_unmatched

EXPERTS = "the order of the experts"

Guess = Mapping[str, int]
"""For each kind of weight, which of its options is taken. The first is, unless it is listed."""

_SHOWN = 6  # kinds of weights in a message


class WeightKind(NamedTuple):
    """Weights that are laid out alike in all layers."""

    names: list[str]
    options: int


class WeightPairs:
    def __init__(self, runs: Recordings):
        self.pipelines = pipelines_of(runs.ranks, runs.own)
        self._runs = runs = replace(runs, axes=named_axes(runs, self.pipelines))
        self._own = runs.own
        self._namer = Namer(runs.ranks, runs.own, runs.grid, self.pipelines)
        self._namings = self._namer.options()
        declared = runs.ranks[0].layouts
        try:
            refuse_unmatched("--layouts", declared, runs.own.holdings)
        except UsageError as error:
            raise CannotTell(Reason.BAD_OPTION, f"{error}.") from None
        lengths = frozenset(n for each in runs.own.holdings.values() for n in each.shape)
        self._placer = Placer(runs.grid, runs.store, declared, lengths)
        self._first = self._shards(self._namings[0], 0)
        self._splits = dict(self._place())

    @cached_property
    def open_kinds(self) -> dict[str, WeightKind]:
        """What neither a declaration nor the values settle, in the model's order."""
        found: dict[str, WeightKind] = {}
        for name, (options, is_known) in self._splits.items():
            if not (is_known or self._sibling(name)):
                found.setdefault(self._kind(name), WeightKind([], len(options))).names.append(name)
        if self._namings[1:]:
            found[EXPERTS] = WeightKind([], len(self._namings))
        return found

    def splits(self, guess: Guess) -> dict[str, Split]:
        found: dict[str, Split] = {}
        for name, (options, is_known) in self._splits.items():
            found[name] = options[0 if is_known else guess.get(self._kind(name), 0)]
        for name in self._splits:
            if sibling := self._sibling(name):
                found[name] = like(found[sibling], *self._shapes(name)) or found[name]
        return found

    def names(self, guess: Guess) -> NameMap:
        return self._namings[guess.get(EXPERTS, 0)]

    def applied(self, guess: Guess) -> Recordings:
        """Translate the ranks' recordings, and have those of any later run translated alike."""
        runs, names, splits = self._runs, self.names(guess), self.splits(guess)
        translations = [
            Translation(at, rank, names[at], splits, self._own.holdings, self._own_buffers)
            for at, rank in enumerate(runs.ranks)
        ]

        def translate(ranks: Sequence[ScriptRecording]) -> list[ScriptRecording]:
            return self._teams.apply([t.apply(r) for t, r in zip(translations, ranks, strict=True)])

        stages = [
            {name: self._namer.stages[at, local] for local, name in own.items()}
            for at, own in enumerate(names)
        ]
        assumed = {name for kind in self.open_kinds.values() for name in kind.names}
        assumed |= {name for name in splits if self._sibling(name) in assumed}
        return replace(
            runs,
            translate=translate,
            ways=self._teams.ways(self._namer.has_experts),
            stages=stages if self.pipelines else [],
            cut_by_hand=set(splits),
            assumed=assumed,
        ).with_ranks(runs.ranks)

    @cached_property
    def _teams(self) -> Teams:
        """Ranks are peers if they hold other parts of the model, and not only ZeRO's shares."""
        splits = {name: each for name, each in self.splits({}).items() if not each.is_flat}

        def part(at: int, local: str, name: str) -> object:
            rank = self._runs.ranks[at]
            if name in splits:
                return name, splits[name].placements[at]
            return name, rank.holdings[local].label and rank.states[0][local].placement

        names = enumerate(self._namings[0])
        parts = [frozenset(part(at, *pair) for pair in own.items()) for at, own in names]
        return Teams(self._runs, self.pipelines, parts)

    @cached_property
    def _own_buffers(self) -> frozenset[str]:
        ranks = self._runs.ranks
        return frozenset(
            name
            for name in {name for rank in ranks for name in rank.buffers}
            if all(rank.states[0].get(name) == rank.states[-1].get(name) for rank in ranks)
            if are_apart(name, (rank.states[0] for rank in ranks))
        )

    def _shards(self, names: NameMap, step: int) -> Mapping[str, Shards]:
        found: dict[str, list[StoredShard | None]] = {}
        for at, (rank, own) in enumerate(zip(self._runs.ranks, names, strict=True)):
            for local, name in own.items():
                found.setdefault(name, [None] * len(names))[at] = rank.states[step].get(local)
        return found

    def _shapes(self, name: str) -> tuple[tuple[int, ...], tuple[tuple[int, ...] | None, ...]]:
        held = tuple(each.placement.full_shape if each else None for each in self._first[name])
        return self._own.holdings[name].shape, held

    def _place(self) -> Iterator[tuple[str, Splits]]:
        own, last = self._own, self._shards(self._namings[0], -1)
        unplaced, needed = [], own.called()
        for name in (name for name in own.states[0] if name in own.holdings):
            if not any(self._first.get(name, ())):
                continue
            full, held = self._shapes(name)
            if set(held) <= {None, full}:
                continue
            splits = self._placer.splits(name, own.states[0][name], self._first[name], last[name])
            if splits.options:
                yield name, splits
            elif name in needed:
                unplaced.append(name)
        if unplaced:
            raise CannotTell(
                Reason.SHARDED_BY_HAND,
                "no layout that parcheck tries gives these shapes. If the model's size depends on "
                "the world, give --one-rank-args with which it is the same. "
                + self.way_out(unplaced),
            )

    def _kind(self, name: str) -> str:
        """A pattern may cover weights of several shapes, as in a Sequential."""
        options = self._splits[name].options
        return f"{pattern_of(name)} {self._own.holdings[name].shape} {[o.layout for o in options]}"

    def _sibling(self, name: str) -> str | None:
        """Name the weight that a bias is cut like, unless it has a layout of its own."""
        weight = f"{name.rpartition('.')[0]}.weight".lstrip(".")
        if weight == name or weight not in self._splits or self._splits[name].is_known:
            return None
        return weight if like(self._splits[weight].options[0], *self._shapes(name)) else None

    def way_out(self, names: Sequence[str]) -> str:
        """Write a --layouts for these weights, to start from."""
        lines = []
        for name in list({pattern_of(name): name for name in names}.values())[:_SHOWN]:
            full, held = self._shapes(name)
            shape = next(each for each in held if each is not None)
            dim = next((at for at, n in enumerate(shape) if full[at : at + 1] != (n,)), 0)
            lines.append(f'    "{pattern_of(name)}": Shard({dim}),  # {described(full, held)}')
        text = "\n".join(["from parcheck import Packed, Shard", "LAYOUTS = {", *lines, "}"])
        words = "Or correct this, save it as layouts.py, and give --layouts layouts:LAYOUTS."
        return f"{words}\n\n{textwrap.indent(text, '    ')}"
