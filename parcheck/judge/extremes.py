"""Elements whose true value lies at or beyond the end of the dtype's range.

They have no noise to measure, so each must match by the rules here, and is left out of the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Beyond this a square overflows float64. Only a fill taken from finfo(float64) comes so high.
_MEASURABLE = 1e150
# A truth this large is an infinity, or a fill taken from the finfo of float32 or float64.
_WIDE_FILL = 1e38
# An additive mask of finfo.min takes a score past the range by up to this share of it. A few such
# masks may be added up.
_SCORE, _MOST_MASKS = 1 / 64, 4
# How many steps of the dtype two values may be apart and be the same fill.
_STEPS = 4


@dataclass(eq=False)
class Extremes:
    where: Tensor
    values: Tensor  # the truth's
    own: Tensor  # what stands there in the test's dtype, where the fill follows the dtype
    dtype: torch.dtype

    @classmethod
    def find(
        cls, truth: Tensor, peak: float, sample: Tensor | None, dtype: torch.dtype
    ) -> Extremes | None:
        largest = torch.finfo(dtype).max
        if peak < min(largest, _MEASURABLE):
            return None
        where = truth.abs() >= min(largest, _MEASURABLE)
        values = truth[where].double()
        own = values * (largest / torch.finfo(truth.dtype).max)
        if sample is None:
            return cls(where, values, torch.where(values.abs() > _WIDE_FILL, own, values), dtype)
        return cls(where, values, sample.double()[where], dtype)

    def match(self, actual: Tensor) -> Tensor:
        """For each of these elements, whether `actual` has it right.

        A fill may be an infinity on one side and the largest number on the other. Any other
        infinity is an overflow, which verifies nothing.
        """
        info, found = torch.finfo(self.dtype), actual.double()[self.where]
        sign, rounding = self.values.sign(), min(_STEPS * info.eps, 1 / 8)

        def is_near(value: Tensor) -> Tensor:
            return ((found / value - 1).abs() <= rounding) & (value * sign > 0)

        masks = self.values.abs() / info.max
        is_mask = (masks - masks.round().clamp(1, _MOST_MASKS)).abs() <= _SCORE
        is_fill = is_mask | (self.values.abs() > _WIDE_FILL)
        is_saturated = found * sign >= info.max * (1 - rounding)
        return is_near(self.values) | is_near(self.own) | (is_fill & is_saturated)

    def cleared(self, actual: Tensor) -> Tensor:
        """`actual` with zero where it has an extreme right, and infinity where it has it wrong."""
        marks = torch.where(self.match(actual), 0.0, math.inf).double()
        return actual.double().masked_scatter(self.where, marks)
