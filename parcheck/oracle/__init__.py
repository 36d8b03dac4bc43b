"""The truth and the noise: the single-device oracle, run in float64 and in the test's dtype."""

from parcheck.oracle.runs import Oracle, Run

__all__ = ["Oracle", "Run"]
