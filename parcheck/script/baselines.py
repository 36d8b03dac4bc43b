"""The truth and the noise of a script: its own results at one rank, plain and jittered."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from parcheck.judge import Baseline, Measure, limits
from parcheck.judge.case import Subject, coarsest
from parcheck.judge.profile import profile
from parcheck.judge.updates import update_baseline
from parcheck.layouts.shards import widened
from parcheck.results import Kind
from parcheck.script.recording import ScriptRecording
from parcheck.script.step import norm_subject
from parcheck.script.store import Store

# A second opinion takes whole runs of the script: these seeds, as long as there is doubt.
_SECOND_OPINIONS = ((0, 1), (2,), (3,))
_BEYOND_DOUBT = 200  # times the limit
# A ReLU or a top-k that is within rounding of a tie may tip either way on the ranks. Jitter this
# many times as large, in both directions, tips it at one rank too.
_TIPPING = 8
_JUMP = 4  # times what that jitter explains without a tip
# A gradient that is zero in exact arithmetic, as a key's bias has, is noise on both sides. It is
# taken for zero if its limit is within this share of a usual gradient.
_NEGLIGIBLE = 0.05
_FEW, _TERMS = 16, 8  # so few numbers, as a last bias has, may be sums of that many large terms


@dataclass
class StepBaselines:
    """One step's baselines. `follow(seed, size)` gives a run, jittered if it has a seed."""

    follow: Callable[[int | None, int], ScriptRecording]
    index: int
    store: Store
    device: torch.device
    dtype: torch.dtype  # the coarsest that either side computes in
    parts: int  # of a sum over the step's data, on the ranks
    length: int  # the most terms that such a sum can have
    allows_ties: bool = False
    has_partials: bool = False

    def of(self, subject: Subject) -> Baseline:
        """Make the baseline of the loss, a gradient or a buffer."""
        truth = self.value(self.follow(None, 1), subject)
        baseline = self._measured(subject, truth, truth)
        if subject.kind == Kind.LOSS:
            baseline.least = max(baseline.least, torch.finfo(self.dtype).eps)
        is_blind = subject.kind == Kind.GRADIENT and baseline.detects >= 1
        if is_blind and baseline.limit < _NEGLIGIBLE * statistics.median(self._gradient_sizes):
            return self._measured(subject, torch.zeros_like(truth), truth)
        return baseline

    def of_clip(self, subject: Subject) -> Baseline:
        """Make the baseline of a norm or a clipped gradient, which start from the ranks' own."""
        truth = self.value(self.follow(None, 1), subject)
        parts = self.parts if subject.kind == Kind.NORM else 1
        least = limits.least_for_norm(torch.finfo(truth.dtype).eps)
        return Baseline(widened(truth), truth.dtype, parts, least=least)

    def of_update(self, subject: Subject, before: Tensor) -> Baseline:
        truth, sample = (self.value(self.follow(seed, 1), subject) for seed in (None, 0))
        # Both sides have rounded the sum of the weight and its update.
        baseline = update_baseline(before.to(self.device), truth, sample, truth.dtype, roundings=2)
        if self.has_partials and baseline.slack is not None:
            # The ranks have added their gradients up in their own order, which the sample shows.
            baseline.slack += 2 * (widened(sample) - widened(truth)).abs()
        return baseline

    def value(self, run: ScriptRecording, subject: Subject, index: int | None = None) -> Tensor:
        """Load a tensor of a run at one rank. For an update it is the weight afterwards."""
        index, name = self.index if index is None else index, subject.of
        step = run.steps[index]
        match subject.kind:
            case Kind.LOSS:
                return torch.tensor(step.loss, dtype=torch.float64, device=self.device)
            case Kind.OUTPUT:
                shard = step.outputs.get(name)
            case Kind.GRADIENT:
                shard = step.gradients.get(name)
            case Kind.CLIPPED_GRADIENT:
                shard = step.clipped.get(name)
            case Kind.NORM:
                shard = next(n for at, n in enumerate(step.norms) if norm_subject(at) == subject)
            case _:
                shard = run.states[index + 1][name]
        if shard is None:
            return torch.zeros(run.states[0][name].full_shape, device=self.device)
        return self.store.full([shard]).to(self.device)

    def _measured(self, subject: Subject, truth: Tensor, own: Tensor) -> Baseline:
        """Learn the noise around `truth`. `own` is what the plain run gave."""
        opinions = list(_SECOND_OPINIONS)

        def sample(seed: int, size: int = 1) -> Tensor:
            return self.value(self.follow(seed, size), subject)

        def resample(measure: Measure) -> bool:
            if not opinions or measure.used >= _BEYOND_DOUBT:
                return False
            for seed in opinions.pop(0):
                baseline.observe_jittered(sample(seed))
            return True

        dtype = coarsest(own.dtype) and coarsest(own.dtype, self.dtype)
        least = limits.least_for_reordering(torch.finfo(self.dtype).eps, self.length)
        baseline = Baseline(widened(truth), dtype, self.parts, least=least, resample=resample)
        if subject.kind == Kind.GRADIENT and truth.numel() <= _FEW:
            cancellation = limits.FLOAT32 * max(self._gradient_sizes) * _TERMS
            baseline.slack = torch.full_like(baseline.truth.real, cancellation)
        baseline.observe(sample(0))
        if own is not truth:
            baseline.observe(own)
        if self.allows_ties and not baseline.exact:
            smooth = replace(baseline, samples=list(baseline.samples))
            for tipped in (sample(0, _TIPPING), sample(0, -_TIPPING)):
                if smooth.measure(tipped).error > _JUMP * _TIPPING * smooth.noise:
                    baseline.observe(tipped)
        return baseline

    @cached_property
    def _gradient_sizes(self) -> list[float]:
        """The root mean square of each gradient at one rank, but for those that are all zero."""
        shards = filter(None, self.follow(None, 1).steps[self.index].gradients.values())
        gradients = (self.store.full([shard]).to(self.device) for shard in shards)
        return [size for each in gradients if each.numel() and (size := profile(each).rms)] or [0.0]
