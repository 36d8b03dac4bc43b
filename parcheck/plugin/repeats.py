"""An exception that several worlds and dtypes of a test share is printed in full once."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from parcheck.plugin import pytest_private

REPEAT = "parcheck_repeat"  # the attribute of a failed report: its origin, headline and rerun


class RepeatedFailures:
    """Shortens only what the terminal shows. The other reports have been written by then."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        first_with: dict[str, pytest.TestReport] = {}
        stats = terminalreporter.stats
        for report in [*stats.get("error", ()), *stats.get("failed", ())]:
            if not hasattr(report, REPEAT):
                continue
            origin, headline, rerun = getattr(report, REPEAT)
            if (first := first_with.setdefault(origin, report)) is not report:
                text = f"{headline}\nat the same place as in {first.head_line}\nrerun: {rerun}"
                path, line, _ = report.location
                report.longrepr = pytest_private.failure(text, headline, path, (line or 0) + 1)
        return (yield)
