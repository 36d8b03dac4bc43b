"""Results as flat tables, and those as CSV."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter, call
from typing import Any

from parcheck.report.text import printable
from parcheck.results import Cell

_TEST_COLUMNS: dict[str, type] = {
    "nodeid": str,
    "test": str,
    "world": int,
    "mesh": str,
    "dtype": str,
    "device": str,
    "backend": str,
    "seed": int,
}
_test_values = attrgetter(*_TEST_COLUMNS)
_measures = attrgetter("error", "noise", "limit", "used", "detects", "rtol", "atol")


@dataclass
class Table:
    """A flat table, whose rows start with the columns that name a test and go on with its own."""

    own_columns: dict[str, type]
    own_values: Callable[[Cell], Iterator[tuple[Any, ...]]]

    @property
    def columns(self) -> dict[str, type]:
        return _TEST_COLUMNS | self.own_columns

    def rows(self, cells: Sequence[Cell]) -> Iterator[tuple[Any, ...]]:
        for cell in cells:
            test = _test_values(cell)
            for values in self.own_values(cell):
                yield test + values

    def as_csv(self, cells: Sequence[Cell]) -> Iterator[str]:
        # Most fields repeat. Spelling each once takes half the time that the csv module does.
        spell: dict[type, Callable[[Any], str]] = {
            str: cache(_text_field),
            int: cache(lambda number: "" if number is None else str(number)),
            float: str,
            bool: str,
        }
        spell_test = [spell[kind] for kind in _TEST_COLUMNS.values()]
        spell_own = [spell[kind] for kind in self.own_columns.values()]
        lines = [",".join(self.columns)]
        for cell in cells:
            test = ",".join(map(call, spell_test, _test_values(cell)))
            lines += [f"{test},{','.join(map(call, spell_own, v))}" for v in self.own_values(cell)]
        content = "\n".join(lines) + "\n"
        # Excel needs the mark to read UTF-8; without cause for it, it only trips other readers.
        yield content if content.isascii() else "\ufeff" + content


def _text_field(text: str) -> str:
    """Text that no spreadsheet will split, or run as a formula."""
    text = printable(text)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        text = "'" + text
    return '"{}"'.format(text.replace('"', '""')) if set(text) & set(',;"\n\t') else text


def _outcome(cell: Cell) -> Iterator[tuple[Any, ...]]:
    yield cell.status, cell.cause, round(cell.seconds, 4), cell.line, cell.run + 1


def _comparisons(cell: Cell) -> Iterator[tuple[Any, ...]]:
    for comparison in cell.comparisons:
        yield (
            comparison.check,
            comparison.step,
            comparison.name,
            comparison.kind,
            str(comparison.shape),
            comparison.dtype,
            comparison.layout,
            comparison.verdict,
            *_measures(comparison),
            comparison.tolerance,
            comparison.golden,
            comparison.cause,
            comparison.statistic,
            comparison.truth,
            comparison.note,
            comparison.expected,
            cell.run + 1,
        )


def _faults(cell: Cell) -> Iterator[tuple[Any, ...]]:
    if cell.audit:
        sampled = len(cell.audit.faults), cell.audit.possible
        for fault in cell.audit.faults:
            yield fault.kind, fault.collective, fault.phase, fault.line, fault.outcome, *sampled


MATRIX = Table({"status": str, "cause": str, "seconds": float, "line": str, "run": int}, _outcome)
COMPARISONS = Table(
    {"check": int, "step": int}
    | dict.fromkeys(["name", "kind", "shape", "tensor_dtype", "layout", "verdict"], str)
    | dict.fromkeys(["error", "noise", "limit", "used", "detects", "rtol", "atol"], float)
    | dict.fromkeys(["tolerance", "golden", "cause", "statistic", "truth", "note"], str)
    | {"expected": bool, "run": int},
    _comparisons,
)
AUDIT = Table(
    dict.fromkeys(["fault", "collective", "phase", "line", "outcome"], str)
    | {"sampled": int, "possible": int},
    _faults,
)
