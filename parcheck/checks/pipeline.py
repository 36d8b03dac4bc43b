"""From an observation to the verdict on every rank: reference, compare, explain."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from parcheck.checks import dump, scope
from parcheck.checks.compare import compare
from parcheck.checks.group import Group, Mesh
from parcheck.checks.overrides import Globs, Overrides, Tolerances
from parcheck.checks.reruns.server import RerunServer
from parcheck.diagnose.explain import Diagnosis
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.diagnose.search import FailedRun
from parcheck.errors import HiddenBugWarning, Mismatch, UsageError
from parcheck.judge.outcome import Outcome
from parcheck.observation import Observation
from parcheck.oracle import Oracle
from parcheck.oracle.reference import Reference, reference
from parcheck.oracle.updates import Updates
from parcheck.results import Comparison

_REMEMBERED = 1 << 25  # weights times steps: the diagnosis gets all the steps of a small model
# The search for a cause begins nothing new after these seconds and this many times the check's own.
# At twice that it counts as hung, and the controller ends it.
_SEARCH_SECONDS, _SEARCH_TIMES, _GRACE = 15, 4, 2


class Check:
    """One call of a check. Every rank calls each method; only the root has the comparisons."""

    def __init__(self, mesh: Mesh, tolerance: Tolerances = None, ignore: Globs = None):
        self.group = Group.of(mesh)
        self.overrides = Overrides(tolerance, ignore)
        self.scope = scope.current()
        self.number = self.scope.checks
        self.scope.checks += 1
        self._began = time.monotonic()
        self._records: list[Comparison] = []
        self._history: list[Observation] = []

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
        found = Reference({}, ())

        def outcomes() -> list[Outcome]:
            nonlocal found
            found = reference(oracle, observation)
            if updates is not None:
                found.updates = updates.baselines(observation, found.unused)
            return compare(observation, found, self.overrides)

        self.settle(outcomes, FailedRun(oracle, self._history, updates), server)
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
        diagnosis = cache(lambda: Diagnosis(outcomes, context))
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
        with self.scope.searching(mismatch, self._records, _GRACE * seconds):
            return Mismatch(*server.serve(self.group, self.number, searched))

    def record(self, outcomes: Sequence[Outcome], step: int | None = None) -> None:
        """Only the root's count."""
        for outcome in outcomes if self.group.is_root else ():
            outcome.record.check, outcome.record.step = self.number, step
            self._records.append(outcome.record)
            self.scope.comparisons.append(outcome.record)

    def conclude(self, health: Callable[[], Iterable[str]] = list) -> None:
        """A check that cannot fail is not a pass. `health` lists, on the root, what it would miss.

        Every rank warns, so that where warnings are errors none is left waiting for another.
        """
        __tracebackhide__ = True
        blind: list[Outcome] = []
        *doubts, is_blind = self.group.on_root(
            lambda: [*self._blind(blind), *health(), bool(blind)]
        )
        if is_blind:
            self.settle(lambda: blind)
        for words in doubts:
            warnings.warn(HiddenBugWarning(words), stacklevel=3)

    def _blind(self, failures: list[Outcome]) -> Iterator[str]:
        made = [c for c in self._records if c.kind != "weight" and c.verdict != "ignored"]
        blind = [c for c in made if c.verdict == "blind"]
        if not made:
            raise UsageError("there is nothing to compare: every result is None or ignored")
        if not blind:
            return
        names = ", ".join(dict.fromkeys(c.name for c in blind[:4]))
        words = (
            f"zeros would pass for {names}: the error "
            "allowed is as large as the values. Tighten tolerance=, or use inputs, weights and "
            "learning rates that keep the result well above the dtype's rounding."
        )
        if len(blind) == len(made):
            self.scope.comparisons.remove(blind[0])
            blind[0].verdict = "fail"
            failures.append(
                Outcome(blind[0]).because("blind", f"this check cannot fail, as {words}")
            )
        elif not self.scope.nodeid:  # under pytest the status `weak` says it
            yield words
