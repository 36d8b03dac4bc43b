"""The verdict on a tensor: pure functions of tensors, which know nothing of any test."""

from parcheck.judge.baseline import Baseline, Fixed, Tolerance
from parcheck.judge.parts import Measure

__all__ = ["Baseline", "Fixed", "Measure", "Tolerance"]
