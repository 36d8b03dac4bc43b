"""Passes that prove less than they seem to: how pytest shows them, and how --strict fails them."""

from __future__ import annotations

from typing import Any

import pytest

from parcheck.errors import HiddenBugWarning
from parcheck.launch.failure import Failure
from parcheck.report import overview
from parcheck.results import Cause, Cell, Comparison

WEAK = "parcheck_weak"  # the attribute of a call's report that says why its test is weak


def reasons(comparisons: list[Comparison]) -> str:
    """Why a test that passed with these comparisons is weak, a line each. Empty if it is not."""
    return "\n".join(overview.weak_reasons(comparisons))


def strict_failure(cell: Cell) -> Failure | None:
    """What --strict makes of a test that passed."""
    warned = [text for text in cell.warnings if text.startswith(f"{HiddenBugWarning.__name__}:")]
    weak = reasons(cell.comparisons)
    if not (weak or warned):
        return None
    headline = f"--strict: the test passed, but {'it is weak' if weak else 'it could hide a bug'}"
    text = "\n".join(filter(None, [headline, weak, *warned]))
    return Failure(Cause.WEAK, headline, text, unraised=AssertionError(headline))


class WeakStatus:
    """Gives weak tests a letter, a word and a count of their own in pytest's terminal."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if report.passed and hasattr(report, WEAK) and not hasattr(report, "wasxfail"):
            return "weak", "w", ("WEAK", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        reports = terminalreporter.stats.get("weak")
        if reports and not config.getoption("parcheck_command"):  # which has a summary of its own
            terminalreporter.section("weak tests (--parcheck-strict fails them)", yellow=True)
            for report in reports:
                terminalreporter.line(f"WEAK {config.cwd_relative_nodeid(report.nodeid)}")
                for reason in getattr(report, WEAK).splitlines():
                    terminalreporter.line(f"  {reason}")
