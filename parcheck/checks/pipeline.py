"""One call of a check: the root verifies each step, and every rank gets the verdict."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from parcheck.checks import dump, scope
from parcheck.checks.agreement import require_same_call
from parcheck.checks.group import Group, Mesh
from parcheck.checks.replaying import Replaying
from parcheck.checks.reruns.server import RerunServer
from parcheck.core.observation import Observation
from parcheck.core.outcome import Outcome, failures
from parcheck.diagnose.explain import explain
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.errors import HiddenBugWarning, Mismatch
from parcheck.explore.inputs import varied
from parcheck.layouts.trees import Layouts
from parcheck.oracle.reference import OracleReference
from parcheck.oracle.replay.review import RepeatWithoutDropout
from parcheck.verify import Verification, verify
from parcheck.verify.overrides import Globs, Overrides, Tolerances
from parcheck.verify.strength import shortfalls
from parcheck.watch import poison

# The search for a cause begins nothing new after these seconds and this many times the check's own.
# At twice that it counts as hung, and the controller ends it.
_SEARCH_SECONDS, _SEARCH_TIMES, _GRACE = 15, 4, 2
_MOST_NOTES = 4


@dataclass
class CheckStep:
    """The `Step` of a check, which all ranks `take` together. `server` can take it again."""

    take: Callable[[], Observation]
    server: Callable[[Observation], RerunServer]
    observation: Observation | None = None

    def observe(self) -> Observation:
        __tracebackhide__ = True
        self.observation = None
        self.observation = self.take()
        return self.observation


class Check:
    """One call of a check. Every rank calls each method; only the root has the outcomes."""

    def __init__(
        self,
        function: str,
        mesh: Mesh,
        tolerance: Tolerances = None,
        ignore: Globs = None,
        **options: object,
    ):
        """Make sure that all ranks make the same call. `options` are its other arguments."""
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
        self.replaying = Replaying()
        self.outcomes: list[Outcome] = []

    def varied(self, values: Any, layouts: Layouts) -> Any:
        """Change the inputs as `parcheck explore` wants them."""
        if (variation := self.scope.variation) is None:
            return values
        return varied(values, layouts, self.group.grid, variation, self.scope.outline)

    def verify(self, step: CheckStep, reference: OracleReference) -> Observation:
        """Take a pass or a step, and have the root verify it. A failure raises on every rank."""
        __tracebackhide__ = True
        verification = None
        try:
            with poison.on_cpu(False):  # it would only slow us down: the ranks' pass turns it on
                if self.group.is_root:
                    verification = verify(step, reference, self.overrides)
                else:
                    step.observe()
        except RepeatWithoutDropout:
            pass
        except Exception as error:
            if step.observation is not None:  # else the others may be in any collective
                self.group.raise_on_all(error)
            raise
        assert step.observation is not None
        failed = self.group.on_root(lambda: verification and self._note(verification))
        if failed is None:
            self.replaying.switch_dropout_off()
            return self.verify(step, reference)
        if failed:
            raise self._searched(verification, step.server(step.observation))
        return step.observation

    def settle(self, make: Callable[[], Iterable[Outcome]]) -> None:
        """Record outcomes that the root makes with no reference. A failure raises on every rank."""
        __tracebackhide__ = True

        def judge() -> None:
            outcomes = list(make())
            if self._note(verification := Verification(outcomes, explain(outcomes))):
                raise self._mismatch(verification)

        self.group.on_root(judge)

    def record(self, outcomes: Sequence[Outcome]) -> None:
        """Add the outcomes to the test's results. Does nothing on other ranks than the root."""
        if self.group.is_root:
            for outcome in outcomes:
                outcome.record.check = self.number
                self.outcomes.append(outcome)
                self.scope.comparisons.append(outcome.record)

    def conclude(self, health: Callable[[], Iterable[str]] = list) -> None:
        """Refuse a check that could not have failed, and warn of what `health` says it would miss.

        Every rank warns, so that where warnings are errors none is left waiting for another.
        """
        __tracebackhide__ = True
        self.settle(lambda: shortfalls(self.outcomes))

        def doubts() -> list[str]:
            if self.scope.nodeid:  # under pytest the status `weak` says the rest
                return list(health())
            weak = [o.record.note for o in self.outcomes if o.record.verdict in ("weak", "blind")]
            return [*dict.fromkeys(weak[:_MOST_NOTES]), *health()]

        for words in self.group.on_root(doubts):
            warnings.warn(HiddenBugWarning(words), stacklevel=3)

    def _note(self, verification: Verification) -> bool:
        """Record a verification, and say whether it failed."""
        self.record(verification.outcomes)
        return verification.diagnosis is not None

    def _searched(self, verification: Verification | None, server: RerunServer) -> Mismatch:
        """Look further for the cause. The controller has the verdict before anything runs again."""
        seconds = _SEARCH_SECONDS + _SEARCH_TIMES * (time.monotonic() - self._began)

        def fields(mismatch: Mismatch) -> list[Any]:
            return [str(mismatch), mismatch.cause, mismatch.tensors, mismatch.line]

        def search(reruns: Reruns | None) -> list[Any]:
            assert verification and verification.diagnosis
            verification.diagnosis.search(reruns, seconds)
            return fields(self._mismatch(verification))

        mismatch = Mismatch(*self.group.on_root(lambda: fields(self._mismatch(verification))))
        if not self.scope.search:
            return mismatch
        records = [outcome.record for outcome in self.outcomes]
        with self.scope.searching(mismatch, records, _GRACE * seconds):
            return Mismatch(*server.serve(self.group, self.number, search))

    def _mismatch(self, verification: Verification | None) -> Mismatch:
        assert verification and verification.diagnosis
        outcomes, diagnosis = verification.outcomes, verification.diagnosis
        if self.scope.dump_dir is not None:
            dump.save(self.scope.dump_dir, self.scope.nodeid, outcomes)
        leading = diagnosis.leading.record
        dtype = self.scope.dtype or leading.dtype
        setting = [f"world {len(self.group.grid)}", dtype, f"seed {self.scope.seed}"]
        text = diagnosis.message(", ".join(filter(None, setting)), self.scope.rerun)
        names = [each.record.name for each in failures(outcomes)]
        return Mismatch(text, leading.cause, names, diagnosis.line)
