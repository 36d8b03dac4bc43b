"""Whether a clip that the script has written by hand hides a wrong factor in its gradients."""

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
from parcheck.script.recording import RunOptions, ScriptRecording
from parcheck.script.runs import ScriptRunner

_UNCLIPPED = Subject(Kind.NORM, "gradient norm without clipping")
_DAMPING = 2.0**-8  # exact in any dtype, and above float16's least
_SAME_FACTOR, _SAME_NORM = 1e-3, 0.1


def compare_unclipped(
    data: Rebatcher, followed: ScriptRecording, runner: ScriptRunner, one_rank: OneRank
) -> Iterator[Outcome]:
    """Take one step on both sides with a loss so small that the clip does nothing."""
    if not _is_always_clipped(followed):
        return
    options = RunOptions(steps=1, damping=_DAMPING)
    run = runner.run("again, with gradients too small to clip", options, on_ranks=True)
    if run.failure or not all(each.steps for each in run.recordings):
        return
    runs = data.runs.with_ranks(run.recordings)
    plan = structs.replace(Rebatcher(runs).plan(), gradients_only=True)
    own = one_rank.following("with gradients too small to clip", plan, 1, damping=_DAMPING)
    theirs = gradient_norm([rank.steps[0] for rank in runs.ranks], runs.store)
    ours = gradient_norm(own.steps[:1], runs.store)
    if theirs and ours and not math.isclose(theirs, ours, rel_tol=_SAME_NORM):
        fact = Claim.HIDDEN_BY_CLIP(factor=float(f"{theirs / ours:.3g}"))
        yield Outcome.failure(_UNCLIPPED, Finding(Cause.SCALED, [fact]))


def _is_always_clipped(run: ScriptRecording) -> bool:
    """Whether the gradients shrink between backward and the step, and not by one constant."""
    factors = [
        (step.norm_at_step or math.inf) / (step.norm_after_backward or 1) for step in run.steps
    ]
    is_constant = factors[1:] and math.isclose(min(factors), max(factors), rel_tol=_SAME_FACTOR)
    return max(factors) < 1 - _SAME_FACTOR and not is_constant
