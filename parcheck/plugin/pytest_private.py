"""Every use of pytest's private names: look here first on a new release."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative
from _pytest.runner import runtestprotocol
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

__all__ = ["runtestprotocol"]


def is_settled_by_marks(item: pytest.Item) -> bool:
    """Whether pytest will end this test in set-up, before any fixture: skip or xfail(run=False)."""
    try:
        if evaluate_skip_marks(item):
            return True
        xfail = evaluate_xfail_marks(item)
    except (Exception, pytest.fail.Exception):
        return True  # a broken condition, which pytest's own set-up reports
    return bool(xfail and not xfail.run and not item.config.getoption("runxfail"))


def xfail_reason(item: pytest.Item, error: BaseException) -> str | None:
    """The reason, if a marker expects this test to fail with this error."""
    xfail = None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
    if xfail is None:
        return None
    raises: Any = xfail.raises
    if raises is not None:
        matches = getattr(raises, "matches", lambda error: isinstance(error, raises))
        if not matches(error):
            return None
    return xfail.reason


def tear_down_towards(session: pytest.Session, node: Any) -> None:
    """Finalise the fixtures that `node` does not share. None finalises them all."""
    session._setupstate.teardown_exact(node)


def failure(text: str, headline: str, path: str, line: int) -> Any:
    """A report's `longrepr`: `text` in full, and `headline` in summaries and JUnit."""
    return ReprExceptionInfo(
        reprtraceback=ReprTracebackNative([text + "\n"]),
        reprcrash=ReprFileLocation(path, line, headline),
    )


def temporary_folders(config: pytest.Config) -> pytest.TempPathFactory | None:
    return getattr(config, "_tmp_path_factory", None)


def redirect_temporary_folders(
    config: pytest.Config, base: Path, make: Callable[..., Path]
) -> None:
    factory: Any = temporary_folders(config)
    if factory is not None:
        factory._basetemp = base
        factory._retention_policy = "all"  # or a rank that passed would delete its peers' files
        factory.mktemp = make


def code_of(item: Any) -> Iterator[Any]:
    """The test's function and class, its parameters and its fixtures' functions."""
    yield from (getattr(item, "obj", None), getattr(item, "cls", None))
    yield from getattr(getattr(item, "callspec", None), "params", {}).values()
    if info := getattr(item, "_fixtureinfo", None):
        yield from (each.func for found in info.name2fixturedefs.values() for each in found)
