"""Writes the reports: kept truthful while a run goes on, and filled when it ends."""

import dataclasses
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from parcheck.report import folder, html, markdown, store, tables
from parcheck.results import Cell, Results, RunInfo


class RunWriter:
    """Takes a run's cells as they finish. Made before the run, it refuses a folder it can't use."""

    def __init__(self, out: Path, info: RunInfo):
        out, lock = folder.reserve(out)
        self._release = weakref.finalize(self, os.close, lock)
        self.folder = out  # as the user would spell it
        self.out = out.absolute()  # a test may change the working folder
        self._info = dataclasses.replace(
            info,
            state="running",
            started=info.started or datetime.now(UTC).isoformat(timespec="seconds"),
        )
        self._cells: list[Cell] = []
        self._began = time.monotonic()
        folder.retire(out)
        with folder.writing_to(out):
            self._journal = store.Journal(out / store.FILE_NAME, self._info)
            folder.write(out / "index.html", html.as_html(Results([self._info])))

    def add(self, cell: Cell) -> None:
        self._cells.append(cell)
        with folder.writing_to(self.out):
            self._journal.add(cell)

    def finish(self, state: Literal["finished", "interrupted"] = "finished") -> Results:
        seconds = round(time.monotonic() - self._began, 3)
        results = Results(
            [dataclasses.replace(self._info, state=state, seconds=seconds)], self._cells
        )
        with folder.writing_to(self.out):
            folder.note_checksum(self.out / store.FILE_NAME, self._journal.close())
        write_results(self.out, results)
        write_reports(self.out, results)
        self._release()
        return results


def write_results(out: Path, results: Results) -> None:
    _replace(out, {store.FILE_NAME: store.as_json(results)})


def write_reports(out: Path, results: Results) -> None:
    """Write everything that is drawn from results.json."""
    summary = markdown.as_markdown(results)
    files = {
        "index.html": html.as_html(results),
        "summary.md": [summary],
        "matrix.csv": tables.MATRIX.as_csv(results.cells),
        "comparisons.csv": tables.COMPARISONS.as_csv(results.cells),
    }
    if any(cell.audit for cell in results.cells):
        files["audit.csv"] = tables.AUDIT.as_csv(results.cells)
    _replace(out, files)
    markdown.add_to_job_summary(summary)


def _replace(out: Path, files: Mapping[str, Iterable[str]]) -> None:
    with folder.writing_to(out):
        folder.refuse_foreign([out / name for name in files])  # a test may have written one since
        for name, pieces in files.items():
            folder.write(out / name, pieces)
