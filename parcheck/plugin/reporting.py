"""What the ranks said of a test, as one set of pytest's reports and as a cell of the matrix."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from parcheck import codec
from parcheck.errors import HiddenBugWarning
from parcheck.launch.failure import Failure, group_by, name_ranks
from parcheck.launch.supervisor import Attempt
from parcheck.plugin import pytest_private, stash, weak
from parcheck.plugin.messages import RankWarning, RunResult
from parcheck.plugin.rank_reports import describe_warning
from parcheck.plugin.recording import CELL
from parcheck.plugin.repeats import REPEAT
from parcheck.results import Cause, Cell

_PHASES: Any = ("setup", "call", "teardown")


def run_results(attempt: Attempt) -> dict[int, RunResult]:
    """By rank. There are none if the ranks failed as they prepared for the test."""
    return {r: each for r, each in sorted(attempt.results.items()) if isinstance(each, RunResult)}


def fill(
    cell: Cell, item: pytest.Item, failure: Failure | None, attempt: Attempt
) -> Failure | None:
    """Complete the cell. Returns the failure, which warning filters or --strict may have made."""
    results = run_results(attempt).values()
    for rank, result in run_results(attempt).items():
        _mark_caught(result, cut_short=rank in attempt.searches)
    comparisons = (comparison for result in results for comparison in result.comparisons)
    cell.comparisons = sorted(comparisons, key=lambda comparison: comparison.check)
    cell.comparisons += attempt.doubts
    cell.seconds = attempt.seconds
    shown = [warning for result in results for warning in result.warnings]
    try:
        shown += _filtered(item, attempt.warnings)
    except HiddenBugWarning as error:
        text = f"{type(error).__name__}: {error}"
        failure = failure or Failure(Cause.EXCEPTION, text, unraised=error)
    cell.warnings = _pass_on_warnings(item, shown)
    skips = [result.skipped for result in results if result.skipped is not None]
    if item.config.stash[stash.SETTINGS].strict and not (failure or skips):
        failure = weak.strict_failure(cell)
    if failure:
        _fill_failure(cell, item, failure)
    elif skips:
        cell.status, cell.message = "skip", skips[0]
    else:
        cell.message = weak.reasons(cell.comparisons)
        cell.status = "weak" if cell.message else "pass"
    return failure


def _filtered(item: pytest.Item, messages: list[str]) -> list[RankWarning]:
    """Put the watcher's warnings through the test's filters, which pytest has in force here."""
    with warnings.catch_warnings(record=True) as caught:
        for message in messages:
            line = (item.location[1] or 0) + 1
            warnings.warn_explicit(message, HiddenBugWarning, str(item.path), line)
    return [describe_warning(warning) for warning in caught]


def _mark_caught(result: RunResult, cut_short: bool) -> None:
    """A failed check whose Mismatch is not among its rank's errors was caught by the test.

    If the rank was `cut_short` as it searched for a cause, its last such check never got to raise.
    """
    caught = [comparison for comparison in result.comparisons if comparison.verdict == "fail"]
    escaped = [[one.name for one in caught]] if cut_short else []
    for names in escaped + [error.tensors for error in result.errors]:
        check = max((one.check for one in caught if one.name in names), default=None)
        caught = [one for one in caught if one.check != check]
    for comparison in caught:
        comparison.expected = True


def _fill_failure(cell: Cell, item: pytest.Item, failure: Failure) -> None:
    cell.cause, cell.line, cell.ranks = failure.cause, failure.line, failure.ranks
    if failure.unraised:  # no rank has applied the xfail markers to it
        failure.expected = pytest_private.xfail_reason(item, failure.unraised)
    if failure.expected is not None:
        cell.status, cell.message = "xfail", f"{failure.expected}\n\n{failure.text}".strip()
        return
    if cell.rerun not in failure.text:
        failure.text += f"\n\nrerun: {cell.rerun}"
    cell.status = "fail" if failure.phase == "call" else "error"
    cell.message = failure.text


def reports(
    item: pytest.Item,
    cell: Cell,
    failure: Failure | None,
    attempt: Attempt,
    start: float,
    local_teardown: pytest.CallInfo[None],
) -> Iterator[pytest.TestReport]:
    """One for each phase, as if the test had run here: the first rank's, with what all share."""
    config, results = item.config, run_results(attempt)
    by_rank = {
        rank: [
            config.hook.pytest_report_from_serializable(config=config, data=data)
            for data in result.reports
        ]
        for rank, result in results.items()
    }
    every = [report for own in by_rank.values() for report in own]
    properties = _properties(item, cell, every)
    sections = _sections(attempt, by_rank)
    is_set_up = not config.getoption("setuponly", False)
    for when in _PHASES:
        if when == "call" and not is_set_up:
            continue
        alike = [report for report in every if report.when == when]
        report = (
            alike[0] if alike else pytest.TestReport("", item.location, {}, "passed", None, when)
        )
        report.nodeid, report.location = item.nodeid, item.location
        report.keywords = dict.fromkeys(item.keywords, 1)
        report.duration = max(
            (each.seconds.get(when, 0.0) for each in results.values()), default=0.0
        )
        if isinstance(report.longrepr, list):  # a skip's place and reason, after JSON
            report.longrepr = tuple(report.longrepr)
        if failure:
            _put_failure(report, item, failure)
            if report.failed and failure.origin:
                setattr(report, REPEAT, [failure.origin, failure.headline, cell.rerun])
            if when == failure.phase and not attempt.complete:
                report.duration = attempt.seconds
        report.start, report.stop = start, start + report.duration
        start = report.stop
        report.user_properties = properties
        report.sections = [] if when == "setup" and report.passed else sections
        is_set_up &= report.passed
        if when == "call" and cell.status == "weak":
            setattr(report, weak.WEAK, cell.message)
        if when == "teardown":
            if local_teardown.excinfo and not report.failed:  # an ordinary test's wide fixture
                report.outcome = "failed"
                report.longrepr = item.repr_failure(local_teardown.excinfo)
                if cell.status != "fail":
                    cell.status, cell.cause = "error", Cause.EXCEPTION
                    cell.message = report.longreprtext
            setattr(report, CELL, codec.to_plain(cell))
        yield report


def _put_failure(report: pytest.TestReport, item: pytest.Item, failure: Failure) -> None:
    """The failure tells of every rank and phase, so it is the only one that is reported."""
    report.outcome, report.longrepr = "passed", None
    vars(report).pop("wasxfail", None)
    if report.when == failure.phase:
        line = (item.location[1] or 0) + 1
        report.longrepr = pytest_private.failure(
            failure.text, failure.headline, str(item.path), line
        )
        report.outcome = "failed"
        if failure.expected is not None:
            report.outcome, report.wasxfail = "skipped", failure.expected


def _properties(item: pytest.Item, cell: Cell, every: list[pytest.TestReport]) -> list[Any]:
    properties: list[Any] = list(item.user_properties)
    for report in every:
        if report.when == "teardown":
            properties += [p for p in map(tuple, report.user_properties) if p not in properties]
    if cell.cause:
        properties.append(("cause", str(cell.cause)))  # xdist cannot send an enum
    if cell.status == "weak":
        properties.append(("status", "weak"))
    return properties


def _sections(
    attempt: Attempt, by_rank: dict[int, list[pytest.TestReport]]
) -> list[tuple[str, str]]:
    """Captured output: that of the rank that failed first comes first, and equal ones once."""
    texts: dict[str, dict[int, str]] = {"stdout": {}, "stderr": {}, "log": {}}
    for rank in dict.fromkeys([*attempt.ended, *attempt.raised, *range(attempt.world)]):
        if output := attempt.last_output.get(rank) or attempt.results.get(rank):
            texts["stdout"][rank], texts["stderr"][rank] = output.stdout, output.stderr
        for last in by_rank.get(rank, [])[-1:]:
            texts["log"][rank] = "\n".join(text for _, text in last.sections)
    return [
        (f"Captured {stream} {name_ranks(ranks)}", text_of[ranks[0]])
        for stream, text_of in texts.items()
        for ranks in group_by(text_of, text_of.get)
        if text_of[ranks[0]]
    ]


def notify(item: pytest.Item, text: str) -> None:
    """Tell the user how the run is being made. No warning filter turns this into an error."""
    _pass_on_warnings(item, [RankWarning(text, "pytest", "PytestWarning", "parcheck", 0)])


def _pass_on_warnings(item: pytest.Item, shown: list[RankWarning]) -> list[str]:
    """Each warning is shown once, however many ranks gave it."""
    distinct = dict.fromkeys(shown)
    for warning in distinct:
        category = getattr(sys.modules.get(warning.module), warning.category, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(warning.category, (Warning,), {})
        message = warnings.WarningMessage(warning.text, category, warning.file, warning.line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
        )
    return list(dict.fromkeys(f"{warning.category}: {warning.text}" for warning in distinct))
