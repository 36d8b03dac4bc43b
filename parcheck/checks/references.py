"""On the root: the oracle's runs for one set of inputs, as a standard for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache

import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.judge import Standard
from parcheck.judge.case import Spread, Subject

JITTERED_RUNS, JITTERED_TRUTHS = 8, 4

Results = Mapping[Subject, Tensor]


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype | None:
    floats = [dtype for dtype in dtypes if dtype and (dtype.is_floating_point or dtype.is_complex)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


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
        self.standards: dict[Subject, Standard] = {}
        for subject, exact in truth.items():
            dtype = coarsest(sample[subject].dtype)
            self.standards[subject] = Standard(
                exact, dtype and coarsest(dtype, compute_dtype), terms
            )
            self.standards[subject].observe(sample[subject])

        @cache
        def resample() -> None:
            for seed in range(JITTERED_RUNS):
                own_truth = jittered(seed, True) if seed < JITTERED_TRUTHS else {}
                for subject, result in jittered(seed, False).items():
                    self.standards[subject].observe_jittered(result, own_truth.get(subject))

        self.resample = resample

    def judge(self, exam: Exam, spread: Spread) -> None:
        standard = self.standards[spread.subject]
        # A result may be rounded to the test's dtype where the oracle's is not, but to no less.
        if standard.dtype is not None and spread.dtype in self._given:
            standard.dtype = coarsest(standard.dtype, spread.dtype)
        exam.compare(spread, standard, self.resample)
