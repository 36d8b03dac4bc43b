"""index.html: one file that needs no network. Its sources are in page/.

The summary and the matrix are plain HTML. Each cell's details are a line of JSON, which the page
parses only when that cell is opened: a large report opens as fast as the browser can read it.
"""

import json
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from operator import attrgetter
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from parcheck import __version__
from parcheck.codec import encode
from parcheck.report import account, holders, overview, text, trends
from parcheck.report.matrix import lay_out
from parcheck.results import Cell, Comparison, Evidence, Results

_SCRIPTS = ("draw", "charts", "curves", "heat-map", "ranks", "details", "filters", "matrix")
_ROWS_AT_FIRST = 400  # laying out rows is what takes a browser time; the others start hidden
_description = attrgetter(
    "kind", "dtype", "layout", "verdict", "tolerance", "golden", "cause", "truth", "expected"
)
_MEASURES = " ".join(["%.3g"] * 7)
_to_json = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def as_html(results: Results) -> Iterator[str]:
    cells = results.cells
    matrix = lay_out(cells)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    page = environment.get_template("page.html").render(
        results=results,
        verdict=overview.verdict(results),
        counts=Counter(map(overview.outcome, cells)),
        matrix=matrix,
        marks=_Marks(cells),
        trends={"world": trends.by_world(matrix), "step": trends.by_step(cells)},
        rows_at_first=_ROWS_AT_FIRST,
        account=account,
        holders=holders,
        overview=overview,
        text=text,
        version=__version__,
        style=Markup(_source("page.css") + _source("script.css")),
        script=Markup("\n".join(_source(f"{name}.js") for name in _SCRIPTS)),
        records=Markup("<!--records-->"),
    )
    before, _, after = page.partition("<!--records-->")  # users' text has no "<" left in it
    yield before
    yield from (_to_json(record).replace("<", "\\u003c") + "\n" for record in _records(cells))
    yield after


def _source(name: str) -> str:
    return (resources.files("parcheck.report") / "page" / name).read_text(encoding="utf-8")


class _Marks:
    """How the page refers to a cell: its line among the records, its address, and its figure."""

    def __init__(self, cells: list[Cell]):
        self._lines = {id(cell): line for line, cell in enumerate(cells)}
        self._links = []
        seen = Counter[str]()
        for cell in cells:
            seen[cell.nodeid] += 1
            address = quote(text.printable(cell.nodeid), safe="/:[]=")
            repeat = f"@{seen[cell.nodeid]}" if seen[cell.nodeid] > 1 else ""
            self._links.append(f"#{address}{repeat}")

    def line(self, cell: Cell) -> int:
        return self._lines[id(cell)]

    def link(self, cell: Cell) -> str:
        return self._links[self.line(cell)]

    def figure(self, cell: Cell) -> tuple[str, int]:
        """The words in a cell, and the length of its bar in percent."""
        measured = filter(overview.is_measured, overview.counted(cell))
        used = max((each.used for each in measured), key=overview.severity, default=None)
        if used is not None and cell.status == "pass":
            return text.share(used), round(100 * min(1, overview.severity(used)))
        if used is not None and cell.status == "fail" and overview.severity(used) > 1:
            return text.share(used).replace("x", "\N{MULTIPLICATION SIGN}"), 0
        return self.word(overview.outcome(cell)), 0

    def word(self, outcome: str) -> str:
        return "cannot tell" if outcome == "untold" else outcome


def _records(cells: list[Cell]) -> Iterator[Any]:
    """A record a cell, and last the descriptions of tensors, which many comparisons share."""
    tensors: dict[tuple[Any, ...], int] = {}

    def compact(c: Comparison) -> list[Any]:
        words = overview.tensor_name(c), overview.statistic_name(c), overview.doubt(c)
        tensor = (str(c.shape), overview.is_measured(c), *words, *_description(c))
        measures = _MEASURES % (c.error, c.noise, c.limit, c.used, c.detects, c.rtol, c.atol)
        record = [tensors.setdefault(tensor, len(tensors)), c.check, c.step, measures]
        return [*record, _evidence(c.evidence)] if c.evidence else record

    for cell in cells:
        yield {
            "nodeid": text.printable(cell.nodeid),
            "status": overview.outcome(cell),
            "cause": cell.cause,
            "line": text.printable(cell.line),
            "world": cell.world,
            "dtype": text.short_dtype(cell.dtype),
            "run": cell.run,
            "facts": _facts(cell),
            "message": text.printable(_message(cell)),
            "rerun": text.printable(cell.rerun),
            "warnings": cell.warnings,
            "explored": list(map(text.printable, cell.explored)),
            "exploration": cell.exploration and encode(cell.exploration),
            "curves": [encode(curve) for curve in cell.account.curves] if cell.account else [],
            "ranks": [encode(rank) for rank in cell.ranks],
            "audit": cell.audit and encode(cell.audit),
            "comparisons": [compact(comparison) for comparison in cell.comparisons],
        }
    yield list(tensors)


def _message(cell: Cell) -> str:
    if cell.account:
        return account.message(cell)
    return cell.message or (overview.why_weak(cell) if cell.status == "weak" else "")


def _facts(cell: Cell) -> list[str]:
    took = f"{cell.seconds:.2f} s"
    if cell.world is None:
        return [took]
    where = " on ".join(filter(None, [cell.backend, cell.device]))
    facts = [f"world {cell.world}", cell.mesh, cell.dtype, where, f"seed {cell.seed}", took]
    return list(filter(None, facts))


def _evidence(evidence: Evidence) -> dict[str, Any]:
    record = encode(evidence)
    if evidence.heat_map:
        rows = evidence.heat_map.cells
        record["heat_map"]["cells"] = [" ".join(f"{value:.3g}" for value in row) for row in rows]
    if evidence.dump:
        record["dump"] = text.lines_that_load(evidence.dump)
    return record
