"""Verify parallel PyTorch code against its single-device oracle.

Names load on first use, so importing parcheck (as pytest does for every project) loads no torch.
PYTEST_DONT_REWRITE: the command line imports this before pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from parcheck.checks.assertions import assert_close, assert_distinct, assert_replicated
    from parcheck.checks.forward_backward import check
    from parcheck.checks.golden import golden
    from parcheck.checks.randomize import randomize
    from parcheck.checks.trainer import StepInfo, Trainer
    from parcheck.checks.training import check_training
    from parcheck.errors import HiddenBugWarning, Mismatch, UsageError
    from parcheck.judge import Fixed
    from parcheck.layouts import (
        Flat,
        OnRank,
        Packed,
        Partial,
        PerRank,
        Replicate,
        Select,
        Shard,
        Striped,
        Zigzag,
    )
    from parcheck.plugin.marker import dist_test
    from parcheck.report.frames import load_results

__all__ = [
    "Fixed",
    "Flat",
    "HiddenBugWarning",
    "Mismatch",
    "OnRank",
    "Packed",
    "Partial",
    "PerRank",
    "Replicate",
    "Select",
    "Shard",
    "StepInfo",
    "Striped",
    "Trainer",
    "UsageError",
    "Zigzag",
    "assert_close",
    "assert_distinct",
    "assert_replicated",
    "check",
    "check_training",
    "dist_test",
    "golden",
    "load_results",
    "randomize",
]

_HOMES = {
    "checks.assertions": "assert_close assert_distinct assert_replicated",
    "checks.forward_backward": "check",
    "checks.golden": "golden",
    "checks.randomize": "randomize",
    "checks.trainer": "StepInfo Trainer",
    "checks.training": "check_training",
    "errors": "HiddenBugWarning Mismatch UsageError",
    "judge": "Fixed",
    "layouts": "Flat OnRank Packed Partial PerRank Replicate Select Shard Striped Zigzag",
    "plugin.marker": "dist_test",
    "report.frames": "load_results",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"parcheck.{home}"), name)
    raise AttributeError(f"module 'parcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
