"""On a rank: pytest's reports of a test, as the records that the controller gets."""

from __future__ import annotations

import json
import re
import unittest
import warnings

import pytest

from parcheck.launch import exceptions
from parcheck.launch.messages import Error
from parcheck.plugin.messages import RankWarning, RunResult
from parcheck.results import Cause

_SKIPS = (pytest.skip.Exception, unittest.SkipTest)

# What torch says when the default group is not the one that the code needs, and the way out.
_ADVICE = {
    "No backend type associated with device type cpu|A CPU backend must be enabled": (
        'the default group takes only CUDA tensors. Use @dist_test(backend="cuda:nccl,cpu:gloo")'
    ),
    "No device associated with the default pg": (
        "torch splits only a group that is bound to a GPU. There, use @dist_test(eager=True)"
    ),
}


def names_of(item: pytest.Item) -> list[str]:
    """A test's place in its file. Unlike a node id, no plugin rewrites it."""
    chain = item.listchain()
    module = next(depth for depth, node in enumerate(chain) if isinstance(node, pytest.File))
    return [node.name for node in chain[module + 1 :]]


def is_failure(call: pytest.CallInfo[None]) -> bool:
    return call.excinfo is not None and not isinstance(call.excinfo.value, _SKIPS)


def is_bare_pass(report: pytest.TestReport) -> bool:
    """Such a report would add nothing to the first rank's."""
    return report.passed and not (report.sections or report.user_properties)


def add_report(result: RunResult, config: pytest.Config, report: pytest.TestReport) -> None:
    # Subtests come as calls before the test's own. Only their errors are kept.
    result.reports = [each for each in result.reports if each["when"] != report.when]
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    # Tests and plugins hang any object on a report. What JSON cannot carry travels as its text.
    result.reports.append(json.loads(json.dumps(data, default=str, skipkeys=True)))


def add_outcome(result: RunResult, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
    result.seconds[call.when] = report.duration
    if isinstance(report.longrepr, tuple):
        result.skipped = report.longrepr[2].removeprefix("Skipped: ")
    elif report.when == "call":
        result.skipped = None
    if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
        result.errors.append(_error(report, call.excinfo))
    elif report.failed:
        result.unexpected_pass = report.longreprtext


def describe_warning(warning: warnings.WarningMessage) -> RankWarning:
    category = warning.category
    return RankWarning(
        str(warning.message),
        category.__module__,
        category.__name__,
        warning.filename,
        warning.lineno,
    )


def _error(report: pytest.TestReport, excinfo: pytest.ExceptionInfo[BaseException]) -> Error:
    error = exceptions.describe(excinfo.value)
    error.summary = excinfo.exconly(tryshort=True).removeprefix("parcheck.")
    error.traceback, error.phase = report.longreprtext, str(report.when)
    error.expected = None if report.failed else report.wasxfail
    if isinstance(excinfo.value, pytest.fail.Exception):
        error.cause = Cause.ASSERTION
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, error.summary):
            error.traceback += f"\n\nparcheck: {advice}"
    return error
