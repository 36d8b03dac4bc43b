"""The baseline of an optimizer's update, which is judged against its own size."""

from __future__ import annotations

import torch
from torch import Tensor

from parcheck.judge import limits
from parcheck.judge.baseline import Baseline
from parcheck.layouts.shards import widened


def update_baseline(
    before: Tensor, truth: Tensor, sample: Tensor, dtype: torch.dtype | None, roundings: int
) -> Baseline:
    """Hold an update to the weight that `truth` has after it. `sample` shows the noise.

    Each of the `roundings` of the weight plus its update costs up to one spacing.
    """
    old = widened(before)
    baseline = Baseline(widened(truth) - old, dtype, least=limits.HYPERPARAMETER_ROUNDING)
    if roundings and before.is_floating_point():
        baseline.slack = roundings * spacing(torch.maximum(old.abs(), truth.abs()), before.dtype)
    baseline.observe(widened(sample) - old)
    return baseline


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Measure the gap between neighbouring floats of `dtype` at each value."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
