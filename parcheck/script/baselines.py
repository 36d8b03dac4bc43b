"""What each of the ranks' tensors is held to: the script's own at one rank, and its noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from parcheck.judge import Baseline
from parcheck.judge.case import Subject, coarsest
from parcheck.judge.limits import FLOAT32, HYPERPARAMETER_ROUNDING, least_for_norm
from parcheck.judge.updates import spacing
from parcheck.layouts.shards import widened
from parcheck.results import Kind
from parcheck.script.recording import ScriptRecording, StoredPiece
from parcheck.script.store import Store

SECOND_OPINIONS = 3  # further jittered runs, each of the whole script, for a narrow failure
# A ReLU or a top-k that is within rounding of a tie may tip either way on the ranks. Jitter this
# many times as large, in both directions, tips it at one rank too.
_TIPPING = 8
_JUMP = 4  # times what that jitter explains without a tip


class Baselines:
    """`follow(seed, size)` runs the script at one rank, jittered unless the seed is None.

    A sum over a step's data has `terms` parts on the ranks, and at most `length` terms in all.
    """

    def __init__(
        self,
        follow: Callable[[int | None, int], ScriptRecording],
        store: Store,
        dtype: torch.dtype,
        terms: int,
        length: int,
        device: torch.device,
    ):
        self._follow, self._store = cache(follow), store
        self._dtype, self._terms, self.device = dtype, terms, device
        # Jitter is far below the last bit of a long sum, and so leaves its roundings as they were.
        # Another order of the terms does not: they add up as a random walk.
        self._reordering = min(torch.finfo(dtype).eps, FLOAT32) / 4 * math.sqrt(length)
        self.truth, self.jittered = self._follow(None, 1), self._follow(0, 1)
        self.allows_ties = False

    def of(self, step: int, subject: Subject, before: Tensor | None = None) -> Baseline:
        """An update needs the weight `before` it."""
        truth = self.value(self.truth, step, subject)
        stored = coarsest(truth.dtype)
        if subject.kind == Kind.NORM:
            return Baseline(
                widened(truth),
                stored,
                self._terms,
                least=least_for_norm(torch.finfo(stored or torch.float32).eps),
            )
        if subject.kind == Kind.CLIPPED_GRADIENT:
            return Baseline(
                widened(truth),
                stored,
                least=least_for_norm(torch.finfo(stored or torch.float32).eps),
            )
        if before is not None:
            return self._of_update(step, subject, widened(before), truth)

        def sample(seed: int, size: int = 1) -> Tensor:
            return self.value(self._follow(seed, size), step, subject)

        def resample(_: object) -> None:
            """One more run at each call: most doubts are gone after the first."""
            for seed in next(rounds):
                baseline.observe_jittered(sample(seed))

        rounds = iter([(0, 1), *((seed,) for seed in range(2, SECOND_OPINIONS + 1))])

        dtype = stored and coarsest(stored, self._dtype)
        baseline = Baseline(
            widened(truth), dtype, self._terms, least=self._reordering, resample=resample
        )
        baseline.observe(sample(0))
        if self.allows_ties and not baseline.exact:
            smooth = _JUMP * _TIPPING * baseline.noise
            for tipped in (sample(0, _TIPPING), sample(0, -_TIPPING)):
                if baseline.measure(tipped).error > smooth:
                    baseline.observe(tipped)
        return baseline

    def _of_update(self, step: int, subject: Subject, before: Tensor, after: Tensor) -> Baseline:
        baseline = Baseline(
            widened(after) - before,
            coarsest(after.dtype),
            # Both sides have rounded the sum of the weight and its update.
            slack=2 * spacing(torch.maximum(before.abs(), after.abs()), after.dtype),
            least=HYPERPARAMETER_ROUNDING,
        )
        baseline.observe(widened(self.value(self.jittered, step, subject)) - before)
        return baseline

    def value(self, run: ScriptRecording, step: int, subject: Subject) -> Tensor:
        """A run's own tensor. For an update it is the weight afterwards."""
        recorded, name = run.steps[step], subject.of
        if subject.kind == Kind.LOSS:
            total = sum(microbatch.loss for microbatch in recorded.microbatches)
            return torch.tensor(total, dtype=torch.float64, device=self.device)
        piece: StoredPiece | None
        if subject.kind == Kind.NORM:
            piece = recorded.norms[int(name.partition("#")[2] or 1) - 1]
        elif subject.kind in (Kind.UPDATE, Kind.BUFFER):
            piece = run.states[step + 1][name]
        else:
            piece = (recorded.gradients if subject.kind == Kind.GRADIENT else recorded.clipped).get(
                name
            )
        if piece is None:
            return torch.zeros(run.states[0][name].full_shape, device=self.device)
        return self._store.full([piece]).to(self.device)
