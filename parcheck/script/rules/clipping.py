"""Wrong factors in the gradients that a clip by hand hides, or that Adam hardly reacts to."""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec import structs

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.curves import gradient_norm
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Habit, RunOptions, ScriptRecording
from parcheck.script.runs import ScriptRunner

_UNCLIPPED = Subject(Kind.NORM, "gradient norm without clipping")
_STEPPED = Subject(Kind.NORM, "norm of the optimizer's gradients")
_PADDING = 0.05
_DAMPING = 2.0**-8  # exact in any dtype, and above float16's least
_SAME_FACTOR, _SAME_NORM = 1e-3, 0.03  # the second is above the rounding of 16 bits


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
    own = one_rank.following("with gradients too small to clip", plan, 1, damping=_DAMPING)
    theirs = gradient_norm([rank.steps[0] for rank in runs.ranks], runs.store)
    ours = gradient_norm(own.steps[:1], runs.store)
    if theirs and ours and not math.isclose(theirs, ours, rel_tol=_SAME_NORM):
        fact = Claim.HIDDEN_BY_CLIP(factor=float(f"{theirs / ours:.3g}"))
        yield Outcome.failure(_UNCLIPPED, Finding(Cause.SCALED, [fact]))


def compare_stepped(data: Rebatcher, followed: ScriptRecording, index: int) -> Iterator[Outcome]:
    """Hold the slices that the ranks' optimizers are given to one rank's, by their norm."""
    runs, own = data.runs, followed.steps[index]
    steps = [rank.steps[index] for rank in runs.ranks]
    is_early = any(Habit.REDUCES_LATE in rank.habits for rank in runs.ranks)
    if is_early or runs.peers > 1 or not own.held_squares:
        return
    copies = sum(step.held_count for step in steps) / own.held_count
    if round(copies) and math.isclose(copies, round(copies), rel_tol=_PADDING):
        squares = sum(step.held_squares for step in steps) / round(copies)
        if not math.isclose(factor := (squares / own.held_squares) ** 0.5, 1, rel_tol=_SAME_NORM):
            is_clipped = not math.isclose(
                own.held_squares**0.5, gradient_norm([own], runs.store) or 0, rel_tol=_SAME_FACTOR
            )
            fact = Claim.OTHER_STEPPED_NORM(factor=float(f"{factor:.3g}"), step=index + 1)
            yield Outcome.failure(
                _STEPPED, Finding(Cause.CLIPPING if is_clipped else Cause.SCALED, [fact])
            )


def _is_always_clipped(run: ScriptRecording) -> bool:
    """Whether the gradients shrink between backward and the step, and not by one constant."""
    factors = [
        (step.norm_at_step or math.inf) / (step.norm_after_backward or 1) for step in run.steps
    ]
    is_constant = factors[1:] and math.isclose(min(factors), max(factors), rel_tol=_SAME_FACTOR)
    return max(factors) < 1 - _SAME_FACTOR and not is_constant
