"""A verdict as pytest's reports and as a cell of the matrix."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from parcheck import codec
from parcheck.launch.supervisor import Attempt
from parcheck.plugin import pytest_private
from parcheck.plugin.recording import CELL
from parcheck.plugin.verdict import Verdict, accounts_of, group_by, name_ranks
from parcheck.results import Cell, Comparison


def fill(cell: Cell, item: pytest.Item, verdict: Verdict, attempt: Attempt) -> None:
    """Complete the cell, applying xfail markers to a failure that no rank raised."""
    if verdict.error and (reason := pytest_private.xfail_reason(item, verdict.error)) is not None:
        verdict.outcome, verdict.wasxfail = "skipped", reason
    accounts = accounts_of(attempt).values()
    cell.comparisons = sorted(
        (codec.decode(Comparison, data) for a in accounts for data in a.get("comparisons", [])),
        key=lambda comparison: comparison.check,
    )
    cell.seconds, cell.cause, cell.ranks = attempt.seconds, verdict.cause, verdict.ranks
    cell.warnings = _pass_on_warnings(item, attempt)
    if verdict.outcome == "failed":
        cell.status = "fail" if verdict.when == "call" else "error"
        if cell.rerun not in verdict.text:
            verdict.text += f"\n\nrerun: {cell.rerun}"
        cell.message = verdict.text
    elif verdict.outcome == "passed":
        blind = any(comparison.verdict == "blind" for comparison in cell.comparisons)
        cell.status = "weak" if blind else "pass"
    elif verdict.wasxfail is not None:
        cell.status, cell.message = "xfail", f"{verdict.wasxfail}\n\n{verdict.text}".strip()
    else:
        cell.status, cell.message = "skip", verdict.skip[2].removeprefix("Skipped: ")


def reports(
    item: pytest.Item,
    cell: Cell,
    verdict: Verdict,
    attempt: Attempt,
    start: float,
    local_teardown: pytest.CallInfo[None],
) -> Iterator[pytest.TestReport]:
    """One for each phase, as if the test had run here."""
    phases = [
        phase for account in accounts_of(attempt).values() for phase in account.get("reports", [])
    ]
    properties = list(item.user_properties)
    for phase in phases:
        properties += [p for p in map(tuple, phase.get("properties", [])) if p not in properties]
    if cell.cause:
        properties.append(("cause", cell.cause))
    if cell.status == "weak":
        properties.append(("status", "weak"))
    sections = _sections(attempt)
    keywords: Any = dict.fromkeys(item.keywords, 1)
    whens: Any = ["setup", "call", "teardown"]
    if verdict.when == "setup" or item.config.getoption("setuponly", False):
        whens.remove("call")
    for when in whens:
        seconds = max((phase["seconds"] for phase in phases if phase["when"] == when), default=0.0)
        if when == verdict.when and not attempt.complete:
            seconds = attempt.seconds
        report = pytest.TestReport(
            item.nodeid, item.location, keywords, "passed", None, when, duration=seconds
        )
        report.start, report.stop = start, start + seconds
        start += seconds
        report.user_properties = properties
        if when != "setup" or verdict.when == "setup":
            report.sections = sections
        if when == verdict.when:
            _put_verdict(report, item, verdict)
        if when == "teardown":
            if local_teardown.excinfo and not report.failed:  # an ordinary test's wide fixture
                report.outcome = "failed"
                report.longrepr = item.repr_failure(local_teardown.excinfo)
                if cell.status != "fail":
                    cell.status, cell.cause = "error", "exception"
                    cell.message = report.longreprtext
            setattr(report, CELL, codec.encode(cell))
        yield report


def _put_verdict(report: pytest.TestReport, item: pytest.Item, verdict: Verdict) -> None:
    report.outcome = verdict.outcome
    if verdict.wasxfail is not None:
        report.wasxfail = verdict.wasxfail
    if verdict.skip:
        report.longrepr = verdict.skip
    elif verdict.text:
        line = (item.location[1] or 0) + 1
        report.longrepr = pytest_private.failure(
            verdict.text, verdict.headline, str(item.path), line
        )


def _sections(attempt: Attempt) -> list[tuple[str, str]]:
    """Captured output: that of the rank that failed first comes first, and equal ones once."""
    sources = {**attempt.remains, **attempt.done}
    order = list(dict.fromkeys([*attempt.ended, *attempt.raised, *sorted(sources)]))
    texts: dict[str, dict[int, str]] = {"stdout": {}, "stderr": {}, "log": {}}
    for rank in order:
        source: Any = sources.get(rank, {})
        logs = [text for p in source.get("reports", []) for _, text in p.get("sections", [])]
        for stream, text in (source | {"log": "\n".join(logs)}).items():
            if stream in texts and text:
                texts[stream][rank] = text
    return [
        (f"Captured {stream} {name_ranks(ranks)}", by_rank[ranks[0]])
        for stream, by_rank in texts.items()
        for ranks in group_by(by_rank, by_rank.get)
    ]


def _pass_on_warnings(item: pytest.Item, attempt: Attempt) -> list[str]:
    """The ranks have applied the filters. Each warning is shown once, however many gave it."""
    distinct = {
        tuple(warning.values()): warning
        for answer in attempt.done.values()
        for warning in answer.get("warnings", [])
    }
    for warning in distinct.values():
        name = warning["category"]
        category = getattr(sys.modules.get(warning["module"]), name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(name, (Warning,), {})
        message = warnings.WarningMessage(
            warning["text"], category, warning["file"], warning["line"]
        )
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
        )
    return list(dict.fromkeys(f"{w['category']}: {w['text']}" for w in distinct.values()))
