"""What the recordings add to the diagnosis of a failed step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.diagnose import wording
from parcheck.diagnose.explain import Diagnosis
from parcheck.judge.case import Case, Subject
from parcheck.results import Cause, Evidence, Kind
from parcheck.script.baselines import Baselines
from parcheck.script.recording import ScriptRecording

# A mean square is one number, so one jittered run may happen to leave it almost as it was.
_NOISES, _ROUNDINGS = 8, 16
# Advice on the arguments of a check, which a script has none of.
_FOR_CHECKS = re.compile(r", or (declare|pass load=|say compute_dtype=).*?(?=\.( |$))")


def quoting(cause: str, words: str) -> Finding:
    return Finding(Cause(cause), [Claim.QUOTED(text=words)])


def failure(subject: Subject, cause: str, words: str) -> Outcome:
    return Outcome.failure(subject, quoting(cause, words))


@dataclass
class Difference:
    """The outcomes of the stage that failed. `leading` is the one that the message is about."""

    outcomes: Sequence[Outcome]
    leading: Outcome
    place: str = ""

    @classmethod
    def explained(cls, outcomes: Sequence[Outcome]) -> Difference:
        difference = cls(outcomes, Diagnosis(outcomes, None).leading)
        for evidence in filter(None, (outcome.record.evidence for outcome in outcomes)):
            evidence.explanation = _FOR_CHECKS.sub("", evidence.explanation)
        return difference

    @property
    def gradients(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.failed and each.record.kind == Kind.GRADIENT]

    @property
    def gradient(self) -> Case | None:
        """The first that is wrong, if its pieces fit together."""
        cases = (each.case for each in self.gradients)
        return next((case for case in cases if case and case.actual is not None), None)

    @property
    def evidence(self) -> Evidence:
        self.leading.record.evidence = self.leading.record.evidence or Evidence()
        return self.leading.record.evidence

    def blame(self, cause: str, words: str) -> None:
        """For the whole step."""
        for outcome in self.outcomes:
            if outcome.failed:
                outcome.record.cause = cause
                outcome.record.evidence = outcome.record.evidence or Evidence()
                outcome.record.evidence.explanation = words

    def begins_in_forward(self, module: str) -> None:
        self.evidence.first_module = module
        self.place = f"in forward, {module or 'the model'} is the first with a wrong output."

    def begins_in_backward(self, order: Sequence[str]) -> None:
        """`order` lists the modules as their forward passes ended."""
        wrong = {each.record.name.split()[-1].rpartition(".")[0] for each in self.gradients}
        if last := next((name for name in reversed(order) if name and name in wrong), None):
            self.evidence.first_module = last
            self.place = f"in backward, {last} is the first with a wrong gradient."

    def message(self, setting: str, rerun: str) -> str:
        records = [outcome.record for outcome in self.outcomes]
        notes = {"module": [Claim.QUOTED(text=self.place)] if self.place else []}
        return wording.message(self.leading, records, setting, rerun, notes)


def first_wrong_module(
    ranks: Sequence[ScriptRecording], step: int, baselines: Baselines, dtype: torch.dtype
) -> str | None:
    """The first whose outputs have another mean square. Values in a wrong order escape this."""
    truth, jittered = (run.steps[step].activations for run in (baselines.truth, baselines.jittered))
    rounding = torch.finfo(dtype).eps * (_ROUNDINGS if dtype.itemsize > 2 else 1)
    for name, sums in truth.items():
        held = [rank.steps[step].activations.get(name) for rank in ranks]
        if all(held) and name in jittered and sums[1]:
            expected, sample = _mean([sums]), _mean([jittered[name]])
            allowed = _NOISES * abs(sample - expected) + rounding * expected
            if not abs(_mean(list(filter(None, held))) - expected) <= allowed:
                return name
    return None


def _mean(sums: list[tuple[float, int]]) -> float:
    return sum(total for total, _ in sums) / max(1, sum(size for _, size in sums))


def clipping_by_hand(
    difference: Difference, ranks: Sequence[ScriptRecording], step: int, truth: ScriptRecording
) -> str | None:
    """The words for it, if the gradients were right until the script scaled them."""
    own, *theirs = (_factor(run, step) for run in (truth, *ranks))
    is_plain_division = not own or math.isclose(1 / own, round(1 / own), rel_tol=1e-5)
    if is_plain_division or not all(theirs):
        return None

    def was_right(case: Case) -> bool:
        pairs = zip(case.sharded.shards, theirs, strict=True)
        undone = replace(case.sharded, shards=[p if p is None else p * (own / f) for p, f in pairs])
        return all(case.baseline.accepts(undone.full(members)) for members in undone.versions())

    # One wrong gradient changes the norm, and so seems to scale all the others.
    cases = (each.case for each in difference.gradients)
    if not all(case and case.actual is not None and was_right(case) for case in cases):
        return None
    factors = ", ".join(dict.fromkeys(f"{factor:.4g}" for factor in theirs))
    return (
        f"the gradients are right after backward, and are then scaled by {factors} where one rank "
        f"scales them by {own:.4g}. Take the norm over all ranks, counting each element once."
    )


def clips_before_reducing(case: Case, ranks: Sequence[ScriptRecording], step: int) -> bool:
    """Whether copies that differ when they are clipped are the same when they are stepped."""
    stepped = [rank.steps[step].clipped.get(case.sharded.subject.of) for rank in ranks]
    keys = {piece.key for piece in stepped if piece}
    return all(stepped) and len(keys) == 1 and copies_differ(case)


def _factor(run: ScriptRecording, step: int) -> float:
    before, after = run.steps[step].rescaling or (0, 0)
    return after / before if before and math.isfinite(after) else 0.0


def is_mean_of_replicas(
    case: Case, step: int, baselines: Baselines, alone: Callable[[], list[ScriptRecording]]
) -> bool:
    """Whether the gradient is the mean of what one rank gives on each replica's data `alone`."""
    if case.actual is None or copies_differ(case):
        return False
    each = [baselines.value(run, step, case.sharded.subject).double() for run in alone()]
    return case.baseline.accepts(case.baseline.truth - torch.stack(each).mean(0) + case.actual)


def copies_differ(case: Case | None) -> bool:
    """Replicas that disagree with each other are wrong, whatever one rank makes of their data."""
    if case is None or case.actual is None or len(versions := case.sharded.versions()) < 2:
        return False
    first, second = (case.sharded.full(members).double() for members in versions[:2])
    return not case.baseline.accepts(first - second + case.baseline.truth)
