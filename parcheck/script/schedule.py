"""Whether the learning rate takes the same course on several ranks as on one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Kind
from parcheck.script import CannotTell
from parcheck.script.causes import failure
from parcheck.script.dealing import Dealer
from parcheck.script.recording import ASKED_FOR_LENGTH, SCHEDULES_BY_BATCH, ScriptRecording

RATE = Subject(Kind.SCHEDULE, "learning rate")

_SAME = 1e-9  # relative: rates are Python floats, and a cosine starts very flat
# A schedule made from a loader's length rounds that length, and so drifts by this share at most of
# what the larger batch changes.
_ROUNDED_LENGTH = 0.35
_SCALING_POWERS = (-1, -0.5, 0, 0.5, 1)  # of the world or the batch, by which people scale a rate
_DIVIDES_A_LENGTH = re.compile(r"len\([\w.]+\)\s*/")

Rates = list[float]


def compare_rates(dealer: Dealer, followed: ScriptRecording, source: str) -> Outcome:
    """`followed` had the ranks' batches and epochs, and `own` the script's own at one rank."""
    ranks, own, has_grown = dealer.ranks, dealer.own, dealer.growth != 1
    ratios: dict[str, str] = {}  # each with the first parameter that has it
    for name in {name: None for step in followed.steps for name in step.rates}:
        theirs = {tuple(rates) for rank in ranks if (rates := _rates(rank, name))}
        if len(theirs) > 1:
            words = f"it differs between ranks: {' and '.join(map(_listed, sorted(theirs)))}."
            advice = "Step the scheduler on every rank."
            return failure(RATE, "replicas-differ", f"{words} {advice}")
        if not theirs:
            continue
        rates, expected, alone = list(theirs.pop()), _rates(followed, name), _rates(own, name)
        ratio = _ratio(rates, expected) or _ratio(rates, alone) or _near(rates, expected, alone)
        extra = _extra_steps(ranks[0], followed)
        by_design = {SCHEDULES_BY_BATCH, ASKED_FOR_LENGTH} <= ranks[0].seen and has_grown
        is_flat = len(set(rates)) == 1
        if ratio is not None and extra and is_flat and SCHEDULES_BY_BATCH not in ranks[0].seen:
            raise CannotTell(f"{extra} The rate does not change in so few steps: raise --steps.")
        if ratio is not None and (ratio == 1 or not extra or by_design or is_flat):
            ratios.setdefault(f"{ratio:.4g}", name)
            continue
        words = f"it is {_listed(rates)} on the ranks, and {_listed(expected)} at one rank."
        if has_grown and not extra and _DIVIDES_A_LENGTH.search(source):
            raise CannotTell(
                f"the learning rates differ: {words} That is right if the schedule counts "
                "samples. Give --one-rank-args with a batch as large as all the ranks' together."
            )
        advice = extra or "The schedule advances with the world."
        return failure(RATE, "schedule", f"{words} {advice} Advance it once a step.")
    sizes = (len(ranks), len(dealer.replicas), float(dealer.growth))
    by_size = {f"{size**power:.4g}" for size in sizes for power in _SCALING_POWERS}
    if len(ratios) > 1 and ratios.keys() - by_size:
        each = ", and ".join(f"{ratio} times for {name}" for ratio, name in [*ratios.items()][:3])
        words = f"against one rank's it is {each}. Check each weight's group."
        return failure(RATE, "wrong-update", words)
    scaled = ", ".join(sorted(ratios.keys() - {"1"}))
    outcome = Outcome.noted(RATE, "pass")
    note = f"The learning rate is {scaled} times that at one rank in every step." * bool(scaled)
    return replace(outcome, record=replace(outcome.record, note=note))


def _rates(recording: ScriptRecording, name: str) -> Rates:
    return [step.rates[name] for step in recording.steps if name in step.rates]


def _listed(rates: Sequence[float]) -> str:
    return ", ".join(f"{rate:.8g}" for rate in rates)


def _ratio(rates: Rates, expected: Rates) -> float | None:
    """The one factor between the two, if there is one."""
    if len(expected) < len(rates):
        return None
    pairs = list(zip(rates, expected, strict=False))
    ratio = next((ours / theirs for ours, theirs in pairs if theirs), 1.0)
    if all(math.isclose(ours, ratio * theirs, rel_tol=_SAME) for ours, theirs in pairs):
        return 1.0 if math.isclose(ratio, 1, rel_tol=_SAME) else ratio or None
    return None


def _near(rates: Rates, expected: Rates, alone: Rates) -> float | None:
    ratio = next(
        (ours / theirs for ours, theirs in zip(rates, expected, strict=False) if theirs), 0
    )
    is_near = len(alone) >= len(rates) and all(
        abs(ours - ratio * theirs) <= ratio * (_ROUNDED_LENGTH * abs(theirs - own) + _SAME * theirs)
        for ours, theirs, own in zip(rates, expected, alone, strict=False)
    )
    return ratio if is_near and ratio else None


def _extra_steps(rank: ScriptRecording, followed: ScriptRecording) -> str:
    theirs, ours = (run.steps[-1].scheduled - run.steps[0].scheduled for run in (rank, followed))
    if theirs == ours:
        return ""
    return f"The scheduler was stepped {theirs} times on a rank where it was stepped {ours} at one."
