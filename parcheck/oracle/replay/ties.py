"""What counts as a near-tie: a gap that the rounding of an operation's input could have closed."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from parcheck.judge import limits
from parcheck.layouts.matching import FOUND, without_fills

# A gap is the difference of two errors, and thousands of gaps are tried: four of its deviations
# would be exceeded by chance, and this is nearly six.
NEAR_TIE = 8.0

_FEW = 16  # a row with fewer elements says too little about its own noise
_SAME_QUANTITY = (0.7, 1.4)  # a slope outside this is that of probabilities against logits


@dataclass
class Noise:
    """The rounding error of an operation's input, measured as that of any result is."""

    rows: Tensor  # RMS, in a column

    @classmethod
    def between(cls, rounded: Tensor, truth: Tensor) -> Noise | None:
        """Measure the noise. None if the two runs are not at the same operation."""
        exact = _finite(truth, rounded)
        error = _finite(rounded, truth) - exact
        noise, size = _rms(error), _rms(exact)
        if error.norm() > FOUND * exact.norm():
            return None
        if rounded.dtype != truth.dtype and not noise.any():
            return cls(noise)  # positions, masks and given inputs are exact, and earn no tolerance
        least = limits.least_noise(torch.finfo(rounded.dtype).eps)
        if truth.size(1) < _FEW:
            return cls(noise.clamp(min=max(float(_rms(noise.T)), least * float(_rms(size.T)))))
        typical = float((noise / size).nanmedian().nan_to_num(0))
        return cls(noise.maximum(max(typical, least) * size))

    def tolerance(self, truth: Tensor, theirs: Tensor | None, is_kink: bool) -> Tensor:
        """Each element's near-tie. Large ones round more, and so may the ranks, within the limit.

        At a kink there is no limit: taking its sign takes none of the error in the ranks' values.
        """
        exact = without_fills(truth).double()
        larger = (exact.abs() / _rms(exact)).nan_to_num(0).clamp(min=1)
        excess = 1.0 if theirs is None else float(self._excess(truth, theirs).median())
        most = sys.float_info.max if is_kink else limits.MULTIPLE
        return NEAR_TIE * (excess if 1 < excess <= most else 1) * self.rows * larger

    def admits(self, truth: Tensor, theirs: Tensor) -> Tensor:
        """The rows in which the ranks' values are the truth's, but for rounding."""
        return self._excess(truth, theirs) <= limits.MULTIPLE * limits.few_elements(truth.size(1))

    def admits_order(self, truth: Tensor, theirs: Tensor) -> Tensor:
        """The rows that `admits` takes once a scale, a row's shift or a softmax is allowed for."""
        ours, others = _finite(truth, theirs), _finite(theirs, truth)
        ours, others = ours - ours.mean(1, keepdim=True), others - others.mean(1, keepdim=True)
        slope = float((ours * others).sum() / ours.square().sum())
        if _SAME_QUANTITY[0] < slope < _SAME_QUANTITY[1]:
            return self.admits(ours, others / slope)
        return torch.ones_like(self.rows, dtype=torch.bool)

    def _excess(self, truth: Tensor, theirs: Tensor) -> Tensor:
        error = _rms(_finite(theirs, truth) - _finite(truth, theirs))
        return (error / self.rows).nan_to_num(0, math.inf)


def _finite(rows: Tensor, other: Tensor) -> Tensor:
    """The rows in float64, with zeros where either side is filled by a mask."""
    filled = [~(each.abs() < min(torch.finfo(each.dtype).max, 1e30)) for each in (rows, other)]
    return rows.double().masked_fill(filled[0] | filled[1], 0)


def _rms(rows: Tensor) -> Tensor:
    return rows.norm(dim=1, keepdim=True) / math.sqrt(rows.size(1))
