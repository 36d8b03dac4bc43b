"""pytest on a rank: the controller's arguments, less what only the controller may do."""

from __future__ import annotations

import os
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from parcheck.launch.rank import Rank
from parcheck.plugin import pyproject, stash
from parcheck.plugin.messages import PytestArguments

# A rank is given the whole command line, because a conftest may have options of its own. These
# select, stop, spread out or write files, and are put back. Reporters that write at the end of the
# session need no entry: a rank leaves before it.
_CONTROLLER_ONLY: dict[str, Any] = {
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "cacheclear", "looponfail"], False),
    **dict.fromkeys(["stepwise", "stepwise_skip", "stepwise_reset", "distload"], False),
    **dict.fromkeys(["usepdb", "trace", "clean_alluredir"], False),
    **dict.fromkeys(["numprocesses", "basetemp", "deselect", "pastebin"], None),
    **dict.fromkeys(["xmlpath", "htmlpath", "report_log", "allure_report_dir"], None),
    **dict.fromkeys(["keyword", "markexpr"], ""),
    "randomly_reset_seed": False,  # pytest-randomly would override the marker's rng=
    "maxfail": 0,
    "capture": "no",  # the rank's whole output goes to files, which outlive a crash
    "color": "no",
    "cov_source": [],
    "dist": "no",
    "log_file": os.devnull,
    "tx": [],
}
_COVERAGE_WARNINGS = ["no-data-collected", "module-not-imported", "module-not-measured"]


class WorkerSession:
    def __init__(self, rank: Rank, arguments: PytestArguments, worker: Any):
        self._arguments = arguments
        self._rank = rank
        self._worker = worker
        self._collectors: dict[str, pytest.Collector] = {}
        self._coverage: Any = None

    def run(self) -> None:
        given = self._arguments
        # The server has imported some plugins, and the controller has warned of what matters.
        quiet = ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
        cut = given.args.index("--") if "--" in given.args else len(given.args)
        args = [*given.args[:cut], *quiet, *given.root, *given.args[cut:]]
        pyproject.allow_bom()
        code = pytest.main(args, plugins=[*given.plugins, self, self._worker])
        raise RuntimeError(f"pytest ended on the rank with exit code {int(code)}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        early_config.stash[stash.ON_RANK] = True
        vars(early_config.known_args_namespace).update(_CONTROLLER_ONLY)
        if settings := self._arguments.coverage:
            import coverage

            self._coverage = coverage.Coverage(**settings, data_suffix=True)
            self._coverage.set_option("run:disable_warnings", _COVERAGE_WARNINGS)
            self._coverage.start()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        options = vars(config.option)
        options.update({name: _CONTROLLER_ONLY[name] for name in _CONTROLLER_ONLY & options.keys()})
        options.update(self._arguments.seeds)
        if config.pluginmanager.hasplugin("timeout"):  # pytest-timeout
            options["timeout"] = 0
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._rank.dump_stacks_to_file()  # pytest has pointed them at stderr

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Silence the terminal reporter. Assertion messages need there to be one."""
        if reporter := config.pluginmanager.unregister(name="terminalreporter"):
            silent = type(reporter)(config, open(os.devnull, "w"))  # noqa: SIM115
            config.pluginmanager.register(silent, "terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        """Find the modules, but import each only when one of its tests comes."""
        for node in session.perform_collect(self._arguments.files, genitems=False):
            if isinstance(node, pytest.Collector) and type(node).__name__ != "DoctestModule":
                self._collectors.setdefault(str(node.path), node)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Save the coverage so far, since a failure may get this rank killed."""
        if self._coverage is not None and (call.excinfo or call.when == "teardown"):
            self._coverage.save()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._rank.take_output()
        try:
            error = self._worker.serve(session, self._collectors)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        if self._coverage is not None:
            self._coverage.stop()
            self._coverage.save()
        self._rank.leave(error)
