"""Cells laid out as tests by world and dtype."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from parcheck.report.overview import name_runs
from parcheck.report.text import dtype_order
from parcheck.results import Cell, Results


class Column(NamedTuple):
    world: int | None  # None holds the ordinary tests
    dtype: str


@dataclass
class Row:
    file: str
    name: str
    variant: str = ""  # what tells it from the test's other rows: "cuda", "dp=2,tp=2"
    cells: dict[Column, list[Cell]] = field(default_factory=lambda: defaultdict(list))

    def remark(self, results: Results) -> str:
        """What follows the name: the variant, and in merged results the runs."""
        return ", ".join(filter(None, [self.variant, name_runs(self.all_cells(), results)]))

    def label(self, results: Results) -> str:
        return f"{self.name} ({remark})" if (remark := self.remark(results)) else self.name

    def all_cells(self) -> list[Cell]:
        return [cell for cells in self.cells.values() for cell in cells]


@dataclass
class Matrix:
    columns: list[Column]
    rows: list[Row]  # a file's rows are together

    def worlds(self) -> dict[int | None, list[Column]]:
        groups = defaultdict(list)
        for column in self.columns:
            groups[column.world].append(column)
        return dict(groups)


def column_of(cell: Cell) -> Column:
    return Column(cell.world, "" if cell.world is None else cell.dtype)


def lay_out(cells: Sequence[Cell]) -> Matrix:
    by_file: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        file, _, name = ("scripts", "", cell.test) if cell.account else cell.test.partition("::")
        by_file[file][name or "(whole file)"].append(cell)
    name_device = len({cell.device for cell in cells} - {""}) > 1
    rows: list[Row] = []
    for file, tests in sorted(by_file.items()):
        for name, siblings in tests.items():
            traits = _telling_traits(siblings, name_device)
            variants: dict[tuple[str, ...], Row] = {}
            for cell in siblings:
                key = tuple(trait(cell) for trait in traits)
                if key not in variants:
                    named = (trait(cell) for trait in traits if trait is not _run)
                    variants[key] = Row(file, name, ", ".join(filter(None, named)))
                variants[key].cells[column_of(cell)].append(cell)
            rows += variants.values()
    columns = sorted(
        {column_of(cell) for cell in cells},
        key=lambda column: (column.world is None, column.world, dtype_order(column.dtype)),
    )
    return Matrix(columns, rows)


def fold(matrix: Matrix, most_rows: int) -> Matrix:
    """The matrix in few rows: join a function's parameters, and if that is too little, files.

    Rows that need attention stay apart as long as they fit.
    """
    rows = matrix.rows
    for join, spare in [(_function, True), (_file, True), (_function, False), (_file, False)]:
        if len(rows) > most_rows:
            rows = _join(matrix.rows, join, spare)
    return Matrix(matrix.columns, rows)


def _telling_traits(cells: list[Cell], name_device: bool) -> list[Callable[[Cell], str]]:
    """What it takes to give each of one test's cells a place of its own."""
    traits: list[Callable[[Cell], str]] = [lambda cell: cell.device] if name_device else []
    candidates: list[Callable[[Cell], str]] = [
        lambda cell: cell.mesh,
        lambda cell: cell.backend,
        lambda cell: f"seed {cell.seed}",
        _run,
    ]

    def places(chosen: list[Callable[[Cell], str]]) -> int:
        return len({(column_of(cell), *(trait(cell) for trait in chosen)) for cell in cells})

    taken = places(traits)
    for candidate in candidates:
        if taken < len(cells) and (more := places([*traits, candidate])) > taken:
            traits.append(candidate)
            taken = more
    return traits


def _run(cell: Cell) -> str:
    """Keeps rows apart without being part of their variant: every merged row names its runs."""
    return str(cell.run)


def _function(row: Row) -> str:
    return row.name.partition("[")[0]


def _file(row: Row) -> str:
    return ""


def _join(rows: list[Row], group_of: Callable[[Row], str], spare: bool) -> list[Row]:
    groups: dict[tuple[str, str | int], list[Row]] = defaultdict(list)
    for index, row in enumerate(rows):
        apart = spare and any(cell.status in ("fail", "error", "weak") for cell in row.all_cells())
        groups[row.file, index if apart else group_of(row)].append(row)
    rows_in = Counter(row.file for row in rows)
    joined = []
    for first, *others in groups.values():
        if not others:
            joined.append(first)
            continue
        name = group_of(first) or ("the rest" if rows_in[first.file] > len(others) + 1 else "all")
        joined.append(Row(first.file, name, f"{len(others) + 1:,} cases"))
        for row in (first, *others):
            for column, cells in row.cells.items():
                joined[-1].cells[column] += cells
    return sorted(joined, key=lambda row: (row.file, row.name == "the rest"))
