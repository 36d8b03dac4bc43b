"""Results as pandas DataFrames."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from parcheck.report import merge, overview, tables
from parcheck.results import Results


class Frames(NamedTuple):
    matrix: pd.DataFrame
    """A row a test, with the columns of matrix.csv."""
    comparisons: pd.DataFrame
    """A row a tensor, with the columns of comparisons.csv."""


def load_results(path: str | os.PathLike[str] = "reports") -> Frames:
    """Read a results.json, or a folder with one, as `(matrix, comparisons)`.

    Warns if the run did not finish, and raises `UsageError` if the file cannot be used.
    """
    results = merge.load_all([Path(path)])
    if caveat := overview.verdict(results).caveat:
        warnings.warn(f"{path}: {caveat}", stacklevel=2)
    return Frames(_frame(tables.MATRIX, results), _frame(tables.COMPARISONS, results))


def _frame(table: tables.Table, results: Results) -> pd.DataFrame:
    frame = pd.DataFrame(list(table.rows(results.cells)), columns=list(table.columns))
    typed = {name: kind.__name__ for name, kind in table.columns.items() if kind in (float, bool)}
    may_be_empty = {name: "Int64" for name in ("world", "step") if name in table.columns}
    return frame.astype(typed | may_be_empty)
