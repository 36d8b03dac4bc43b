"""Verdict and diagnosis: pure functions of tensors, which know nothing of any test."""

from parcheck.judge.baseline import Baseline, Fixed, Measure, Tolerance

__all__ = ["Baseline", "Fixed", "Measure", "Tolerance"]
