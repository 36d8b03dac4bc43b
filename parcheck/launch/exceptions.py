"""An exception on a rank, as the record that the controller gets."""

from __future__ import annotations

import traceback

from parcheck.errors import Mismatch, UsageError
from parcheck.launch import output
from parcheck.launch.messages import Error
from parcheck.results import Cause


def describe(error: BaseException) -> Error:
    summary = "".join(traceback.format_exception_only(error)).strip()
    frames = [
        (f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(error.__traceback__)
    ]
    stack = output.format_frames(frames)
    return Error(
        type=type(error).__name__,
        summary=summary.removeprefix("parcheck."),
        cause=_cause(error),
        frames=[(file, line) for file, line, _ in frames],
        stack=stack,
        ours=isinstance(error, Mismatch | UsageError),
        traceback=f"{stack}\n{summary}".strip("\n"),
        tensors=list(error.tensors) if isinstance(error, Mismatch) else [],
        line=error.line if isinstance(error, Mismatch) else "",
    )


def _cause(error: BaseException) -> str:
    if isinstance(error, Mismatch):
        return error.cause
    kinds = {UsageError: Cause.USAGE, SystemExit: Cause.CRASH, AssertionError: Cause.ASSERTION}
    return next(
        (cause for kind, cause in kinds.items() if isinstance(error, kind)), Cause.EXCEPTION
    )
