"""On the root: judge one training step from the run's own state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.checks.inputs import Inputs
from parcheck.checks.parameters import Parameters
from parcheck.checks.references import References, Results, coarsest
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts.pieces import widened
from parcheck.layouts.trees import Path
from parcheck.oracle import Oracle, Run
from parcheck.oracle.updates import Follower, spacing, total_norm

LOSS, NORM, STEP = (
    Subject("loss", "loss"),
    Subject("norm", "gradient norm"),
    Subject("update", "the weights"),
)

# Fused optimizers hold their betas in float32, which moves 1 - 0.999 by about this much.
_HYPERPARAMETER_ROUNDING = 1e-5
_WRONG_NORM = "the gradients are right, but this is not their norm. Count each element once."
_DRIFT = "replicas with the same weights and gradients took different steps, and will drift apart."
_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s


@dataclass
class Step:
    """What the ranks did with one batch."""

    batch: Inputs
    before: list[Sharded]
    loss: Sharded | None
    gradients: list[Sharded]
    norm: Sharded | None
    skipped: list[bool]
    after: list[Sharded]


@dataclass
class StepJudge:
    exam: Exam
    oracle: Oracle
    parameters: Parameters
    make_optimizer: Callable[..., Any]
    clip: float | None
    terms: int

    def __post_init__(self) -> None:
        self._followers: tuple[Follower, Follower] | None = None

    def judge(self, step: Step) -> None:
        exam = self.exam
        if len(set(step.skipped)) > 1:
            ranks = [
                r for r, skipped in zip(exam.group.grid.ranks, step.skipped, strict=True) if skipped
            ]
            words = f"only ranks {ranks} skipped the step. All ranks must agree on an overflow."
            return exam.fail(STEP, "replicas-differ", words)
        weights = self._full(step.before)
        overflowed = any(
            p is not None and not p.isfinite().all() for s in step.gradients for p in s.pieces
        )
        skipped = step.skipped[0]
        judged = [step.loss, *([] if skipped and overflowed else step.gradients)]
        self.references, unused = self.references_at(step.batch, weights)
        for sharded in judged:
            if sharded is not None and not exam.skip(sharded.subject):
                self.references.judge(exam, sharded)
        self.parameters.blame_untied(compared=True)
        if exam.failures:
            return None
        if skipped:
            return self._judge_unchanged(step)
        gradients = {n: g for n, g in self._full(step.gradients).items() if n not in unused}
        scale = self._judge_norm(step.norm, list(gradients.values()))
        if not exam.failures:
            self._judge_updates(step, weights, gradients, scale)

    def _full(self, gathered: list[Sharded]) -> dict[str, Tensor]:
        """By the name under which the oracle first lists each parameter."""
        source, oracle = self.parameters.source, self.parameters.oracle
        return {
            source[self.parameters.aliases(name)[0]]: sharded.to(oracle[name].device).full()
            for sharded in gathered
            if (name := sharded.subject.of) and not sharded.misfit()
        }

    def references_at(
        self, batch: Inputs, weights: dict[str, Tensor]
    ) -> tuple[References, set[str]]:
        """The baselines for a batch at these weights, and the parameters that it does not use."""
        own = dict(self.oracle.target.named_parameters())
        # Master weights are rounded to the model's dtype before its forward pass sees them.
        weights = own | {name: weight.to(own[name].dtype) for name, weight in weights.items()}
        values = batch.values
        one: dict[Path, Tensor] = {(): torch.ones(())}

        def results(run: Run) -> Results:
            return {LOSS: run.backward(one).outputs, **self.parameters.gradients(run)}

        def jittered(seed: int, is_exact: bool) -> Results:
            start = self.oracle.exact if is_exact else self.oracle.rounded
            return results(start(values, batch.rounded(), weights, seed))

        first = self.oracle.rounded(values, batch.rounded(), weights)
        if not isinstance(first.outputs, Tensor) or first.outputs.dim():
            raise UsageError("loss(model, batch) must return a scalar tensor")
        first.refuse_hidden()
        sample = results(first)
        truth = results(self.oracle.exact(values, batch.exact(), weights))
        given = {tensor.dtype for tensor in [*own.values(), *batch.tensors.values()]}
        references = References(
            truth, sample, jittered, self.terms, given, self.oracle.compute_dtype
        )
        return references, {name for name, gradient in first.gradients.items() if gradient is None}

    def _judge_norm(self, reported: Sharded | None, gradients: list[Tensor]) -> float:
        """Returns the factor that clipping applies."""
        if self.clip is None:
            return 1.0
        norm = total_norm(gradients, torch.float64)
        if reported is not None and not self.exam.skip(NORM):
            dtype = coarsest(reported.dtype, *(gradient.dtype for gradient in gradients))
            baseline = Baseline(norm, dtype, self.terms, least=_least_for_norm(dtype))
            baseline.observe(total_norm(gradients, None))
            case = self.exam.compare(reported, baseline)
            if case.actual is not None:
                norm = case.actual  # its rounding is the run's own, and not the optimizer's error
            if not case.measure.passes and case.actual is not None and case.actual.isfinite():
                self.exam.failures[-1].blame("clipping", _WRONG_NORM)
        return min(1.0, self.clip / (float(norm) + _CLIP_EPSILON))

    def _judge_updates(
        self, step: Step, weights: dict[str, Tensor], gradients: dict[str, Tensor], scale: float
    ) -> None:
        if self._followers is None:
            own = dict(self.oracle.target.named_parameters())
            self._followers = (
                Follower(self.make_optimizer, own, weights, torch.float64),
                Follower(self.make_optimizer, own, weights, None),
            )
        with self.oracle.guard():
            exact, rounded = (each.step(weights, gradients, scale) for each in self._followers)
        for before, after, gradient in zip(step.before, step.after, step.gradients, strict=True):
            subject = Subject("update", before.subject.of)
            if self.exam.skip(subject):
                continue
            name = self.parameters.source[self.parameters.aliases(subject.of)[0]]
            old, stored = widened(weights[name]), weights[name].dtype
            # The update is judged against its own size. Storing the sum costs up to one spacing.
            baseline = Baseline(
                exact[name] - old,
                coarsest(stored, gradient.dtype),
                slack=spacing(torch.maximum(old.abs(), exact[name].abs()), stored)
                * (name in gradients)
                if stored.is_floating_point
                else None,
                least=_HYPERPARAMETER_ROUNDING,
            )
            baseline.observe(widened(rounded[name]) - old)
            case = self.exam.compare(_difference(subject, before, after), baseline)
            if case.measure.passes and _copies(after) > max(_copies(before), _copies(gradient)):
                self.exam.fail(
                    Subject("replicas", f"weight {subject.of}"), "replicas-differ", _DRIFT
                )

    def _judge_unchanged(self, step: Step) -> None:
        for before, after in zip(step.before, step.after, strict=True):
            subject = Subject("update", before.subject.of)
            if not self.exam.skip(subject):
                change = _difference(subject, before, after)
                nothing = torch.zeros(before.placements[0].full_shape, dtype=torch.float64)
                if not self.exam.compare(change, Baseline(nothing, None)).measure.passes:
                    self.exam.failures[-1].blame(
                        "wrong-update", "the step was skipped, yet it changed."
                    )


def _least_for_norm(dtype: torch.dtype | None) -> float:
    """One number, summed in an order of the run's own: one sample cannot tell its noise."""
    return 0.0 if dtype is None else torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 0.5)


def _copies(sharded: Sharded) -> int:
    return len(sharded.versions())


def _difference(subject: Subject, before: Sharded, after: Sharded) -> Sharded:
    made: dict[tuple[int, int], Tensor] = {}
    pieces: list[Tensor | None] = []
    for old, new in zip(before.pieces, after.pieces, strict=True):
        if old is None or new is None or old.shape != new.shape:
            pieces.append(new)
            continue
        if (key := (id(old), id(new))) not in made:
            made[key] = new.double() - old.to(new.device).double()
        pieces.append(made[key])
    return replace(after, subject=subject, pieces=pieces, stored=after.dtype)
