"""What the end of an epoch does to the ranks: its barriers, validation, saving and schedules."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import HiddenBugWarning
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Habit, ScriptRecording
from parcheck.script.rules.epoch import EPOCH
from parcheck.script.rules.replicas import drifted, has_drifted
from parcheck.script.rules.structure import MODE, in_other_modes
from parcheck.script.step import Recordings

_ENDING = Subject(Kind.STEPS, "end of an epoch")
SAME_SHUFFLE = (
    f"{HiddenBugWarning.__name__}: The next epoch has the same batches in the same order. Call "
    "the sampler's set_epoch before each epoch."
)

_SAME_METRIC = 1e-4  # each rank may work it out in full, and round in its own way


def compare_ending(
    runs: Recordings, later: list[ScriptRecording], one_rank: OneRank
) -> Iterator[Outcome]:
    """`later` are the ranks' recordings, continued past the end of an epoch."""
    if fact := _metrics_apart(later) or _rates_apart(later):
        yield Outcome.failure(_ENDING, Finding(Cause.REPLICAS_DIFFER, [fact]))
    elif fact := in_other_modes(later):
        yield Outcome.failure(MODE, Finding(Cause.REPLICAS_DIFFER, [Claim.AFTER_EPOCH(), fact]))
    elif fact := _left_in_eval_mode(runs, later, one_rank):
        yield Outcome.failure(MODE, Finding(Cause.STALE_STATE, [fact]))
    elif repeats_shuffle(later) and _reshuffles(one_rank.past_an_epoch()):
        yield Outcome.failure(EPOCH, Finding(Cause.SAME_SAMPLES, [Claim.SAME_SHUFFLE()]))
    elif all(rank.has_stepped_on for rank in later):
        since = len(runs.ranks[0].states) - 1
        for name in runs.own.trained():
            is_held = all((name in r.states[0]) == (name in r.states[-1]) for r in later)
            if is_held and has_drifted(replace(runs, ranks=later), name, since):
                yield drifted(f"weight {name}", Claim.DRIFTED_AFTER_EPOCH())


def short_epochs(recordings: Sequence[ScriptRecording]) -> list[tuple[int, int]]:
    """Give each loader of training a length that is enough for one step more than was taken."""
    lengths = {}
    for recording in recordings:
        steps = len(recording.steps)
        taken = Counter((b.source, b.length) for step in recording.steps for b in step.batches)
        for (_, length), count in taken.items():
            if length and (short := math.ceil(count / steps) * (steps + 1)) < length:
                lengths[length] = short
    return list(lengths.items())


def repeats_shuffle(later: Sequence[ScriptRecording]) -> bool:
    return all(rank.has_stepped_on and Habit.REPEATS_SHUFFLE in rank.habits for rank in later)


def _reshuffles(alone: ScriptRecording | None) -> bool:
    return alone is not None and alone.has_stepped_on and Habit.RESHUFFLES in alone.habits


def _metrics_apart(ranks: list[ScriptRecording]) -> Fact | None:
    for metrics in zip(*(rank.metrics for rank in ranks), strict=False):
        if not math.isclose(min(metrics), max(metrics), rel_tol=_SAME_METRIC):
            return Claim.METRICS_APART(least=min(metrics), most=max(metrics))
    return None


def _rates_apart(ranks: list[ScriptRecording]) -> Fact | None:
    for steps in zip(*(rank.steps for rank in ranks), strict=False):
        for name in dict.fromkeys(name for step in steps for name in step.rates):
            rates = sorted({step.rates[name] for step in steps if name in step.rates})
            if len(rates) > 1:
                return Claim.RATES_APART_AFTER_EPOCH(rates=[f"{rate:.8g}" for rate in rates])
    return None


def _left_in_eval_mode(
    runs: Recordings, later: list[ScriptRecording], one_rank: OneRank
) -> Fact | None:
    left = set(later[0].steps[-1].in_eval_mode) - set(runs.ranks[0].steps[-1].in_eval_mode)
    if left and (alone := one_rank.past_an_epoch()) and alone.has_stepped_on:
        for module in sorted(left - set(alone.steps[-1].in_eval_mode)):
            return Claim.LEFT_IN_EVAL_MODE(module=module)
    return None
