"""Gives each weight of each rank the name that it has at one rank.

Stages and ranks that hold experts often number their layers from 0, so names alone will not do.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, product

from parcheck.layouts import Grid
from parcheck.script.pairing.stages import Pipeline, Stage
from parcheck.script.recording import BARE, INPUT, Habit, ScriptRecording

NameMap = list[dict[str, str]]
"""For each rank, one rank's name by its own. What takes no part in training is left out."""


def pattern_of(name: str) -> str:
    """Blank the numbers of layers and experts, which are laid out alike."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@dataclass(eq=False)
class _Held:
    rank: int
    local: str
    path: list[str]  # of its name at one rank, as far as that has been worked out
    stage: int


class Namer:
    def __init__(
        self,
        ranks: Sequence[ScriptRecording],
        own: ScriptRecording,
        grid: Grid,
        pipelines: Sequence[Pipeline],
    ):
        self._ranks, self._own, self._grid, self._pipelines = ranks, own, grid, pipelines
        self.has_experts = False  # a list of modules is spread along an axis of the mesh
        self._numbers: dict[tuple[str, ...], set[int]] = defaultdict(set)  # of each list's members
        # One rank may run several stages itself. Their weights go by the names within them, if
        # no two have the same.
        within = {_split(name, own)[1]: name for name in own.holdings} if pipelines else {}
        self._within = within if len(within) == len(own.holdings) else {}
        for path in (name.split(".") for name in self._within or own.holdings):
            for depth in (depth for depth, part in enumerate(path) if part.isdigit()):
                self._numbers[tuple(path[:depth])].add(int(path[depth]))
        self._held = list(self._taking_part())
        self.stages = {(each.rank, each.local): each.stage for each in self._held}

    def options(self) -> list[NameMap]:
        """List the ways of naming, the likeliest first. Only experts leave more than one."""
        found = [self._named(axis=0, by_turns=False)]
        for axis, by_turns in product((0, 1), (False, True)) if self.has_experts else ():
            if (names := self._named(axis, by_turns)) not in found:
                found.append(names)
        start = self._own.states[0]

        def has_equal_values(names: NameMap) -> bool:
            return all(
                rank.states[0][local].key == start[name].key
                for rank, own in zip(self._ranks, names, strict=True)
                for local, name in own.items()
                if name in start and name != local
            )

        return next(([names] for names in found if has_equal_values(names)), found)

    def _taking_part(self) -> Iterator[_Held]:
        numbers = {stage: at for each in self._pipelines for at, stage in enumerate(each)}
        for rank, recording in enumerate(self._ranks):
            trained, order = set(recording.trained()), _order_of_use(recording)
            for name in (n for n, each in recording.holdings.items() if each.same_as == n):
                is_slice = name.endswith(BARE) and Habit.STEPS_UNSEEN in recording.habits
                if is_slice and name not in trained:  # or a copy, of the model's own weights
                    continue
                model, inner = _split(name, recording)
                if not self._pipelines:
                    yield _Held(rank, name, name.split("."), 0)
                # A stage may keep the layers of the others, and never call them.
                elif (
                    name in trained
                    or "." not in inner
                    or order.keys() & _modules_of(name) - {model}
                ):
                    stage = numbers.get(Stage(rank, model), 0)
                    yield _Held(rank, name, (inner if self._within else name).split("."), stage)

    def _named(self, axis: int, by_turns: bool) -> NameMap:
        held = [replace(each, path=list(each.path)) for each in self._held]
        labelled = {each.label: each.same_as for each in self._own.holdings.values() if each.label}
        unlabelled = []
        for each in held:
            if name := labelled.get(self._ranks[each.rank].holdings[each.local].label):
                each.path = name.split(".")
            else:
                unlabelled.append(each)
        for depth in range(max((len(each.path) for each in unlabelled), default=0)):
            lists = defaultdict(list)
            for each in unlabelled:
                if each.path[depth:] and each.path[depth].isdigit():
                    lists[tuple(each.path[:depth])].append(each)
            for path, members in lists.items():
                self._renumber(members, depth, sorted(self._numbers[path]), axis, by_turns)
        names: NameMap = [{} for _ in self._ranks]
        for each in held:
            name = ".".join(each.path)
            names[each.rank][each.local] = self._within.get(name, name)
        if self._pipelines:
            self._name_copies(names)
            in_order = (self._by_order(with_copies) for with_copies in (False, True))
            return next(filter(self._is_complete, chain([names], in_order)), names)
        return names

    def _renumber(
        self, members: list[_Held], depth: int, wanted: list[int], axis: int, by_turns: bool
    ) -> None:
        """Number the members of one list of modules as one rank does, if they are not already."""
        if not wanted or {int(each.path[depth]) for each in members} == set(wanted):
            return

        def shares(owners: list[int]) -> list[tuple[int, int]]:
            return sorted({(o, int(m.path[depth])) for o, m in zip(owners, members, strict=True)})

        owners = [each.stage for each in members]
        if len(set(owners)) == 1:
            fitting = [each for each in self._spreads(members) if len(shares(each)) == len(wanted)]
            if not fitting:
                return
            owners, self.has_experts = fitting[min(axis, len(fitting) - 1)], True
            order = sorted(shares(owners), key=lambda share: share[::-1] if by_turns else share)
        else:
            order = shares(owners)
        if len({number for _, number in order}) < len(order) <= len(wanted):
            numbers = dict(zip(order, wanted, strict=False))
            for owner, each in zip(owners, members, strict=True):
                each.path[depth] = str(numbers[owner, int(each.path[depth])])

    def _spreads(self, members: list[_Held]) -> list[list[int]]:
        """Place the members along any axes: first those along which they differ the most."""
        axes = self._grid.wide_axes
        choices = [each for n in range(len(axes)) for each in combinations(axes, n + 1)]
        spreads = [[self._grid.position(m.rank, each) for m in members] for each in choices[::-1]]
        keys = [(m.local, self._ranks[m.rank].states[0][m.local].key) for m in members]
        return sorted(spreads, key=lambda owners: len(set(zip(owners, keys, strict=True))))

    def _name_copies(self, names: NameMap) -> None:
        """A tied weight is one tensor at one rank, and a copy on each stage that needs it."""
        oracle = self._own.holdings
        by_value = {
            rank.states[0][local].key: name
            for rank, own in zip(self._ranks, names, strict=True)
            for local, name in own.items()
            if name in oracle and len(oracle[name].shape) > 1
        }
        for rank, own in zip(self._ranks, names, strict=True):
            taken = set(own.values())
            for local, name in own.items():
                known = name if name in oracle else by_value.get(rank.states[0][local].key)
                if known and oracle[known].same_as not in taken:
                    own[local] = oracle[known].same_as

    def _is_complete(self, names: NameMap) -> bool:
        oracle = self._own.holdings
        paired = [
            (name, rank.holdings[local].shape)
            for rank, own in zip(self._ranks, names, strict=True)
            for local, name in own.items()
        ]
        fit = all(name in oracle and len(oracle[name].shape) == len(s) for name, s in paired)
        return fit and {name for name, _ in paired} >= self._own.called() & oracle.keys()

    def _by_order(self, with_copies: bool) -> NameMap:
        """Pair weights in the order of their use, where stages have names of their own."""

        def kind(recording: ScriptRecording, name: str) -> tuple[str, int]:
            return name.rpartition(".")[2], len(recording.holdings[name].shape)

        def use(order: dict[str, int], name: str) -> int:
            return min((order[each] for each in _modules_of(name) if each in order), default=0)

        own, orders = self._own, [_order_of_use(each) for each in self._ranks]
        order, used = (
            _order_of_use(own),
            {own.holdings[n].same_as for n in own.called() & own.holdings.keys()},
        )
        wanted = [
            n for n, each in own.holdings.items() if (each.same_as if with_copies else n) in used
        ]
        wanted.sort(key=lambda name: use(order, name))
        names: NameMap = [{} for _ in self._ranks]
        for pipeline in self._pipelines:
            waiting = defaultdict(list)
            for name in reversed(wanted):
                waiting[kind(own, name)].append(name)
            ranks = {stage.rank for stage in pipeline}
            held = (each for each in self._held if each.rank in ranks)
            for each in sorted(held, key=lambda h: (h.stage, use(orders[h.rank], h.local))):
                left = waiting[kind(self._ranks[each.rank], each.local)]
                names[each.rank][each.local] = left.pop() if left else ""
        self._name_copies(names)
        return names


def _order_of_use(recording: ScriptRecording) -> dict[str, int]:
    called = (name for step in recording.steps[:1] for name in step.magnitudes)
    return {name: at for at, name in enumerate(called) if not name.endswith(INPUT)}


def _modules_of(name: str) -> set[str]:
    """Name the modules that hold a weight, up to the top one."""
    path = name.split(".")
    return {".".join(path[:depth]) for depth in range(len(path))}


def _split(name: str, recording: ScriptRecording) -> tuple[str, str]:
    """Divide a weight's name into that of its top module, and the rest."""
    top, _, rest = name.partition(".")
    return (top, rest) if top in recording.models else ("", name)
