"""The curves that people know a training run by, for both sides. They judge nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from parcheck.judge.case import Subject
from parcheck.results import Curve, Kind
from parcheck.script.recording import RecordedStep, ScriptRecording
from parcheck.script.step import Recordings, ScriptStep
from parcheck.script.store import Store


def curves_of(runs: Recordings, oracle: ScriptRecording) -> list[Curve]:
    if oracle.infers:
        return []
    loss, norm, rate = Curve("loss"), Curve("gradient norm"), Curve("learning rate")
    sides = zip(oracle.steps, *(rank.steps for rank in runs.ranks), strict=False)
    for index, (own, *steps) in enumerate(sides):
        loss.tested.append(float(ScriptStep(runs, index, oracle).loss().full()))
        loss.oracle.append(own.loss)
        norm.tested.append(gradient_norm(steps, runs.store))
        norm.oracle.append(gradient_norm([own], runs.store))
        rate.tested.append(_highest_rate(steps))
        rate.oracle.append(_highest_rate([own]))
    return [each for each in (loss, norm, rate) if {*each.tested, *each.oracle} - {None}]


def gradient_norm(steps: Sequence[RecordedStep], store: Store) -> float | None:
    """Take the norm of the full gradients, as recorded. Of unequal copies, the first counts."""
    norms = []
    for name in {name for step in steps for name, shard in step.gradients.items() if shard}:
        shards = [step.gradients.get(name) for step in steps]
        gradient = store.sharded(Subject(Kind.GRADIENT, name), shards)
        if gradient.misfit() or len({each.full_shape for each in gradient.placements}) > 1:
            return None
        norms.append(float(gradient.full().abs().double().norm()))
    return math.hypot(*sorted(norms)) if norms else None


def _highest_rate(steps: Sequence[RecordedStep]) -> float | None:
    return max((rate for step in steps for rate in step.rates.values()), default=None)
