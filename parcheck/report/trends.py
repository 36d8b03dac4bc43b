"""How the passing tests' errors move with the world size and with the training step.

A line has the same tests at each of its points. Otherwise a test that runs only on eight ranks
would look like an error that grows with the world.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from parcheck.report import overview
from parcheck.report.matrix import Matrix
from parcheck.report.text import dtype_order, plural, share, short_dtype
from parcheck.results import Cell, Comparison

Curve = dict[int, float]  # one test's largest share of a limit, by world or by step
Series = dict[str, Any]  # as page/charts.js draws it


def by_world(matrix: Matrix) -> list[Series]:
    curves: dict[tuple[str, int], Curve] = defaultdict(dict)
    for test, row in enumerate(matrix.rows):
        for cell in row.all_cells():
            if cell.world is not None and (shares := [one.used for one in _passing(cell)]):
                curves[cell.dtype, test][cell.world] = max(shares)
    return _lines(curves)


def by_step(cells: Iterable[Cell]) -> list[Series]:
    curves: dict[tuple[str, int], Curve] = defaultdict(dict)
    for test, cell in enumerate(cells):
        for one in _passing(cell):
            if one.step is not None:
                curve = curves[cell.dtype, test]
                curve[one.step] = max(one.used, curve.get(one.step, 0.0))
    return _lines(curves)


def _passing(cell: Cell) -> list[Comparison]:
    if cell.status not in overview.PASSING:
        return []
    return [comparison for comparison in overview.counted(cell) if comparison.used <= 1]


def _lines(curves: dict[tuple[str, int], Curve]) -> list[Series]:
    by_dtype = defaultdict(list)
    for (dtype, _), curve in curves.items():
        if len(curve) > 1:
            by_dtype[dtype].append(curve)
    return [_line(dtype, by_dtype[dtype]) for dtype in sorted(by_dtype, key=dtype_order)]


def _line(dtype: str, curves: list[Curve]) -> Series:
    """Over the worlds or steps of one of the tests: those that give the line the most data."""

    def covering(xs: tuple[int, ...]) -> list[Curve]:
        return [curve for curve in curves if all(x in curve for x in xs)]

    choices = sorted({tuple(sorted(curve)) for curve in curves})
    xs = max(choices, key=lambda xs: (len(xs) * len(covering(xs)), len(xs)))
    shared = covering(xs)
    points = []
    for x in xs:
        shares = [curve[x] for curve in shared]
        points.append([x, round(max(shares), 4), f"median {share(statistics.median(shares))}"])
    return {"name": short_dtype(dtype), "note": plural(len(shared), "test"), "points": points}
