"""Replay in a check: record on the ranks, judge by it on the root, and fall back where it fails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from parcheck.checks.group import Group
from parcheck.core.claims import Claim
from parcheck.core.draws import Recording
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.oracle.reference import Reference
from parcheck.oracle.replay import Deviation, Recorder
from parcheck.oracle.replay.deviations import Unmatched
from parcheck.results import Cause, Kind

DRAWS = Subject(Kind.DRAW, "randomness")
_CAUSES = {"draw": Cause.WRONG_DRAW, "replicas": Cause.REPLICAS_DIFFER}


class Replaying:
    """Every rank calls the methods that are not the root's. A plain oracle costs no recording."""

    def __init__(self) -> None:
        self.is_needed = False  # the root finds that out, and `begin` tells the others
        self.warnings: list[str] = []  # on the root
        self._dropout = True
        self._unmatched: Unmatched | None = None  # on the root: why dropout is off
        self._recorder = self._last = Recorder(dist.get_rank())

    def begin(self, group: Group) -> None:
        self.is_needed = group.channel.broadcast(self.is_needed)

    def listening(self) -> AbstractContextManager[Any]:
        """Around each part of the parallel side's pass."""
        return self._recorder.listening() if self.is_needed else nullcontext()

    @property
    def drew(self) -> bool:
        """Whether this rank made any draw in the last pass."""
        return self._last.drawn > 0

    def as_before(self) -> AbstractContextManager[Any]:
        """Around a rerun of the last forward pass, so that it draws the same."""
        return self._last.repeating()

    def gather(self, group: Group, last: bool = True) -> list[Recording]:
        """What every rank has recorded so far, on the root. After the `last` a new pass begins."""
        own = self._recorder.recording
        if not self.is_needed:
            return []
        if last:
            self._last, self._recorder = self._recorder, Recorder(own.rank, self._dropout)
            self._last.recording = Recording()
        if any(event.values.is_cuda for event in own.events):
            torch.cuda.synchronize()  # they were copied on whichever stream made them
        return group.channel.collect(own, Recording, copy=False)

    def judge(
        self,
        refer: Callable[[bool, bool], Reference],
        compare: Callable[[Reference], list[Outcome]],
    ) -> tuple[Reference, list[Outcome]]:
        """On the root. There are no outcomes if the pass has to be made again without dropout.

        `refer` takes the `dropout` and `free` of a Replay.
        """
        found = refer(self._dropout, False)
        replay = found.oracle.replay
        if obstacle := replay.obstacle(failed=False):
            return found, self._fall_back(obstacle, found)
        outcomes = compare(found)
        failed = {o.record.name for o in outcomes if o.failed and o.record.kind != Kind.UPDATE}
        if failed and (obstacle := replay.obstacle(failed=True)):
            return found, self._fall_back(obstacle, found)
        if failed and self._unmatched and replay.drew_unseen:  # their dropout may still be on
            raise _refusal(self._unmatched)
        deviations = [each for each in replay.deviations if each.kind != "sign"]
        if self._unmatched and not (failed or self._unmatched.is_guess):
            # The values were lost with dropout on and are found without: an extra one changed them.
            extra = [each for each in deviations if each.kind == "extra"]
            deviations[:0] = [replace(each, kind="draw", decisive=True) for each in extra]
        if failed and replay.unmatched_choices and not deviations:
            lenient = refer(self._dropout, True)
            again = compare(lenient)
            if not any(outcome.failed and outcome.record.name in failed for outcome in again):
                note = _unmatched_choice(replay.unmatched_choices[0])
                found, outcomes = lenient, [_weak(o, note, failed) for o in again]
        self.warnings = self.warnings or replay.pool.warnings
        if deviations and deviations[0].kind in _CAUSES:
            outcomes = _blamed(outcomes, deviations[0])
        if self._unmatched and not any(outcome.failed for outcome in outcomes):
            outcomes.append(Outcome.noted(DRAWS, "weak", _unmatched_dropout(self._unmatched)))
        return found, outcomes

    def must_repeat(self, group: Group) -> bool:
        """Whether the last pass could not be judged. Dropout is then off from here on."""
        if not (self.is_needed and self._dropout):
            return False
        self._dropout = not group.channel.broadcast(bool(self._unmatched))
        self._recorder = Recorder(self._recorder.recording.rank, self._dropout)
        return not self._dropout

    def _fall_back(self, obstacle: Unmatched, found: Reference) -> list[Outcome]:
        if not (obstacle.is_dropout and self.is_needed):
            raise _refusal(obstacle)
        list(found.updates)  # the oracle's optimizer must not miss a step
        self._unmatched = obstacle
        return []


def _refusal(draw: Unmatched) -> UsageError:
    return UsageError(
        f"{draw} matches no draw of the ranks by its values, so the two sides cannot be compared. "
        "Draw with the same function of torch on both sides, outside compiled code and custom "
        "kernels; or set dropout to 0, call .eval(), or pass the random values in as inputs"
    )


def _unmatched_dropout(draw: Unmatched) -> str:
    return (
        f"{draw} matches no draw of the ranks by its values, so the check was made with dropout "
        "off on both sides, and dropout itself is unchecked. Apply it to the same values on both "
        "sides, or set it to 0."
    )


def _unmatched_choice(call: Unmatched) -> str:
    return (
        f"{call} matches nothing on the ranks by its values, so the result passes only with the "
        "oracle's own flips counted as noise, which hides bugs. Make the choice with the same "
        "function of torch on both sides, outside compiled code, or test in float32."
    )


def _weak(outcome: Outcome, note: str, names: set[str]) -> Outcome:
    if outcome.record.name not in names or outcome.record.verdict != "pass":
        return outcome
    return outcome.with_verdict("weak", note)


def _blamed(outcomes: list[Outcome], deviation: Deviation) -> list[Outcome]:
    if deviation.decisive and not any(outcome.failed for outcome in outcomes):
        outcomes = [Outcome.noted(DRAWS, "fail"), *outcomes]
    facts, site = [Claim.QUOTED(text=deviation.words)], deviation.site
    finding = Finding(_CAUSES[deviation.kind], facts, line=site.line, module=site.module)
    return [outcome.because(finding) for outcome in outcomes]
