"""From an observation to the verdict on every rank: reference, compare, explain."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from parcheck.checks import dump, scope
from parcheck.checks.agreement import require_same_call
from parcheck.checks.compare import compare
from parcheck.checks.group import Group, Mesh
from parcheck.checks.overrides import Globs, Overrides, Tolerances
from parcheck.checks.replaying import Replaying
from parcheck.checks.reruns.server import RerunServer
from parcheck.checks.strength import shortfalls
from parcheck.core.observation import Inputs, Observation
from parcheck.core.outcome import Outcome
from parcheck.diagnose.explain import Diagnosis
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.diagnose.search import FailedRun
from parcheck.errors import HiddenBugWarning, Mismatch
from parcheck.explore.inputs import refuse_nan, refuse_overflow, varied
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.following import FollowedState
from parcheck.oracle.reference import Reference, probe
from parcheck.oracle.updates import Updates

_REMEMBERED = 1 << 25  # weights times steps: the diagnosis gets all the steps of a small model
# The search for a cause begins nothing new after these seconds and this many times the check's own.
# At twice that it counts as hung, and the controller ends it.
_SEARCH_SECONDS, _SEARCH_TIMES, _GRACE = 15, 4, 2
_MOST_NOTES = 4


class Check:
    """One call of a check. Every rank calls each method; only the root has the comparisons."""

    def __init__(
        self,
        function: str,
        mesh: Mesh,
        tolerance: Tolerances = None,
        ignore: Globs = None,
        **options: Any,
    ):
        """`options` are the others on which the ranks must agree."""
        self.group = Group.of(mesh)
        ignore = ignore if ignore is None or isinstance(ignore, str) else sorted(ignore, key=repr)
        require_same_call(
            self.group, function, {"tolerance": tolerance, "ignore": ignore, **options}
        )
        self.overrides = Overrides(tolerance, ignore)
        self.scope = scope.current()
        self.number = self.scope.checks
        self.scope.checks += 1
        self._began = time.monotonic()
        self.followed, self.replaying = FollowedState(), Replaying()
        self.outcomes: list[Outcome] = []
        self.stepping: list[Any] = []  # what a wrong update's message may point to
        self._history: list[Observation] = []
        self._probed: Any = None

    def varied(self, values: Any, layouts: Layouts) -> Any:
        """The inputs as `parcheck explore` wants them."""
        if (variation := self.scope.variation) is None:
            return values
        return varied(values, layouts, self.group.grid, variation, self.scope.outline)

    def probe(
        self, oracle: Oracle, inputs: Inputs, before: Mapping[Subject, Sharded], with_backward: bool
    ) -> Any:
        """On the root: what the oracle returns. Its next run must return the same."""
        first = probe(self.followed.start(oracle, before), inputs, with_backward)
        self._probed, self.replaying.is_needed = first.outputs, first.playback.heard_any
        if self.scope.variation and self.scope.variation.values:
            refuse_overflow(self._probed)
        return self._probed

    def verify(
        self,
        observation: Observation,
        oracle: Oracle,
        server: RerunServer,
        updates: Updates | None = None,
    ) -> Reference:
        """Hold a pass or a step to the oracle. Only the root's reference has anything."""
        __tracebackhide__ = True
        size = sum(weight.numel() for weight in oracle.parameters.values())
        self._history = [*self._history, observation][-max(1, _REMEMBERED // max(size, 1)) :]
        oracle = self.followed.start(oracle, observation.before)
        found, context = Reference(oracle, {}, ()), FailedRun(oracle, self._history, updates)
        probed, self._probed = self._probed, None

        def refer(dropout: bool, free: bool) -> Reference:
            own = replace(oracle, replay=replace(oracle.replay, dropout=dropout, free=free))
            made = self.followed.reference(own, observation, self.overrides.ignores, probed)
            if self.scope.is_varied:
                refuse_nan(each.truth for each in made.baselines.values())
            if updates is not None:
                made.updates = updates.baselines(observation, made.unused)
                made.minds_zero = updates.minds_zero
            return made

        def outcomes() -> list[Outcome]:
            nonlocal found
            held = partial(compare, observation, overrides=self.overrides)
            found, made = self.replaying.judge(refer, held)
            context.oracle = found.oracle
            return made

        self.settle(outcomes, context, server)
        return found

    def settle(
        self,
        make: Callable[[], Iterable[Outcome]],
        context: FailedRun | None = None,
        server: RerunServer | None = None,
    ) -> None:
        """Record the outcomes that the root makes. If one failed, raise Mismatch on every rank."""
        __tracebackhide__ = True
        outcomes: list[Outcome] = []

        def failed() -> bool:
            outcomes.extend(make())
            self.record(outcomes, context.observation.step if context else None)
            return any(outcome.failed for outcome in outcomes)

        if self.group.on_root(failed):
            raise self._mismatch(outcomes, context, server or RerunServer(None))

    def _mismatch(
        self, outcomes: Sequence[Outcome], context: FailedRun | None, server: RerunServer
    ) -> Mismatch:
        """The verdict is with the controller before anything is run again to find its cause."""
        diagnosis = cache(lambda: Diagnosis(outcomes, context, self.stepping))
        seconds = _SEARCH_SECONDS + _SEARCH_TIMES * (time.monotonic() - self._began)

        def worded() -> list[Any]:
            found, names = diagnosis(), [each.record.name for each in outcomes if each.failed]
            if self.scope.dump_dir is not None:
                dump.save(self.scope.dump_dir, self.scope.nodeid, outcomes)
            dtype = self.scope.dtype or found.leading.record.dtype
            setting = [f"world {len(self.group.grid)}", dtype, f"seed {self.scope.seed}"]
            text = found.message(", ".join(filter(None, setting)), self.scope.rerun)
            return [text, found.leading.record.cause, names, found.line]

        def searched(reruns: Reruns | None) -> list[Any]:
            diagnosis().search(reruns, seconds)
            return worded()

        mismatch = Mismatch(*self.group.on_root(worded))
        if context is None or not self.scope.search:
            return mismatch
        records = [outcome.record for outcome in self.outcomes]
        with self.scope.searching(mismatch, records, _GRACE * seconds):
            return Mismatch(*server.serve(self.group, self.number, searched))

    def record(self, outcomes: Sequence[Outcome], step: int | None = None) -> None:
        """Only the root's count."""
        for outcome in outcomes if self.group.is_root else ():
            outcome.record.check, outcome.record.step = self.number, step
            self.outcomes.append(outcome)
            self.scope.comparisons.append(outcome.record)

    def conclude(self, health: Callable[[], Iterable[str]] = list) -> None:
        """A check that cannot fail is not a pass. `health` lists, on the root, what it would miss.

        Every rank warns, so that where warnings are errors none is left waiting for another.
        """
        __tracebackhide__ = True
        is_training = any(each.step for each in self._history)
        self.settle(lambda: shortfalls(self.outcomes, is_training))

        def doubts() -> list[str]:
            # Under pytest the status `weak` says it.
            weak = [
                each.record for each in self.outcomes if each.record.verdict in ("weak", "blind")
            ]
            notes = [] if self.scope.nodeid else [record.note for record in weak[:_MOST_NOTES]]
            return [*dict.fromkeys(notes), *health(), *self.replaying.warnings]

        for words in self.group.on_root(doubts):
            warnings.warn(HiddenBugWarning(words), stacklevel=3)
