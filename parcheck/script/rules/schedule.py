"""Whether the learning rate takes the same course on several ranks as on one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.diagnose.wording import sentences
from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Subject
from parcheck.launch.failure import name_ranks
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.recording import Habit, ScriptRecording
from parcheck.script.rules.courses import LATER, parts_later
from parcheck.script.step import Recordings

_RATE = Subject(Kind.SCHEDULE, "learning rate")
_SAME = 1e-9  # relative: rates are Python floats, and a cosine starts very flat
# A schedule made from a loader's length rounds that length, and so drifts by this share at most of
# what the larger batch changes.
_ROUNDED_LENGTH = 0.35
_SCALING_POWERS = (-1, -0.5, 0, 0.5, 1)  # of the world or the batch, by which people scale a rate

Rates = list[float]


def compare_rates(data: Rebatcher, followed: ScriptRecording) -> Outcome:
    """Hold the ranks' rates to those of the run that had their batches, or else of its own."""
    ranks = data.runs.ranks
    ratios: dict[str, str] = {}  # each with the first parameter that has it
    for name in dict.fromkeys(name for step in followed.steps for name in step.rates):
        courses = sorted({tuple(rates) for rank in ranks if (rates := _rates(rank, name))})
        if len(courses) > 1:
            return _failure(
                Cause.REPLICAS_DIFFER, Claim.RATES_APART(rates=[*map(_listed, courses)])
            )
        if not courses:
            continue
        rates, expected, alone = (
            list(courses[0]),
            _rates(followed, name),
            _rates(data.runs.own, name),
        )
        ratio = _ratio(rates, expected) or _ratio(rates, alone) or _near(rates, expected, alone)
        if facts := _fault(data, followed, ratio, rates, expected):
            return _failure(Cause.SCHEDULE, *facts)
        ratios.setdefault(f"{ratio:.4g}", name)
    sizes = (len(ranks), len(data.replicas), float(data.growth))
    by_size = {f"{size**power:.4g}" for size in sizes for power in _SCALING_POWERS}
    if len(ratios) > 1 and ratios.keys() - by_size:
        each = [f"{ratio} times for {name}" for ratio, name in ratios.items()]
        return _failure(Cause.WRONG_UPDATE, Claim.GROUPS_APART(ratios=", and ".join(each[:3])))
    if unrelated := ratios.keys() - by_size:
        return _failure(Cause.SCHEDULE, Claim.UNRELATED_RATE(ratio=min(unrelated)))
    if later := _parts_later(data, followed):
        return _failure(Cause.SCHEDULE, later)
    if scaled := ", ".join(sorted(ratios.keys() - {"1"})):
        note = f"The learning rate is {scaled} times the oracle's in every step."
        return Outcome.noted(_RATE, "pass", note)
    return Outcome.noted(_RATE, "pass")


def compare_stages(runs: Recordings) -> Iterator[Outcome]:
    """Weights that have one rate at one rank must have one on all the stages."""
    courses: dict[tuple[float, ...], dict[tuple[float, ...], list[int]]] = defaultdict(dict)
    for at, rank in enumerate(runs.ranks if runs.stages else ()):
        for name in rank.steps[0].rates if rank.steps else ():
            own = courses[tuple(_rates(runs.own, name))]
            own.setdefault(tuple(_rates(rank, name)), []).append(at)
    for own in (own for course, own in courses.items() if course and len(own) > 1):
        rates = [f"{_listed(rates)} on {name_ranks(sorted({*at}))}" for rates, at in own.items()]
        yield _failure(Cause.SCHEDULE, Claim.RATES_APART(rates=rates))


def compare_after_epoch(data: Rebatcher, followed: ScriptRecording) -> Iterator[Outcome]:
    """The end of an epoch must change the rates as it does at one rank."""
    # With a larger batch, a schedule may warm up to a rate that is scaled by it.
    most = float(max(data.growth, 1 / data.growth)) * (1 + LATER)
    for name in followed.steps[-1].rates:
        rates, own = _rates(data.runs.holder(name), name), _rates(followed, name)
        ratios = [rate / expected for rate, expected in zip(rates, own, strict=False) if expected]
        is_comparable = len(rates) == len(own) and own[-1] and ratios[0]
        is_by_epoch = data.growth == 1 or len(set(rates[:2])) == 1
        if is_comparable and is_by_epoch and not 1 / most <= ratios[-1] / ratios[0] <= most:
            yield _failure(Cause.SCHEDULE, Claim.RATE_AFTER_EPOCH(rate=rates[-1], own=own[-1]))
            return


def _fault(
    data: Rebatcher, followed: ScriptRecording, ratio: float | None, rates: Rates, expected: Rates
) -> list[Fact]:
    """Say what is wrong with one parameter's rates. `ratio` is their factor, if they have one."""
    habits, has_grown = data.runs.ranks[0].habits, data.growth != 1
    extra, is_flat = _extra_steps(data.runs.ranks[0], followed), len(set(rates)) == 1
    if ratio is not None:
        if extra and is_flat and Habit.SCHEDULES_BY_BATCH not in habits:
            words = "The rate does not change in so few steps: raise --steps."
            raise CannotTell(Reason.SCHEDULE_UNCLEAR, f"{sentences([extra])} {words}")
        by_design = has_grown and {Habit.SCHEDULES_BY_BATCH, Habit.ASKS_FOR_LENGTH} <= habits
        if ratio == 1 or not extra or by_design or is_flat:
            return []
    differ = Claim.OTHER_RATES(rates=_listed(rates), own=_listed(expected))
    if has_grown and not extra:
        raise CannotTell(
            Reason.SCHEDULE_UNCLEAR,
            f"the learning rates differ: {sentences([differ])} That is right if the schedule "
            "counts samples. Give --one-rank-extra-args with a batch as large as all the ranks' "
            "together.",
        )
    if extra or len(data.runs.ranks) > 1:
        return [differ, extra, Claim.ONCE_A_STEP()] if extra else [differ, Claim.WITH_THE_WORLD()]
    return [differ]


def _parts_later(data: Rebatcher, followed: ScriptRecording) -> Fact | None:
    rank = data.runs.ranks[0]
    if _extra_steps(rank, followed):
        return None
    pairs = zip(rank.course.rates.values(), followed.course.rates.values(), strict=False)
    ratio = next((rate / own for rate, own in pairs if own), 1.0)
    # Batches of uneven size give a growth that is not the one the script reckons with.
    growths = (1,) if data.growth == 1 else (float(data.growth), len(data.replicas))
    taken = max(len(rank.steps), rank.steps[-1].scheduled)
    return parts_later(rank.course, data.runs.own.course, taken, ratio, growths)


def _failure(cause: Cause, *facts: Fact) -> Outcome:
    return Outcome.failure(_RATE, Finding(cause, list(facts)))


def _rates(recording: ScriptRecording, name: str) -> Rates:
    return [step.rates[name] for step in recording.steps if name in step.rates]


def _listed(rates: Sequence[float]) -> str:
    return ", ".join(f"{rate:.8g}" for rate in rates)


def _ratio(rates: Rates, expected: Rates) -> float | None:
    """Find the one factor between the two, if there is one."""
    if len(expected) < len(rates):
        return None
    pairs = list(zip(rates, expected, strict=False))
    ratio = next((ours / theirs for ours, theirs in pairs if theirs), 1.0)
    if all(math.isclose(ours, ratio * theirs, rel_tol=_SAME) for ours, theirs in pairs):
        return 1.0 if math.isclose(ratio, 1, rel_tol=_SAME) else ratio or None
    return None


def _near(rates: Rates, expected: Rates, alone: Rates) -> float | None:
    """Find a factor that holds but for the rounding of the loader's length."""
    pairs = zip(rates, expected, strict=False)
    ratio = next((ours / theirs for ours, theirs in pairs if theirs), 0)
    is_near = len(alone) >= len(rates) and all(
        abs(ours - ratio * theirs) <= ratio * (_ROUNDED_LENGTH * abs(theirs - own) + _SAME * theirs)
        for ours, theirs, own in zip(rates, expected, alone, strict=False)
    )
    return ratio if is_near and ratio else None


def _extra_steps(rank: ScriptRecording, followed: ScriptRecording) -> Fact | None:
    theirs, own = (run.steps[-1].scheduled - run.steps[0].scheduled for run in (rank, followed))
    return None if theirs == own else Claim.EXTRA_STEPS(theirs=theirs, own=own)
