"""Wrong factors in the gradients that a clip by hand hides, or that Adam hardly reacts to."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator

from msgspec import structs

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome, failures
from parcheck.errors import CannotTell
from parcheck.judge.case import Subject
from parcheck.judge.profile import profile
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.curves import gradient_norm
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Habit, RunOptions, ScriptRecording
from parcheck.script.reference import ScriptReference
from parcheck.script.runs import ScriptRunner
from parcheck.script.step import Recordings, ScriptStep
from parcheck.verify.compare import compare
from parcheck.verify.overrides import Overrides

_UNCLIPPED = Subject(Kind.NORM, "gradient norm without clipping")
_STEPPED = Subject(Kind.NORM, "norm of the optimizer's gradients")
_SMALL_UPDATE = Subject(Kind.UPDATE, "weights by small gradients")
_PADDING = 0.05
_DAMPING = 2.0**-8  # exact in any dtype, and above float16's least
_SAME_FACTOR, _SAME_NORM = 1e-3, 0.03  # the second is above the rounding of 16 bits
_NEAR_EPS = 1e-9  # a gradient of this size is weighed against Adam's eps, of 1e-6 to 1e-10
_FOR_SGD = 2.0**-4
_HIDDEN, _SHOWN = 0.01, 0.3  # of an update: a factor of 2 changes it by a share between these


def compare_unclipped(
    data: Rebatcher, followed: ScriptRecording, runner: ScriptRunner, one_rank: OneRank
) -> Iterator[Outcome]:
    """Take one step on both sides with a loss so small that the clip does nothing."""
    if not _is_always_clipped(followed):
        return
    options = RunOptions(steps=1, damping=_DAMPING)
    run = runner.run("again, with gradients too small to clip", options, on_ranks=True)
    if not run.is_complete:
        return
    runs = data.runs.with_ranks(run.recordings)
    plan = structs.replace(Rebatcher(runs).plan(), gradients_only=True)
    own = one_rank.following("with gradients too small to clip", plan, 1)
    theirs = gradient_norm([rank.steps[0] for rank in runs.ranks], runs.store)
    ours = gradient_norm(own.steps[:1], runs.store)
    if theirs and ours and not math.isclose(theirs, ours, rel_tol=_SAME_NORM):
        fact = Claim.HIDDEN_BY_CLIP(factor=float(f"{theirs / ours:.3g}"))
        yield Outcome.failure(_UNCLIPPED, Finding(Cause.SCALED, [fact]))


def compare_stepped(data: Rebatcher, followed: ScriptRecording, index: int) -> Iterator[Outcome]:
    """Hold the slices that the ranks' optimizers are given to one rank's, by their norm."""
    own, factor = followed.steps[index], _stepped_factor(data, followed, index)
    if factor is not None and not math.isclose(factor, 1, rel_tol=_SAME_NORM):
        is_clipped = not math.isclose(
            own.held_squares**0.5, gradient_norm([own], data.runs.store) or 0, rel_tol=_SAME_FACTOR
        )
        fact = Claim.OTHER_STEPPED_NORM(factor=float(f"{factor:.3g}"), step=index + 1)
        yield Outcome.failure(
            _STEPPED, Finding(Cause.CLIPPING if is_clipped else Cause.SCALED, [fact])
        )


def compare_small_update(
    data: Rebatcher, reference: ScriptReference, runner: ScriptRunner, overrides: Overrides
) -> Iterator[Outcome]:
    """Where only an update shows the reduction, take one from gradients near Adam's eps.

    SGD makes no update of those. It gets larger ones, to which it must be seen to react.
    """
    followed = reference.followed
    if not data.runs.has_partials or _stepped_factor(data, followed, 0) is not None:
        return
    index, is_shown = _first_update(followed), False
    near_eps = [] if reference.plan.dtype == "float16" else [_near_eps(data.runs, followed, index)]
    for damping in (*near_eps, _FOR_SGD):
        options = RunOptions(steps=index + 1, damping=damping)
        run = runner.run("again, with a loss so small that a factor shows", options, on_ranks=True)
        if not run.is_complete:
            continue
        runs = data.runs.with_ranks(run.recordings)
        updates = _updates(runs, index, reference, overrides)
        for outcome in failures(updates):
            if outcome.case and outcome.case.measure.error > _HIDDEN * outcome.case.baseline.size:
                yield outcome.because(Finding(Cause.WRONG_UPDATE, [Claim.HIDDEN_BY_OPTIMIZER()]))
                return
        is_sharp = any(each.is_evidence and each.record.detects < _SHOWN for each in updates)
        moved, usual = _moved(runs, index), _moved(data.runs, index)
        is_shown |= is_sharp and (damping in near_eps or moved < usual / 2)
        if is_shown and moved > _HIDDEN * usual:
            return
    if not is_shown:
        words = "no step could be compared closely enough to show a factor that Adam hides."
        yield Outcome.noted(_SMALL_UPDATE, "weak", words)


def _near_eps(runs: Recordings, followed: ScriptRecording, index: int) -> float:
    shards = filter(None, followed.steps[index].gradients.values())
    sizes = [size for shard in shards if (size := profile(runs.store.full([shard])).rms)]
    return 2.0 ** round(math.log2(_NEAR_EPS / statistics.median(sizes or [1])))


def _updates(
    runs: Recordings, index: int, reference: ScriptReference, overrides: Overrides
) -> list[Outcome]:
    """Compare the last step of another run on the ranks, if one rank can follow it."""
    try:
        reference = reference.for_other(Rebatcher(runs), index + 1)
        seen = ScriptStep(runs, index, reference.followed).observe()
        outcomes = compare(seen, reference.expect(seen), overrides)
    except CannotTell:
        return []
    for outcome in outcomes:
        outcome.record.step = seen.step
    return [each for each in outcomes if each.record.kind == Kind.UPDATE]


def _moved(runs: Recordings, index: int) -> float:
    """Measure the norm of a step's update, less what weight decay could have made of it."""
    norms = []
    for name in {name for rank in runs.ranks for name in rank.trained()}:
        weight = Subject(Kind.WEIGHT, name)
        before, after = (runs.state(weight, at).full().double() for at in (index, index + 1))
        decay = (after * before).sum() / before.square().sum()
        norms.append(float((after - decay.nan_to_num(1) * before).norm()))
    return math.hypot(*norms)


def _stepped_factor(data: Rebatcher, followed: ScriptRecording, index: int) -> float | None:
    """None unless the slices are reduced, and make up whole copies of one rank's."""
    runs, own = data.runs, followed.steps[index]
    steps = [rank.steps[index] for rank in runs.ranks]
    is_early = any(Habit.REDUCES_LATE in rank.habits for rank in runs.ranks)
    if is_early or runs.peers > 1 or not own.held_squares:
        return None
    copies = sum(step.held_count for step in steps) / own.held_count
    if not (round(copies) and math.isclose(copies, round(copies), rel_tol=_PADDING)):
        return None
    return math.sqrt(sum(step.held_squares for step in steps) / round(copies) / own.held_squares)


def _first_update(run: ScriptRecording) -> int:
    """Find the first step that moves a weight. A warm-up may start from 0."""
    moves = [
        any(before[name] != after[name] for name in run.trained())
        for before, after in itertools.pairwise(run.states)
    ]
    return moves.index(True) if any(moves) else 0


def _is_always_clipped(run: ScriptRecording) -> bool:
    """Whether the gradients shrink between backward and the step, and not by one constant."""
    factors = [
        (step.norm_at_step or math.inf) / (step.norm_after_backward or 1) for step in run.steps
    ]
    is_constant = factors[1:] and math.isclose(min(factors), max(factors), rel_tol=_SAME_FACTOR)
    return max(factors) < 1 - _SAME_FACTOR and not is_constant
