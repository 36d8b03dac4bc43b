"""What a rank tells the controller of a test's phases, as plain JSON."""

from __future__ import annotations

import traceback
import unittest
import warnings
from typing import Any

import pytest

from parcheck.errors import Mismatch, UsageError
from parcheck.launch import traces
from parcheck.launch.link import Message

_SKIPS = (pytest.skip.Exception, unittest.SkipTest)


def names_of(item: pytest.Item) -> list[str]:
    """A test's place in its file. Unlike a node id, no plugin rewrites it."""
    chain = item.listchain()
    module = next(depth for depth, node in enumerate(chain) if isinstance(node, pytest.File))
    return [node.name for node in chain[module + 1 :]]


def is_failure(call: pytest.CallInfo[None]) -> bool:
    return call.excinfo is not None and not isinstance(call.excinfo.value, _SKIPS)


def of_phase(report: pytest.TestReport, call: pytest.CallInfo[None]) -> Message:
    account: Message = {"when": report.when, "outcome": report.outcome, "seconds": report.duration}
    if report.when == "teardown":
        account["properties"] = report.user_properties
        account["sections"] = report.sections
    if hasattr(report, "wasxfail"):
        account["wasxfail"] = report.wasxfail
    if isinstance(report.longrepr, tuple):
        account["skip"] = report.longrepr
    elif report.longrepr:
        account["text"] = report.longreprtext
    if call.excinfo is not None and is_failure(call):
        account["error"] = _error(call.excinfo.value, call.excinfo.exconly(tryshort=True))
    return account


def of_error(error: BaseException) -> Message:
    """For an error that pytest did not see."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    return {
        "when": "call",
        "outcome": "failed",
        "seconds": 0.0,
        "text": summary,
        "error": _error(error, summary),
    }


def of_warning(warning: warnings.WarningMessage) -> Message:
    return {
        "text": str(warning.message),
        "module": warning.category.__module__,
        "category": warning.category.__name__,
        "file": warning.filename,
        "line": warning.lineno,
    }


def _error(error: BaseException, summary: str) -> Message:
    frames = traceback.walk_tb(error.__traceback__)
    return {
        "type": type(error).__name__,
        "summary": summary.removeprefix("parcheck."),
        "cause": _cause(error),
        "frames": [[frame.f_code.co_filename, line] for frame, line in frames],
        "stack": _stack(error),
        "ours": isinstance(error, Mismatch | UsageError),
    }


def _cause(error: BaseException) -> str:
    kinds: list[tuple[Any, str]] = [
        (Mismatch, getattr(error, "cause", "")),
        (UsageError, "usage"),
        (SystemExit, "crash"),
        (AssertionError | pytest.fail.Exception, "assertion"),
    ]
    return next((cause for kind, cause in kinds if isinstance(error, kind)), "exception")


def _stack(error: BaseException) -> str:
    """The frames of the user's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    return traces.format_frames(
        (frame.filename, frame.lineno or 0, frame.name)
        for frame in frames
        if "/parcheck/checks/" not in frame.filename
    )
