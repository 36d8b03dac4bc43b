"""Verdict and diagnosis: pure functions of tensors, which know nothing of any test."""

from parcheck.judge.standard import Fixed, Measure, Standard, Tolerance

__all__ = ["Fixed", "Measure", "Standard", "Tolerance"]
