"""summary.md: the verdict and what needs attention, short enough for a CI job's page."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

from parcheck.report import account, overview
from parcheck.report.matrix import Column, Row, fold, lay_out
from parcheck.report.text import one_line, share, short_dtype
from parcheck.results import Cell, Results

_MOST_ROWS, _MOST_SCRIPTS = 60, 8
_MOST_CHARACTERS = 300  # of any one text. With the rows, this keeps far below GitHub's 1 MiB.
_SIGNS = {"good": "✅", "doubtful": "⚠️", "bad": "❌"}
_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def as_markdown(results: Results) -> str:
    verdict = overview.verdict(results)
    cells = results.cells
    blocks = [
        f"## {_SIGNS[verdict.tone]} parcheck: {verdict.title}",
        verdict.counts,
        verdict.caveat and f"> {verdict.caveat}",
        *_runs(results),
        *_scripts(cells),
        *_failures(results),
        *_audit(cells),
        *_explored(cells),
        *_doubts(cells),
        *_margins(cells),
        *_matrix(results),
        *(
            "<sub>" + " · ".join(f"{name}: {_prose(fact)}" for name, fact in facts) + "</sub>"
            for facts in (overview.run_facts(run).items() for run in results.runs[:_MOST_ROWS])
        ),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def add_to_job_summary(markdown: str) -> None:
    """Append to GitHub's page for the job, if this is one. A fault there changes no verdict."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(f"\n{markdown}")
        except OSError as error:
            print(f"parcheck: cannot write GITHUB_STEP_SUMMARY: {error}", file=sys.stderr)


def _clip(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def _prose(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _clip(text)).translate(_ENTITIES)


def _code(text: str) -> str:
    """A code span where every renderer would keep it whole in a table, else escaped text."""
    clipped = _clip(text)
    return f"`{clipped}`" if re.fullmatch(r"[^`|<\\]+", clipped) else _prose(text)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    lines = [headings, ["---"] * len(headings), *rows[:_MOST_ROWS]]
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if len(rows) > _MOST_ROWS:
        yield f"And {len(rows) - _MOST_ROWS:,} more, which are in index.html."


def _examples(cells: list[Cell]) -> str:
    more = f" and {len(cells) - 1:,} more" if len(cells) > 1 else ""
    return _code(cells[0].nodeid) + more


def _runs(results: Results) -> Iterator[str]:
    rows = [
        [
            str(number),
            f"{_SIGNS[verdict.tone]} {verdict.title}: {verdict.counts}",
            _prose(overview.describe_run(run)),
        ]
        for number, (run, verdict) in enumerate(overview.by_run(results), 1)
    ]
    if len(rows) > 1:
        yield from _table(["run", "verdict", "what ran"], rows)


def _scripts(cells: list[Cell]) -> Iterator[str]:
    accounts = [(cell, cell.account) for cell in overview.scripts(cells) if cell.account]
    for cell, own in accounts[:_MOST_SCRIPTS]:
        yield f"### {_code(cell.nodeid)}\n\n{_prose(account.headline(own))}"
        yield _prose(overview.headline(cell))
        lines = account.lines(cell, own)[:_MOST_ROWS]
        yield "\n".join(f"- **{label}**: {_prose(words)}" for label, words in lines)


def _failures(results: Results) -> Iterator[str]:
    def row(cause: str, failed: list[Cell]) -> list[str]:
        tests = filter(None, [_examples(failed), overview.name_runs(failed, results)])
        line = failed[0].line and f" (at {_code(failed[0].line)})"
        return [_code(cause), ", in ".join(tests), _prose(overview.what_and_why(failed[0])) + line]

    judged = (cell for cell in results.cells if not cell.account or cell.status == "fail")
    # Every cause's first test comes before any cause's second, so that no cause is cut off.
    ranked = [
        (place, order, row(cause, failed))
        for order, (cause, group) in enumerate(overview.by_cause(judged).items())
        for place, failed in enumerate(overview.by_test(group).values())
    ]
    ranked.sort()
    ranked[:_MOST_ROWS] = sorted(ranked[:_MOST_ROWS], key=lambda entry: entry[1])
    if ranked:
        yield "### Failures by cause"
        yield from _table(["cause", "test", "what happened"], [row for *_, row in ranked])


def _audit(cells: list[Cell]) -> Iterator[str]:
    if sample := overview.audit_sample(cells):
        yield f"### Audit\n\n{sample}"
    rows = [
        [_prose(overview.describe_fault(one.fault)), _code(one.fault.line), _examples(one.cells)]
        for one in overview.survivors(cells)
    ]
    if rows:
        yield from _table(["fault that survived", "line", "test"], rows)


def _explored(cells: list[Cell]) -> Iterator[str]:
    rows = [
        [_prose(". ".join(cell.explored)), _examples([cell])] for cell in overview.explored(cells)
    ]
    if rows:
        yield from _table(["variations", "test"], rows)


def _doubts(cells: list[Cell]) -> Iterator[str]:
    weak = overview.by_test(cell for cell in cells if cell.status == "weak").values()
    rows = [[f"**weak**: {_prose(overview.why_weak(one[0]))}", _examples(one)] for one in weak]
    rows += [[_prose(words), _examples(one)] for words, one in overview.by_warning(cells).items()]
    trusted = overview.by_trust(cells).items()
    rows += [[f"on trust: {_prose(words)}", _examples(one)] for words, one in trusted]
    if rows:
        yield "### Tests that could miss a bug"
        yield from _table(["why", "test"], rows)


def _margins(cells: list[Cell]) -> Iterator[str]:
    rows = [
        [
            share(comparison.used),
            _prose(overview.statistic_name(comparison)),
            _prose(overview.tensor_name(comparison)),
            _code(cell.nodeid),
        ]
        for cell, comparison in overview.closest_to_limit(cells, 3)
    ]
    if rows:
        yield "### Closest to the limit"
        yield from _table(["used", "by", "tensor", "test"], rows)


def _matrix(results: Results) -> Iterator[str]:
    matrix = fold(lay_out([cell for cell in results.cells if cell.world is not None]), _MOST_ROWS)
    if not matrix.rows:
        return
    headings = [_prose(f"w{world} {short_dtype(dtype)}") for world, dtype in matrix.columns]
    rows = [
        [_code(f"{row.file}::{row.label(results)}")]
        + [_mark(row, column) for column in matrix.columns]
        for row in matrix.rows
    ]
    yield "<details><summary>Matrix: the largest error as a share of its limit</summary>"
    yield from _table(["test", *headings], rows)
    yield "</details>"


def _mark(row: Row, column: Column) -> str:
    if column not in row.cells:
        return ""
    status = overview.worst_status(row.cells[column])
    if status == "pass":
        return f"✓&nbsp;{share(overview.most_used(row.cells[column]))}".removesuffix("&nbsp;")
    return f"**{status}**" if status in (*overview.BROKEN, "weak") else status
