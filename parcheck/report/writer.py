"""The folder of reports: kept truthful while a run goes on, and filled when it ends."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from parcheck.errors import UsageError
from parcheck.report import html, markdown, store, tables
from parcheck.results import Cell, Results, RunInfo

REPORTS = ("index.html", "summary.md", "matrix.csv", "comparisons.csv", "audit.csv", "results.json")


class RunWriter:
    """Takes a run's cells as they finish. Made before the run, it refuses a folder it can't use."""

    def __init__(self, out: Path, info: RunInfo):
        self.out = out.absolute()  # a test may change the working folder
        self._info = dataclasses.replace(
            info,
            state="running",
            started=info.started or datetime.now(UTC).isoformat(timespec="seconds"),
        )
        self._cells: list[Cell] = []
        self._began = time.monotonic()
        with _writing_to(out):
            retire(out)
            self._journal = store.Journal(out / store.FILE_NAME, self._info)
            store.replace_file(out / "index.html", html.as_html(Results([self._info])))

    def add(self, cell: Cell) -> None:
        self._cells.append(cell)
        with _writing_to(self.out):
            self._journal.add(cell)

    def finish(self, state: Literal["finished", "interrupted"] = "finished") -> Results:
        seconds = round(time.monotonic() - self._began, 3)
        results = Results(
            [dataclasses.replace(self._info, state=state, seconds=seconds)], self._cells
        )
        self._journal.close()
        write_results(self.out, results)
        write_reports(self.out, results)
        return results


def write_results(out: Path, results: Results) -> None:
    with _writing_to(out):
        store.replace_file(out / store.FILE_NAME, store.as_json(results))


def write_reports(out: Path, results: Results) -> None:
    """Write everything that is drawn from results.json."""
    summary = markdown.as_markdown(results)
    with _writing_to(out):
        store.replace_file(out / "index.html", html.as_html(results))
        store.replace_file(out / "summary.md", [summary])
        store.replace_file(out / "matrix.csv", [tables.MATRIX.as_csv(results.cells)])
        store.replace_file(out / "comparisons.csv", [tables.COMPARISONS.as_csv(results.cells)])
        if any(cell.audit for cell in results.cells):
            store.replace_file(out / "audit.csv", [tables.AUDIT.as_csv(results.cells)])
    markdown.add_to_job_summary(summary)


def retire(out: Path) -> None:
    """Move the last reports aside, so that none of them is taken for a newer run's."""
    with _writing_to(out):
        stale = [name for name in REPORTS if (out / name).is_file()]
        if not stale:
            return
        (out / store.PREVIOUS).mkdir(exist_ok=True)
        for name in REPORTS:
            try:
                (out / name).replace(out / store.PREVIOUS / name)
            except FileNotFoundError:
                (out / store.PREVIOUS / name).unlink(missing_ok=True)


@contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        reason = error.strerror
        if isinstance(error, FileExistsError):
            reason = f"{error.filename} is a file, not a folder"
        raise UsageError(
            f"cannot write reports to {out}: {reason}; choose another folder with --out"
        ) from None
