"""A run in the terminal: progress while it goes, and the matrix when it ends."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from rich import progress
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from parcheck.report import overview
from parcheck.report.matrix import Column, Matrix, Row, fold, lay_out
from parcheck.report.text import (
    duration,
    lines_that_load,
    one_line,
    plural,
    printable,
    share,
    short_dtype,
)
from parcheck.results import Cell, Results

Item = TypeVar("Item")

# A word where there is room, else a sign. Neither needs its colour.
_LOOKS = {
    "pass": ("pass", "✓", "green"),
    "weak": ("weak", "w", "bold yellow"),
    "fail": ("FAIL", "F", "bold red"),
    "error": ("ERR", "E", "bold red"),
    "xfail": ("xfl", "x", "dim"),
    "skip": ("skip", "s", "dim"),
}
_TONES = {"good": "bold green", "doubtful": "bold yellow", "bad": "bold red"}
_MOST_ROWS = 60
_LEAST_NAME_WIDTH = 34
_LOG_EVERY = 10.0  # seconds between lines of progress where there is no terminal to redraw


class Progress:
    """A bar on a terminal, and a line now and then in a log. Failures show as they happen."""

    def __init__(self, console: Console, total: int):
        self._console = console
        self._total = total
        self._counts = Counter[str]()
        self._logged = time.monotonic()
        self._live = console.is_terminal and not console.is_dumb_terminal
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total or None)

    def start(self) -> None:
        if self._live:
            self._bar.start()

    def advance(self, cell: Cell) -> None:
        self._counts[cell.status] += 1
        if cell.status in overview.BROKEN:
            word, _, style = _LOOKS[cell.status]
            cause = f"  {one_line(cell.cause)}" if cell.cause else ""
            line = Text.assemble((word, style), f" {one_line(cell.nodeid)}", (cause, "red"))
            _print(self._console, line)
        tally = overview.tally(self._counts)
        self._bar.update(self._task, advance=1, description=tally)
        if not self._live and time.monotonic() - self._logged >= _LOG_EVERY:
            self._logged = time.monotonic()
            self._console.print(Text(f"[{self._counts.total()}/{self._total}] {tally}"))

    def stop(self) -> None:
        if self._live:
            self._bar.stop()


def print_summary(console: Console, results: Results) -> None:
    """The matrix, then what needs attention, and last, where the eye rests, the verdict."""
    cells = results.cells
    matrix = fold(lay_out([cell for cell in cells if cell.world is not None]), _MOST_ROWS)
    if matrix.rows:
        console.print()
        for line in _Grid(matrix, results, console).lines():
            line.rstrip()
            _print(console, line)
    _print_skips(console, cells)
    _print_failures(console, results)
    _print_dumps(console, cells)
    _print_weak(console, cells)
    _print_notes(console, "Warnings", overview.by_warning(cells), "yellow")
    _print_notes(console, "Taken on trust", overview.by_trust(cells), "dim")
    _print_audit(console, cells)
    _print_explored(console, cells)
    _print_runs(console, results)
    verdict = overview.verdict(results)
    seconds = sum(run.seconds for run in results.runs)
    took = f" in {duration(seconds)}" if seconds else ""
    console.print()
    if verdict.caveat:
        _print(console, Text(verdict.caveat, "yellow"))
    _print(
        console, Text.assemble((verdict.title, _TONES[verdict.tone]), f": {verdict.counts}{took}")
    )


def print_heading(console: Console, title: str, style: str = "bold") -> None:
    console.print()
    _print(console, Text(title, style))


def print_name(console: Console, name: str, note: str = "", indent: int = 4) -> None:
    """A node id or a path, unbroken so that it can be copied."""
    line = Text.assemble(" " * indent + one_line(name), (note and f"  {one_line(note)}", "dim"))
    _print(console, line)


def first_few(console: Console, items: Sequence[Item], most: int, indent: int) -> Iterator[Item]:
    """The first items, after which the rest are counted."""
    yield from items[:most]
    if len(items) > most:
        _print(console, Text(f"{' ' * indent}and {len(items) - most:,} more", "dim"))


def print_prose(console: Console, text: str, indent: int, style: str = "") -> None:
    for line in Text(text, style).wrap(console, max(20, console.width - indent)):
        line.rstrip()
        _print(console, Text(" " * indent) + line)


def print_labelled(console: Console, label: str, text: str) -> None:
    for line in Text(text).wrap(console, max(20, console.width - 12)):
        line.rstrip()
        _print(console, Text(f"  {label:<10}") + line)
        label = ""


def print_verbatim(console: Console, text: str) -> None:
    for line in text.splitlines():
        _print(console, Text(printable(line)))


def _print(console: Console, line: Text) -> None:
    """One line, whole, in characters that the terminal has."""
    line.plain = line.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(line, soft_wrap=True)


def _print_skips(console: Console, cells: list[Cell]) -> None:
    reasons = Counter(overview.headline(cell) for cell in cells if cell.status == "skip")
    if reasons:
        print_heading(console, "Skipped")
    for reason, count in first_few(console, reasons.most_common(), 5, indent=2):
        print_prose(console, f"{plural(count, 'test')}: {reason or 'no reason given'}", 2, "dim")


def _print_failures(console: Console, results: Results) -> None:
    if causes := overview.by_cause(results.cells):
        print_heading(console, "Failures by cause")
    for cause, failed in causes.items():
        count = f"  {plural(len(failed), 'test')}"
        _print(console, Text.assemble((f"  {one_line(cause)}", "bold red"), count))
        for siblings in first_few(console, list(overview.by_test(failed).values()), 5, indent=4):
            notes = [_and_others(siblings), overview.name_runs(siblings, results)]
            print_name(console, siblings[0].nodeid, ", in ".join(filter(None, notes)))
            print_prose(console, overview.what_and_why(siblings[0]), 6, "dim")
            if siblings[0].line:
                print_name(console, f"at {siblings[0].line}", indent=6)


def _print_dumps(console: Console, cells: list[Cell]) -> None:
    evidence = (c.evidence for cell in cells for c in overview.counted(cell) if c.evidence)
    if dumps := [one.dump for one in evidence if one.dump]:
        print_heading(console, f"{plural(len(dumps), 'dump')}; to load the first:")
        for line in lines_that_load(dumps[0]).splitlines():
            print_name(console, line, indent=0)


def _print_weak(console: Console, cells: list[Cell]) -> None:
    if weak := [cell for cell in cells if cell.status == "weak"]:
        print_heading(console, f"Weak: {overview.WEAK_MEANS}")
    for siblings in first_few(console, list(overview.by_test(weak).values()), 10, indent=2):
        print_name(console, siblings[0].nodeid, _and_others(siblings), indent=2)
        print_prose(console, overview.why_weak(siblings[0]), 4, "dim")


def _print_notes(console: Console, title: str, notes: dict[str, list[Cell]], style: str) -> None:
    if notes:
        print_heading(console, title)
    for note, cells in first_few(console, list(notes.items()), 5, indent=2):
        print_prose(console, one_line(note.partition("\n")[0]), 2, style)
        print_name(console, cells[0].nodeid, _and_others(cells))


def _print_explored(console: Console, cells: list[Cell]) -> None:
    if explored := overview.explored(cells):
        print_heading(console, "Explored")
    for cell in first_few(console, explored, 20, indent=2):
        print_name(console, cell.nodeid, indent=2)
        for line in cell.explored:
            print_prose(console, one_line(line), 4, "dim")


def _print_audit(console: Console, cells: list[Cell]) -> None:
    if sample := overview.audit_sample(cells):
        print_heading(console, "Audit")
        print_prose(console, sample, 2)
    by_line = groupby(overview.survivors(cells), key=lambda survivor: survivor.fault.line)
    sites = [(line, list(survivors)) for line, survivors in by_line]
    for line, survivors in first_few(console, sites, 40, indent=2):
        print_name(console, line, indent=2)
        for survivor in survivors:
            what = one_line(overview.describe_fault(survivor.fault))
            _print(console, Text.assemble(("    survived", "bold red"), f"  {what}"))
            print_name(console, survivor.cells[0].nodeid, _and_others(survivor.cells), indent=6)


def _print_runs(console: Console, results: Results) -> None:
    if len(results.runs) < 2:
        return
    print_heading(console, "Runs")
    for number, (run, verdict) in enumerate(overview.by_run(results), 1):
        title = (verdict.title, _TONES[verdict.tone])
        _print(console, Text.assemble(f"  run {number}  ", title, f": {verdict.counts}"))
        print_prose(console, one_line(overview.describe_run(run)), 4, "dim")


def _and_others(cells: list[Cell]) -> str:
    return f"and {len(cells) - 1:,} more" if len(cells) > 1 else ""


class _Grid:
    """The matrix as lines. Drawn by hand, since a rich table can't span a file's name over it."""

    def __init__(self, matrix: Matrix, results: Results, console: Console):
        self._matrix = matrix
        self._results = results
        self._worlds = matrix.worlds()
        self._cells = [cell for row in matrix.rows for cell in row.all_cells()]
        self._used_heading = "used" if any(cell.comparisons for cell in self._cells) else ""
        self._plain = console.options.ascii_only
        longest = max(cell_len(one_line(row.label(results))) for row in matrix.rows) + 2
        self._words = True
        if console.width - len(self._header()[0]) < min(longest, _LEAST_NAME_WIDTH):
            self._words = False
        self._name_width = max(min(longest, console.width - len(self._header()[0])), 16)

    def lines(self) -> Iterator[Text]:
        for line in self._header():
            yield Text(" " * self._name_width + line, "bold")
        for file, rows in groupby(self._matrix.rows, key=lambda row: row.file):
            yield Text(one_line(file), "cyan")
            for row in rows:
                yield from self._row(row)
        yield from (Text(line, "dim") for line in self._legend())

    def _header(self) -> list[str]:
        if not self._words:
            worlds = [self._group(world, f"w{world}") for world in self._worlds]
            return ["".join(worlds) + self._used_heading.rjust(8)]
        worlds = [self._group(world, f"world {world}") for world in self._worlds]
        dtypes = [
            self._group(world, " ".join(self._pad(short_dtype(c.dtype), c) for c in columns))
            for world, columns in self._worlds.items()
        ]
        return ["".join(worlds) + " " * 8, "".join(dtypes) + self._used_heading.rjust(8)]

    def _row(self, row: Row) -> Iterator[Text]:
        *above, name = _break_name(one_line(row.label(self._results)), self._name_width - 2)
        yield from (Text(f"  {part}") for part in above)
        line = Text(f"  {name}")
        line.align("left", self._name_width)
        for world, columns in self._worlds.items():
            marks = Text(" ").join(self._mark(row, column) for column in columns)
            marks.align("left", self._width(world))
            line += Text("  ") + marks
        yield line.append(f"{share(overview.most_used(row.all_cells())):>8}")

    def _mark(self, row: Row, column: Column) -> Text:
        if column not in row.cells:
            return Text(self._pad("-", column), "dim")
        status = overview.worst_status(row.cells[column])
        word, _, style = _LOOKS[status]
        return Text(self._pad(word if self._words else self._sign(status), column), style)

    def _sign(self, status: str) -> str:
        return "." if status == "pass" and self._plain else _LOOKS[status][1]

    def _pad(self, text: str, column: Column) -> str:
        return one_line(text).ljust(max(4, len(short_dtype(column.dtype))) if self._words else 1)

    def _width(self, world: int | None) -> int:
        marks = " ".join(self._pad("", column) for column in self._worlds[world])
        return max(len(marks), len(f"world {world}" if self._words else f"w{world}"))

    def _group(self, world: int | None, text: str) -> str:
        return "  " + text.ljust(self._width(world))

    def _legend(self) -> Iterator[str]:
        present = {cell.status for cell in self._cells}
        if not self._words:
            orders: dict[str, list[str]] = {}
            for world, columns in self._worlds.items():
                dtypes = one_line(" ".join(short_dtype(column.dtype) for column in columns))
                orders.setdefault(dtypes, []).append(f"w{world}")
            for dtypes, worlds in orders.items():
                yield f"under {'each world' if len(orders) == 1 else ', '.join(worlds)}: {dtypes}"
            yield "  ".join(f"{self._sign(name)} {name}" for name in _LOOKS if name in present)
        elif "xfail" in present:
            yield "xfl: an expected failure"
        if self._used_heading:
            yield "used: the largest error in the row, as a share of its limit"


def _break_name(name: str, width: int) -> list[str]:
    """A test's name in lines: broken before its parameters if that is enough, else at words."""
    function, bracket, parameters = name.partition("[")
    if cell_len(name) > width >= max(cell_len(function), cell_len(parameters) + 3):
        return [function, f"  {bracket}{parameters}"]
    lines = [""]
    for word in re.split(r"(?<=[_-])|(?= \(|\[)", name):
        for piece in chop_cells(word, width - 2):
            if cell_len(lines[-1] + piece) > width:
                lines.append(f"  {piece.lstrip()}")
            else:
                lines[-1] += piece
    return lines
