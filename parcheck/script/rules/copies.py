"""Weights that no optimizer trains and that change all the same, such as an average."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Sharded, Subject
from parcheck.results import Cause, Kind
from parcheck.script.baselines import StepBaselines
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.verify.compare import compare_tensor, difference
from parcheck.verify.overrides import Overrides

_BY_BATCH = "it moves otherwise than at one rank, which is right if its decay counts samples."


def compare_copies(
    data: Rebatcher, baselines: StepBaselines, overrides: Overrides
) -> list[Outcome]:
    """One rule moves them all, so those that move by less than their rounding need not show it."""
    outcomes = list(_each_copy(data, baselines, overrides))
    if any(each.record.verdict == "pass" and each.record.detects for each in outcomes):
        return [each for each in outcomes if each.record.verdict != "blind"]
    return outcomes


def _each_copy(
    data: Rebatcher, baselines: StepBaselines, overrides: Overrides
) -> Iterator[Outcome]:
    """Compare the first rank's, since a script may keep them there alone."""
    runs, index, followed = data.runs, baselines.index, baselines.follow(None, 1)
    trained = {name for run in runs.ranks for name in run.trained()}
    trained |= {*followed.trained(), *followed.buffers}
    for name, own in followed.states[index + 1].items():
        # A module that is made on the way, as for an export, is no copy that training keeps.
        shards = [state.get(name) for state in (*runs.holder(name).states, *followed.states)]
        if name in trained or not all(s and s.full_shape == own.full_shape for s in shards):
            continue
        has_moved = shards[index] != shards[index + 1]
        if not has_moved and len({state[name].key for state in followed.states[1:]}) == 1:
            continue
        subject = Subject(Kind.UPDATE, name)
        before, after = (
            of_first_rank(runs.state(subject, at)).to(baselines.device) for at in (index, index + 1)
        )
        baseline = baselines.of_update(subject, before.full())
        outcome = compare_tensor(difference(subject, before, after), baseline, overrides)
        if outcome.failed and has_moved and data.growth != 1:
            yield Outcome.noted(subject, "weak", _BY_BATCH)
        elif outcome.failed:
            fact = Claim.OTHER_COPY() if has_moved else Claim.UNMOVED_COPY()
            yield outcome.because(Finding(Cause.WRONG_UPDATE, [fact]))
        else:  # which is no evidence that the optimizer is right
            yield replace(outcome, is_evidence=False)


def of_first_rank(tensor: Sharded) -> Sharded:
    """Let the first rank's copy of a tensor that is not sharded stand for all."""
    if any(placement.cuts for placement in tensor.placements):
        return tensor
    count = len(tensor.shards)
    first = next(at for at, shard in enumerate(tensor.shards) if shard is not None)
    placements, shards = [tensor.placements[first]] * count, [tensor.shards[first]] * count
    return replace(tensor, placements=placements, shards=shards)
