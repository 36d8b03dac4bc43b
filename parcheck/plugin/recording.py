"""Gathers the cells of a run, from this process or from pytest-xdist's, into the reports."""

from __future__ import annotations

import platform
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parcheck import __version__, codec
from parcheck.errors import UsageError
from parcheck.launch import machine
from parcheck.plugin import marker, stash
from parcheck.plugin.launcher import Launcher
from parcheck.report import folder
from parcheck.report.text import plural
from parcheck.results import Cause, Cell, Results, RunInfo

if TYPE_CHECKING:
    from parcheck.report.writer import RunWriter

CELL = "parcheck_cell"  # the attribute of a teardown report that carries its test's cell


class ResultKeeper:
    def __init__(self, config: pytest.Config, launcher: Launcher):
        self._config = config
        self._settings = config.stash[stash.SETTINGS]
        self._launcher = launcher
        self._cells: list[Cell] = []
        self._phases: dict[str, list[pytest.TestReport]] = {}
        self._has_begun = False
        self.writer: RunWriter | None = None
        self.results: Results | None = None
        self.on_cell: Callable[[Cell], None] = lambda cell: None

    def begin(self, worlds: Sequence[int] = ()) -> None:
        """Once it is known that there are dist tests: say where ranks run, and open the reports."""
        if self._has_begun:
            return
        self._has_begun = True
        self._open_reports(worlds)
        if terminal := self._config.pluginmanager.getplugin("terminalreporter"):
            facts = [self._launcher.describe(worlds), f"seed {self._settings.seed}"]
            facts += [plural(len(worlds), "dist test")] if worlds else []
            facts += [] if self._settings.watch else ["collectives not watched"]
            terminal.write_line(f"parcheck {__version__}: {'; '.join(facts)}")

    def _open_reports(self, worlds: Sequence[int] = ()) -> None:
        if self._settings.out is not None and self.writer is None:
            from parcheck.report.writer import RunWriter

            info = self._run_info(self._launcher.describe(worlds))
            self.writer = RunWriter(self._settings.out, info)
            for cell in self._cells:
                self.writer.add(cell)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Asked for by name, reports open now: no earlier one outlives a run killed early."""
        if self._config.getoption("parcheck_command") or self._config.getoption("parcheck_out"):
            self._open_reports()
        elif self._settings.out is not None:
            folder.claim(self._settings.out)

    def _run_info(self, placement: str) -> RunInfo:
        arguments = shlex.join(map(str, self._config.invocation_params.args))
        command = self._config.getoption("parcheck_command") or f"pytest {arguments}"
        return describe_run(command, self._config.rootpath, placement, self._settings.seed)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        variants = [marker.variant_of(item, self._settings) for item in session.items]
        if worlds := [variant.world for variant in variants if variant]:
            self.begin(worlds)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(_plain_cell(report.nodeid, [report]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        phases = self._phases.setdefault(report.nodeid, [])
        phases.append(report)
        if report.when == "teardown":
            del self._phases[report.nodeid]
            if data := vars(report).pop(CELL, None):  # pytest keeps reports for the whole run
                self.begin()
                cell = codec.decode(Cell, data)
                if cell.status == "skip":  # also those that pytest's markers ended, with no ranks
                    _settle(cell, phases)
                self._add(cell)
            else:
                self._add(_plain_cell(report.nodeid, phases))
        elif report.when not in ("setup", "call"):  # pytest-xdist's word on a worker that died
            self._add(_plain_cell(report.nodeid, self._phases.pop(report.nodeid)))

    def _add(self, cell: Cell) -> None:
        self._cells.append(cell)
        if self.writer is not None:
            with _ending_the_run():
                self.writer.add(cell)
        self.on_cell(cell)

    @pytest.hookimpl(tryfirst=True)  # so that another plugin's error here costs no reports
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        codes = pytest.ExitCode
        from_command = self._config.getoption("parcheck_command")
        if self.writer is not None:
            whole = exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
            with _ending_the_run():
                self.results = self.writer.finish("finished" if whole else "interrupted")
        if exitstatus == codes.OK:
            faults = (fault for cell in self._cells if cell.audit for fault in cell.audit.faults)
            if any(fault.outcome == "survived" for fault in faults):
                session.exitstatus = codes.TESTS_FAILED
            elif from_command and all(cell.status == "skip" for cell in self._cells):
                session.exitstatus = codes.NO_TESTS_COLLECTED


@contextmanager
def _ending_the_run() -> Iterator[None]:
    """A full disk gets its one line, not an internal error."""
    try:
        yield
    except UsageError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


def _plain_cell(nodeid: str, reports: Sequence[Any]) -> Cell:
    cell = Cell(nodeid, nodeid, "pass", rerun=shlex.join(["pytest", nodeid]))
    _settle(cell, reports)
    return cell


def _settle(cell: Cell, reports: Sequence[Any]) -> None:
    """Give a cell the outcome that pytest's own reports have."""
    cell.seconds = sum(getattr(report, "duration", 0.0) for report in reports)
    if failed := next((report for report in reports if report.failed), None):
        cell.status = "fail" if failed.when == "call" else "error"
        cell.message = failed.longreprtext
        crash = getattr(getattr(failed.longrepr, "reprcrash", None), "message", "")
        asserted = crash.startswith(("assert", "AssertionError", "Failed"))
        cell.cause = Cause.ASSERTION if asserted else "exception"
    elif skipped := next((report for report in reports if report.skipped), None):
        if hasattr(skipped, "wasxfail"):
            cell.status, cell.message = "xfail", skipped.wasxfail
        else:
            reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else ""
            cell.status, cell.message = "skip", reason.removeprefix("Skipped: ")


def describe_run(command: str, root: Path, placement: str, seed: int) -> RunInfo:
    versions = {"parcheck": __version__, "python": platform.python_version()}
    for name in ("torch", "pytest"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    commit = ""
    with suppress(OSError, subprocess.SubprocessError):
        commit = subprocess.run(
            ["git", "-C", str(root), "rev-parse", "--short=12", "HEAD"],
            capture_output=True,
            text=True,
            timeout=5,
        ).stdout.strip()
    return RunInfo(
        command=command,
        machine=machine.describe(),
        placement=placement,
        versions=versions,
        seed=seed,
        commit=commit,
    )
