"""On the root: the oracle's runs for one set of inputs, as a baseline for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache

import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest

JITTERED_RUNS, JITTERED_TRUTHS = 8, 4

Results = Mapping[Subject, Tensor]


class References:
    """`jittered(seed, exact)` runs the oracle again on jittered values, as a sample or a truth.

    `given` are the dtypes of its inputs and weights.
    """

    def __init__(
        self,
        truth: Results,
        sample: Results,
        jittered: Callable[[int, bool], Results],
        terms: int,
        given: Collection[torch.dtype],
        compute_dtype: torch.dtype | None,
    ):
        self._given = given
        self.baselines: dict[Subject, Baseline] = {}
        for subject, exact in truth.items():
            dtype = coarsest(sample[subject].dtype)
            self.baselines[subject] = Baseline(
                exact, dtype and coarsest(dtype, compute_dtype), terms
            )
            self.baselines[subject].observe(sample[subject])

        @cache
        def resample() -> None:
            for seed in range(JITTERED_RUNS):
                own_truth = jittered(seed, True) if seed < JITTERED_TRUTHS else {}
                for subject, result in jittered(seed, False).items():
                    self.baselines[subject].observe_jittered(result, own_truth.get(subject))

        self.resample = resample
        for baseline in self.baselines.values():
            baseline.resample = resample

    def judge(self, exam: Exam, sharded: Sharded) -> None:
        baseline = self.baselines[sharded.subject]
        # A result may be rounded to the test's dtype where the oracle's is not, but to no less.
        if baseline.dtype is not None and sharded.dtype in self._given:
            baseline.dtype = coarsest(baseline.dtype, sharded.dtype)
        exam.compare(sharded, baseline)
