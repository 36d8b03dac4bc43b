"""The pytest plugin's entry point. It loads little, and no torch, until there is a dist test.

In pytest's own process `controller` runs each dist test through `runner`, `reporting` joins
what the ranks said, and `recording` keeps the cells. On each rank `worker` runs the test.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parcheck.errors import UsageError
from parcheck.plugin import marker, options, stash

if TYPE_CHECKING:
    from parcheck.plugin.context import Context
    from parcheck.plugin.launcher import Launcher

_EAGER = ("parcheck_command", "parcheck_audit", "tx")
_LAUNCHER = pytest.StashKey["Launcher"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parcheck", "parallel tests (parcheck)")
    for option in options.OPTIONS:
        group.addoption(f"--parcheck-{option.flag}", **option.argparse_keywords())
    # How `parcheck run`, `audit` and `explore` make themselves known.
    group.addoption("--parcheck-command", default="", help=argparse.SUPPRESS)
    group.addoption("--parcheck-audit", action="store_true", help=argparse.SUPPRESS)
    group.addoption("--parcheck-audit-faults", type=int, default=12, help=argparse.SUPPRESS)
    group.addoption("--parcheck-tries", type=int, default=0, help=argparse.SUPPRESS)
    group.addoption("--parcheck-vary", default="", help=argparse.SUPPRESS)
    group.addoption("--parcheck-only", default="", help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{marker.SIGNATURE}: run the test on several ranks")
    with _as_pytests_error():
        settings = options.read_settings(
            config.option, config.rootpath, config.invocation_params.dir
        )
        config.stash[stash.SETTINGS] = settings
        # Under -n the tests are collected elsewhere. Otherwise wait for a sign of a dist test.
        asked = settings != options.Settings(settings.golden_dir)
        if asked or any(config.getoption(name, None) for name in _EAGER):
            _assembled(config)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    with suppress(OSError):
        if b"dist_test" in module_path.read_bytes() and (launcher := _assembled(parent.config)):
            launcher.warm_up()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(item.get_closest_marker("dist_test") for item in items) and _assembled(config):
        _refuse_unspellable_names(config, items)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        return marker.parametrize(metafunc, metafunc.config.stash[stash.SETTINGS])
    except UsageError as error:
        message = str(error)
    raise pytest.Collector.CollectError(message)


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart() -> Generator[None, Any, Any]:
    with _as_pytests_error():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, Any, Any]:
    with _as_pytests_error():
        return (yield)


@pytest.fixture
def ctx(request: pytest.FixtureRequest) -> Context:
    """In a dist test: rank, world, device, dtype, mesh, group(), randn() and randint()."""
    if stash.CONTEXT not in request.node.stash:
        pytest.fail("the ctx fixture needs ranks: mark the test with @dist_test", pytrace=False)
    context: Context = request.node.stash[stash.CONTEXT]
    return context


def _assembled(config: pytest.Config) -> Launcher | None:
    """None on a rank, which starts none of its own."""
    if _LAUNCHER not in config.stash and stash.ON_RANK not in config.stash:
        from parcheck.plugin.assembly import assemble

        config.stash[_LAUNCHER] = assemble(config)
    return config.stash.get(_LAUNCHER, None)


def _refuse_unspellable_names(config: pytest.Config, items: list[pytest.Item]) -> None:
    """pytest would run these tests, and then end in a traceback with no summary."""
    from parcheck.report.text import unencodable

    try:
        for item in items:
            os.fsencode(item.nodeid)  # for PYTEST_CURRENT_TEST
            if config.pluginmanager.hasplugin("cacheprovider"):
                item.nodeid.encode()
    except UnicodeEncodeError as error:
        raise UsageError(unencodable(error)) from None


@contextmanager
def _as_pytests_error() -> Iterator[None]:
    """pytest prints its own kind as one line, and exits with 4."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
