"""The terminal under `parcheck run`: live progress in place of dots, and a closing matrix."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest
from rich.console import Console

from parcheck.plugin.recording import ResultKeeper
from parcheck.report import terminal
from parcheck.results import Cell
from parcheck.streams import outlive_reader


class Display:
    def __init__(self, config: pytest.Config, recording: ResultKeeper):
        self._config = config
        self._recording = recording
        self._progress: terminal.Progress | None = None
        self._total = 0
        # A bar would draw over pytest's lines (-v) or over what the tests print (-s).
        self._has_bar = config.getoption("verbose") < 0 and config.getoption("capture") != "no"
        # Its own descriptor: pytest points stdout at a file while an ordinary test runs.
        self._file = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
        outlive_reader(self._file)
        colour = {"yes": True, "no": False}.get(config.getoption("color"))
        self._console = Console(file=self._file, force_terminal=colour, highlight=False)
        recording.on_cell = self._advance

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._total = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._total = len(ids)

    def pytest_runtest_logstart(self) -> None:
        if self._has_bar and self._progress is None:
            self._recording.begin()
            sys.stdout.flush()
            self._progress = terminal.Progress(self._console, self._total)
            self._progress.start()

    def _advance(self, cell: Cell) -> None:
        if self._progress is not None:
            self._progress.advance(cell)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, letter, word = yield
        return category, "" if self._has_bar else letter, word

    def pytest_enter_pdb(self) -> None:
        self._has_bar = False
        self._stop()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._stop()
        yield
        sys.stdout.flush()
        results, writer = self._recording.results, self._recording.writer
        if results and writer and results.cells:
            terminal.print_summary(self._console, results)
            page = writer.out / "index.html"
            here = self._config.invocation_params.dir
            shown = page.relative_to(here) if page.is_relative_to(here) else page
            self._console.print(f"Reports: {shown}", markup=False, soft_wrap=True)

    def pytest_unconfigure(self) -> None:
        self._file.close()

    def _stop(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None
