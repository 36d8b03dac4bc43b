"""Gives a recording the oracle's names, where a change has renamed, fused or split weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from msgspec import structs

from parcheck.core.pairing import Holding
from parcheck.engines.base import Placed
from parcheck.errors import CannotTell, Reason
from parcheck.script.recording import RecordedStep, ScriptRecording, StoredShard
from parcheck.script.store import Store

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


class SameRows(NamedTuple):
    """Weights that hold the same rows, once each side's are joined along dimension 0."""

    tested: list[str]
    oracle: list[str]


def match(tested: Shapes, oracle: Shapes) -> list[SameRows]:
    """Pair weights in their order, among those whose rows have one shape."""
    matches: list[SameRows] = []
    for row in dict.fromkeys(shape[1:] for shape in (*oracle.values(), *tested.values())):
        sides = [{n: s for n, s in side.items() if s[1:] == row} for side in (tested, oracle)]
        matches += _match_rows(*sides)
    return matches


def _match_rows(tested: Shapes, oracle: Shapes) -> Iterator[SameRows]:
    waiting, current, rows = (list(tested), list(oracle)), SameRows([], []), [0, 0]
    while any(waiting) or any(current):
        side = int(rows[1] < rows[0])  # the one that is behind
        if not waiting[side]:
            name, whose = [*current[1 - side], *waiting[1 - side]][0], ("oracle", "tested side")
            raise CannotTell(
                Reason.UNPAIRED,
                f"the {whose[side]}'s {name} has no counterpart, by its name or by its shape.",
            )
        current[side].append(name := waiting[side].pop(0))
        rows[side] += ((tested, oracle)[side][name] or (1,))[0]
        if rows[0] == rows[1] and all(current):
            yield current
            current = SameRows([], [])


@dataclass
class Renaming:
    matches: list[SameRows]
    oracle: Mapping[str, Holding]
    store: Store

    @classmethod
    def between(cls, tested: ScriptRecording, own: ScriptRecording, store: Store) -> Renaming:
        def unpaired(side: ScriptRecording, other: ScriptRecording) -> Shapes:
            used = {*side.used, *side.trained()}
            return {
                name: holding.shape
                for name, holding in side.holdings.items()
                if name in used and name == holding.same_as
                if not (name in other.holdings and other.holdings[name].shape == holding.shape)
            }

        return cls(match(unpaired(tested, own), unpaired(own, tested)), own.holdings, store)

    def is_proven(self, renamed: ScriptRecording, own: ScriptRecording) -> bool:
        """Whether the pairs are the only ones possible, or start from the same values."""
        rows = [self.oracle[each.oracle[0]].shape[1:] for each in self.matches]
        return all(
            (len(tested) == len(oracle) == rows.count(row) == 1)
            or all(renamed.states[0][name].key == own.states[0][name].key for name in oracle)
            for (tested, oracle), row in zip(self.matches, rows, strict=True)
        )

    def describe(self) -> str:
        pairs = [f"{' + '.join(ours)} with {' + '.join(theirs)}" for ours, theirs in self.matches]
        more = f", and {len(pairs) - 3} more" if pairs[3:] else ""
        return f"Weights were paired by their order and shapes: {', '.join(pairs[:3])}{more}."

    def apply_to_all(self, recordings: Sequence[ScriptRecording]) -> list[ScriptRecording]:
        return list(map(self._apply, recordings))

    def _apply(self, recording: ScriptRecording) -> ScriptRecording:
        holdings = self._alike(recording.holdings)
        for name in (name for each in self.matches for name in each.oracle):
            holdings |= {n: h for n, h in self.oracle.items() if h.same_as == name}
        return structs.replace(
            recording,
            steps=[self._step(step) for step in recording.steps],
            states=[self._tensors(state) for state in recording.states],
            holdings=holdings,
            used=list(self._alike(dict.fromkeys(recording.used))),
        )

    def _step(self, step: RecordedStep) -> RecordedStep:
        return structs.replace(
            step,
            gradients=self._tensors(step.gradients),
            clipped=self._tensors(step.clipped),
            rates=self._alike(step.rates),
            settings=self._alike(step.settings),
        )

    def _others(self, by_name: Mapping[str, T]) -> dict[str, T]:
        renamed = {name for each in self.matches for name in each.tested}
        return {name: value for name, value in by_name.items() if name not in renamed}

    def _alike(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """Rename what all the rows of a weight have in common."""
        known = (each for each in self.matches if each.tested[0] in by_name)
        return self._others(by_name) | {n: by_name[m.tested[0]] for m in known for n in m.oracle}

    def _tensors(self, shards: Mapping[str, T]) -> dict[str, T | StoredShard]:
        found: dict[str, T | StoredShard] = {**self._alike(shards)}
        for tested, oracle in self.matches:
            held = [shard for name in tested if isinstance(shard := shards.get(name), StoredShard)]
            if len(held) == len(tested) and all(shard.key for shard in held):
                shapes = [self.oracle[name].shape for name in oracle]
                joined = torch.cat([self.store.full([shard]).flatten() for shard in held])
                parts = joined.split([torch.Size(shape).numel() for shape in shapes])
                for name, part, shape in zip(oracle, parts, shapes, strict=True):
                    found[name] = self.store.shard(Placed.whole(part.view(shape)))
        return found
