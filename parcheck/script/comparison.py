"""Holds one step of the ranks to the same step at one rank, stage by stage."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import LOSS, NORM
from parcheck.core.outcome import Outcome
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, judge
from parcheck.layouts import Grid, Placement
from parcheck.results import Cause, Kind
from parcheck.script.baselines import SECOND_OPINIONS, Baselines
from parcheck.script.causes import failure, quoting
from parcheck.script.recording import ScriptRecording, StoredPiece
from parcheck.script.store import Store
from parcheck.verify.compare import _difference, _have_drifted

# A gradient that is zero in exact arithmetic, as a key's bias has, is noise on both sides. It
# counts as verified if it is held to this share of a usual gradient.
_NEGLIGIBLE = 0.05
# A second opinion runs the script several times. It is not sought this far past the limit.
_BEYOND_DOUBT = 200
_FEW, _TERMS = 16, 8
_WRONG_CLIP = "the gradients are right, but are clipped otherwise than at one rank."
_NO_UPDATE = "in a step where one rank makes none either, as at a learning rate of 0"
_OTHER_LOSS = "the gradients match, so the ranks only share the loss out in their own way"


def _judged(held: Sharded, baseline: Baseline) -> Case:
    case = Case.judged(held, baseline)
    for _ in range(SECOND_OPINIONS if baseline.resample else 0):
        if case.measure.in_doubt and case.measure.used < _BEYOND_DOUBT:
            case = judge(held, baseline)
    return case


def _relative_distance(outcomes: Sequence[Outcome], sizes: Sequence[float]) -> float:
    """Of all the tensors as one vector. Their errors and sizes are root mean squares."""
    roots = [math.sqrt(math.prod(outcome.record.shape)) for outcome in outcomes]
    error = math.hypot(*map(operator.mul, roots, (outcome.record.error for outcome in outcomes)))
    size = math.hypot(*map(operator.mul, roots, sizes))
    return error / size if size else 0.0


class StepComparison:
    def __init__(
        self, ranks: Sequence[ScriptRecording], step: int, baselines: Baselines, store: Store
    ):
        self._ranks, self._step, self._baselines, self._store = ranks, step, baselines, store
        self._steps = [rank.steps[step] for rank in ranks]
        self._truth = baselines.truth.steps[step]
        stepped = [self._truth.gradients, *(each.gradients for each in self._steps)]
        names = dict.fromkeys(name for each in stepped for name, piece in each.items() if piece)
        self.names = [name for name in baselines.truth.states[0] if name in names]
        self._distance = 0.0  # of the ranks' gradients from one rank's

    def outcomes(self, unpaired_buffers: dict[str, str]) -> list[Outcome]:
        """A stage is compared only if those before it are right."""
        outcomes = self.of_pass()
        for stage in (self._buffers(unpaired_buffers), self._clipping(), self._updates()):
            if not any(outcome.failed for outcome in outcomes):
                outcomes += stage
        for outcome in outcomes:
            outcome.record.step = self._step + 1
        return outcomes

    def of_pass(self) -> list[Outcome]:
        outcomes, sizes, limits = [], [], []
        for name in self.names:
            subject = Subject(Kind.GRADIENT, name)
            baseline = self._baselines.of(self._step, subject)
            held = self.gradient(subject)
            if held is None:
                words = "one rank steps this parameter, but no optimizer of the ranks holds it."
                outcomes.append(failure(subject, "wrong-update", words))
            else:
                outcomes.append(Outcome.of(_judged(held, baseline)))
            sizes.append(baseline.size)
            limits.append(baseline.limit)
        outcomes = [self._allowing_cancellation(each, max(sizes)) for each in outcomes]
        for outcome, limit in zip(outcomes, limits, strict=True):
            if outcome.record.verdict == "blind" and limit < _NEGLIGIBLE * statistics.median(sizes):
                outcome.record.verdict, outcome.record.detects = "pass", 0.0
        self._distance = _relative_distance(outcomes, sizes)
        return [self._loss(any(outcome.failed for outcome in outcomes)), *outcomes]

    def _allowing_cancellation(self, outcome: Outcome, largest: float) -> Outcome:
        """A few numbers, as a last bias has, may be sums of terms as large as any gradient."""
        case = outcome.case
        if case is None or case.baseline.truth.numel() > _FEW or case.baseline.dtype is None:
            return outcome
        rounding = torch.finfo(torch.float32).eps * largest * _TERMS
        slack = torch.full_like(case.baseline.truth, rounding)
        again = Outcome.of(Case.judged(case.sharded, replace(case.baseline, slack=slack)))
        return outcome if again.failed else again

    def gradient(self, subject: Subject) -> Sharded | None:
        """Of the ranks whose optimizers hold the parameter. One that has no gradient has zeros."""
        pieces: list[StoredPiece | None] = []
        for rank, step in zip(self._ranks, self._steps, strict=True):
            is_clipped = subject.kind != Kind.GRADIENT and subject.of in step.clipped
            piece = (step.clipped if is_clipped else step.gradients).get(subject.of)
            if piece is None and subject.of in step.gradients:
                weight = rank.states[self._step][subject.of]
                zeros = self._store.put(torch.zeros_like(self._store.get(weight.key)))
                piece = StoredPiece(zeros, weight.placement, weight.layout)
            pieces.append(piece)
        return self._store.sharded(subject, pieces) if any(pieces) else None

    def _loss(self, gradients_failed: bool) -> Outcome:
        """The ranks' losses may be meant to be averaged or added. Only gradients show which."""
        baseline, world = self._baselines.of(self._step, LOSS), len(self._ranks)
        baseline.least = max(baseline.least, torch.finfo(baseline.dtype or torch.float32).eps)
        losses = [sum(each.loss for each in step.microbatches) for step in self._steps]
        peers = len(self._ranks[0].model_peers) or 1
        weights = (1 / world, 1 / peers, 1.0)
        weight = min(weights, key=lambda w: abs(w * sum(losses) - float(baseline.truth)))
        held = Sharded(
            LOSS,
            "the sum over ranks" if weight == 1 else "the mean over ranks",
            Grid.of(world=world),
            [Placement((), partial=rank, partials=world, weight=weight) for rank in range(world)],
            [torch.tensor(loss, dtype=torch.float64) for loss in losses],
            baseline.dtype,
        )
        outcome = Outcome.of(Case.judged(held, baseline))
        if outcome.failed and not gradients_failed:
            return Outcome.noted(LOSS, "ignored", _OTHER_LOSS)
        return outcome

    def _state(self, subject: Subject, step: int) -> Sharded:
        pieces = [rank.states[step].get(subject.of) for rank in self._ranks]
        return self._store.sharded(subject, pieces).to(self._baselines.device)

    def _buffers(self, unpaired: dict[str, str]) -> Iterator[Outcome]:
        """Those that the script changes at one rank. DDP hands the first rank's to the others."""
        first, truth = self._ranks[0], self._baselines.truth
        for name in filter(first.used.__contains__, truth.buffers):
            before, after = (first.states[self._step + n].get(name) for n in (0, 1))
            own = truth.states[self._step + 1].get(name)
            if not (before and after and own) or own.key == before.key:
                continue
            subject = Subject(Kind.BUFFER, name)
            reason = next((why for start, why in unpaired.items() if name.startswith(start)), "")
            if reason or own.full_shape != after.full_shape:
                yield Outcome.noted(subject, "ignored", reason or "its shape depends on the world")
                continue
            held = self._state(subject, self._step + 1)
            held = (
                replace(held, shards=[held.shards[0]] * len(held.shards))
                if held.layout == "Replicate()"
                else held
            )
            yield Outcome.of(_judged(held, self._baselines.of(self._step, subject)))

    def _clipping(self) -> Iterator[Outcome]:
        for name in filter(self._truth.clipped.__contains__, self.names):
            subject = Subject(Kind.CLIPPED_GRADIENT, name)
            if held := self.gradient(subject):
                baseline = self._baselines.of(self._step, subject)
                if not self._truth.norms:  # the script took the norm, of one rank's own gradients
                    baseline.least = max(baseline.least, self._distance)
                yield Outcome.of(_judged(held, baseline)).because(quoting("clipping", _WRONG_CLIP))
        if all(len(step.norms) == len(self._truth.norms) for step in self._steps):
            for at, pieces in enumerate(zip(*(step.norms for step in self._steps), strict=True)):
                subject = replace(NORM, of=NORM.of + f" #{at + 1}" * bool(at))
                held = self._store.sharded(subject, pieces)
                yield Outcome.of(_judged(held, self._baselines.of(self._step, subject)))

    def _updates(self) -> Iterator[Outcome]:
        for name in self.names:
            subject = Subject(Kind.UPDATE, name)
            before, after = (self._state(subject, self._step + n) for n in (0, 1))
            baseline = self._baselines.of(self._step, subject, before.full())
            outcome = Outcome.of(_judged(_difference(subject, before, after), baseline))
            if not baseline.size and not outcome.failed:
                outcome = Outcome.noted(subject, "ignored", _NO_UPDATE)
            yield outcome
            may_drift = len(after.versions()) > 1 and not outcome.failed
            if may_drift and (gradient := self.gradient(Subject(Kind.GRADIENT, name))):  # noqa: SIM102
                if _have_drifted(before, gradient, after):
                    replicas = Subject(Kind.REPLICAS, f"weight {name}")
                    yield Outcome.failure(replicas, Finding(Cause.REPLICAS_DIFFER, [Claim.DRIFT()]))
