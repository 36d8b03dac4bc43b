"""`parcheck selftest`: run the bug catalogue, and print what is caught and named."""

import argparse
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table

from parcheck import catalogue
from parcheck.catalogue import score
from parcheck.catalogue.score import Score
from parcheck.errors import UsageError
from parcheck.plugin.options import OPTIONS
from parcheck.report import store
from parcheck.results import Cell, Results

_DEFAULTS = {"world": "2,4", "dtype": "fp32,bf16", "device": None, "seed": None, "out": None}
_HELP = {
    "world": "numbers of ranks, of 2, 3, 4, 6 and 8 (default 2,4); some bugs need their own",
    "dtype": "of fp32, fp16, bf16, fp64 (default fp32,bf16)",
    "out": "keep the reports, in which the faults show as failures, in this folder",
}
_WORLDS = {2, 3, 4, 6, 8}  # those over which the catalogue's shapes divide
_OPTIONS = [option for option in OPTIONS if option.name in _DEFAULTS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for option in _OPTIONS:
        keywords = option.argparse_keywords()
        keywords.update(default=_DEFAULTS[option.name], help=_HELP.get(option.name, option.help))
        parser.add_argument(f"--{option.flag}", **keywords)
    parser.add_argument("-k", metavar="EXPR", help="only the cases whose names match, as in pytest")
    parser.epilog = (
        "Exits with 0 if every fault is caught (95% in 16 bits), 90% are given the right cause, "
        "and no correct code fails; else with 1."
    )


def main(args: argparse.Namespace) -> int:
    given = {option: getattr(args, f"parcheck_{option.field}") for option in _OPTIONS}
    read = {o.name: o.read(value, f"--{o.flag}") for o, value in given.items() if value is not None}
    if not _WORLDS.issuperset(read["world"]):
        raise UsageError(
            f"bad --world {args.parcheck_world!r}: the catalogue runs on 2, 3, 4, 6 or 8"
        )
    flags = [f"--parcheck-{o.flag}={v}" for o, v in given.items() if v and o.name != "out"]
    flags += ["-k", args.k] if args.k else []
    with tempfile.TemporaryDirectory(prefix="parcheck-selftest-") as scratch:
        out = read.get("out", Path(scratch)).resolve()
        if (code := _run_catalogue([*flags, f"--parcheck-out={out}", *args.pytest_args])) > 1:
            return code
        results = store.load(out / store.FILE_NAME)
    console = Console(highlight=False, markup=False)
    kept = _print_scores(console, results)
    if "out" in read:
        console.print(f"Reports: {read['out'] / 'index.html'}", soft_wrap=True)
    return 0 if kept else 1


def _run_catalogue(flags: list[str]) -> int:
    """Half of its tests are meant to fail, so pytest is heard only if it could not run them."""
    import pytest

    folder = Path(catalogue.__file__).parent
    # None of the surrounding project's settings, conftests or caches.
    words = ["-p", "parcheck", "-p", "no:cacheprovider", "-c", os.devnull, "--noconftest"]
    words += [f"--rootdir={folder}", "-qq", "--tb=no", "-rE", "--disable-warnings"]
    words += [*flags, *(str(folder / name) for name in catalogue.FILES)]
    columns = SpinnerColumn(), "{task.description}", MofNCompleteColumn(), TimeElapsedColumn()
    # Its own descriptor: pytest points the usual ones at files.
    with os.fdopen(os.dup(2), "w") as terminal, redirect_stdout(io.StringIO()) as said:
        console = Console(file=terminal)
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with bar:
            code = int(pytest.main(words, plugins=[_Counter(bar)]))
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise UsageError("no case of the catalogue was selected")
    if code > 1:
        print(said.getvalue(), end="", file=sys.stderr)
    return code


class _Counter:
    def __init__(self, bar: Progress):
        self._bar, self._task = bar, bar.add_task("Running the bug catalogue")

    def pytest_collection_finish(self, session: Any) -> None:
        self._bar.update(self._task, total=len(session.items))

    def pytest_runtest_logfinish(self) -> None:
        self._bar.advance(self._task)


def _print_scores(console: Console, results: Results) -> bool:
    """Returns whether the promises hold."""
    scores, run = score.by_dtype(results.cells), results.runs[0]
    table = Table(box=None, pad_edge=False)
    table.add_column("dtype")
    for heading in ("caught", "named", "false alarms"):
        table.add_column(heading, justify="right")
    for each in scores:
        table.add_row(
            each.dtype,
            _share(each.caught, each.faults),
            _share(each.named, each.faults),
            f"{len(each.false_alarms)} of {len(each.twins)}",
        )
    console.print(f"The bug catalogue: {run.placement}, {run.seconds:.0f} s\n", soft_wrap=True)
    console.print(table)
    if lines := [line for each in scores for line in _shortfalls(each)]:
        console.print("", *lines, sep="\n", soft_wrap=True)
    broken = [words for each in scores for words in each.broken_promises()]
    verdict = f"Failed: {'; '.join(broken)}" if broken else "Passed"
    console.print(f"\n{verdict}", style="bold red" if broken else "bold green", soft_wrap=True)
    return not broken


def _share(part: list[Cell], whole: list[Cell]) -> str:
    return f"{len(part)} of {len(whole)} ({len(part) / len(whole):.0%})" if whole else "-"


def _shortfalls(scored: Score) -> Iterator[str]:
    def line(label: str, cell: Cell) -> str:
        return f"{label:<12}{cell.nodeid.rpartition('::')[2]}: {cell.cause or cell.status}"

    yield from (line("missed", cell) for cell in scored.faults if cell not in scored.caught)
    yield from (line("misnamed", cell) for cell in scored.caught if cell not in scored.named)
    yield from (line("false alarm", cell) for cell in scored.false_alarms)
