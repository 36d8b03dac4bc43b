"""Rewrites one rank's recording in the names and the shapes of the run at one rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from msgspec import structs

from parcheck.core.activations import Spot
from parcheck.core.pairing import Holding
from parcheck.script.pairing.placements import Split
from parcheck.script.recording import INPUT, RecordedStep, ScriptRecording, StoredShard, StoredTrace

T = TypeVar("T")


@dataclass
class Translation:
    rank: int
    start: ScriptRecording  # the rank's first run, whose names any later one has too
    names: Mapping[str, str]  # of the weights that take part
    splits: Mapping[str, Split]  # of those that are cut by hand, by one rank's names
    oracle: Mapping[str, Holding]
    own_buffers: frozenset[str]  # constants that differ by rank, which one rank must not be given

    def apply(self, recording: ScriptRecording) -> ScriptRecording:
        return structs.replace(
            recording,
            steps=[self._step(step) for step in recording.steps],
            states=[self._tensors(state) for state in recording.states],
            holdings=self._holdings(recording.holdings),
            buffers=list(self._renamed(dict.fromkeys(recording.buffers))),
            used=list(self._renamed(dict.fromkeys(recording.used))),
            batch_norms=[self.module(name) for name in recording.batch_norms],
            traces=[self._trace(trace) for trace in recording.traces],
        )

    @cached_property
    def _modules(self) -> dict[str, str]:
        """A module is renamed as the weights in it are."""
        found: dict[str, str] = {}
        name_counts = Counter(holding.same_as for holding in self.oracle.values())
        for local, name in self.names.items():
            # A copy of a tied weight has the name of the original, which lies in another module.
            is_tied = name_counts[name] > 1
            while local and name and not (is_tied and local.rpartition(".")[0] not in name):
                local, name = local.rpartition(".")[0], name.rpartition(".")[0]
                found.setdefault(local, name)
        return found

    def module(self, local: str) -> str:
        if local.endswith(INPUT):
            return self.module(local.removesuffix(INPUT)) + INPUT
        if local in self._modules or not local:
            return self._modules.get(local, "")
        outer, _, own = local.rpartition(".")
        return f"{self.module(outer)}.{own}".lstrip(".")

    def _name(self, local: str) -> str | None:
        if local in self.start.holdings:
            return self.names.get(local)
        return None if local in self.own_buffers else self.module(local)

    def _renamed(self, by_name: Mapping[str, T]) -> dict[str, T]:
        return {name: value for local, value in by_name.items() if (name := self._name(local))}

    def _tensors(self, shards: Mapping[str, T]) -> dict[str, T | StoredShard]:
        found: dict[str, T | StoredShard] = {**self._renamed(shards)}
        for name, shard in found.items():
            if isinstance(shard, StoredShard) and name in self.splits:
                found[name] = self.splits[name].of(self.rank, shard)
        return found

    def _holdings(self, holdings: Mapping[str, Holding]) -> dict[str, Holding]:
        found = {}
        for local, holding in holdings.items():
            if first := self.names.get(holding.same_as):
                holding = structs.replace(holding, same_as=first)
                if split := self.splits.get(first):
                    shape = split.placements[self.rank].full_shape
                    holding = structs.replace(holding, shape=shape, is_placed=True)
                found[self.names.get(local) or self.module(local)] = holding
        return found

    def _step(self, step: RecordedStep) -> RecordedStep:
        return structs.replace(
            step,
            gradients=self._tensors(step.gradients),
            clipped=self._tensors(step.clipped),
            rates={self.names.get(name, name): rate for name, rate in step.rates.items()},
            settings=self._renamed(step.settings),
            in_eval_mode=[self.module(name) for name in step.in_eval_mode],
            magnitudes={self.module(name): each for name, each in step.magnitudes.items()},
        )

    def _trace(self, trace: StoredTrace) -> StoredTrace:
        def renamed(spots: list[Spot]) -> list[Spot]:
            return [spot._replace(module=self.module(spot.module)) for spot in spots]

        flow = trace.flow
        calls = {self.module(name): count for name, count in flow.calls.items()}
        forward, backward = renamed(flow.forward), renamed(flow.backward)
        flow = structs.replace(flow, calls=calls, forward=forward, backward=backward)
        return structs.replace(trace, flow=flow)
