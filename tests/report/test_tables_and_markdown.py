import csv
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from sample_results import (
    HOSTILE,
    cell,
    comparison,
    doubtful,
    everything,
    hostile,
    merged,
    mismatch,
    run_info,
)

from parcheck import load_results
from parcheck.report import tables
from parcheck.report.markdown import as_markdown
from parcheck.results import Results


def test_matrix_csv_has_its_fixed_columns_and_a_row_a_test(stored):
    lines = (stored(everything()) / "matrix.csv").read_text().splitlines()
    assert lines[0] == (
        "nodeid,test,world,mesh,dtype,device,backend,seed,status,cause,seconds,line,run"
    )
    assert len(lines) == 17
    assert lines[7] == (
        "test_tp.py::test_norm[world2-float32],test_tp.py::test_norm,"
        "2,,float32,cpu,gloo,0,fail,missing-reduction,0.25,,1"
    )


def test_every_column_is_documented():
    page = (Path(__file__).parents[2] / "docs/guides/reports.md").read_text()
    documented = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", page, re.M))))
    for table in (tables.MATRIX, tables.COMPARISONS, tables.AUDIT):
        assert set(table.columns) <= documented


def test_pandas_reads_the_numbers_as_they_were(stored):
    odd = comparison(error=math.nan, used=math.inf, noise=1.25e-9, step=2)
    out = stored(Results([run_info()], [cell(comparisons=[odd])]))
    for frame in (pd.read_csv(out / "comparisons.csv"), load_results(out).comparisons):
        (row,) = frame.itertuples()
        assert math.isnan(row.error)
        assert (row.used, row.noise, row.step, row.shape) == (math.inf, 1.25e-9, 2, "[4, 8]")


def test_load_results_matches_the_csv_files(stored):
    out = stored(everything())
    matrix, comparisons = load_results(str(out / "results.json"))
    assert list(matrix.columns) == list(pd.read_csv(out / "matrix.csv").columns)
    assert list(comparisons.name) == list(pd.read_csv(out / "comparisons.csv").name)
    assert (str(matrix.world.dtype), matrix.world.isna().sum()) == ("Int64", 2)


def test_the_tables_tell_of_lines_runs_statistics_and_doubts(stored):
    results = merged()
    results.cells.append(doubtful())
    results.cells[0].comparisons[0].expected = True
    out = stored(results)
    files = [pd.read_csv(out / f"{name}.csv") for name in ("matrix", "comparisons")]
    for matrix, comparisons in (files, load_results(out)):
        assert list(matrix.run) == [1, 2, 2, 3, 1] and matrix.line[3] == "model.py:12"
        assert list(comparisons[comparisons.expected].index) == [0]
        weight, buffer, cache, loss = comparisons.tail(4).itertuples()
        assert (weight.name, buffer.statistic, cache.truth) == ("weight weight", "row", "float32")
        assert (loss.verdict, loss.note) == ("unjudged", "the step was skipped")


def test_a_run_without_tests_gives_empty_tables(stored):
    out = stored(Results([run_info()]))
    assert [len(frame) for frame in load_results(out)] == [0, 0]
    assert "used" in pd.read_csv(out / "comparisons.csv").columns
    assert not (out / "audit.csv").exists()


def test_audit_csv_has_every_fault_and_the_sample(stored):
    faults = pd.read_csv(stored(everything()) / "audit.csv")
    assert list(faults.outcome) == ["caught", "survived", "harmless"]
    assert (faults.line[1], faults.sampled[1], faults.possible[1]) == ("ring.py:88", 3, 12)


@pytest.mark.parametrize("name", ["matrix.csv", "comparisons.csv", "audit.csv"])
def test_no_csv_field_is_a_formula(stored, name):
    results = hostile()
    results.cells += [cell(file=f"{start}1+1") for start in ("+", "-", "@", "\t=", " =", "\r=")]
    with (stored(results) / name).open(newline="") as file:
        fields = [field for row in csv.reader(file) for field in row]
    assert f"'{HOSTILE}" in fields
    assert not [field for field in fields if field.lstrip().startswith(("=", "+", "-", "@"))]


def test_text_beyond_ascii_is_marked_for_spreadsheets_and_reads_back(stored):
    out = stored(Results([run_info()], [cell('test_größe[a,"b"\nc]', cause="\udcff\0")]))
    assert (out / "matrix.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    (row,) = pd.read_csv(out / "matrix.csv").itertuples()
    assert (row.test, row.cause) == ('test_tp.py::test_größe[a,"b"\nc]', r"\udcff\x00")


class Rendered(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_summary_says_what_broke_and_what_needs_attention():
    text = " ".join(Rendered(as_markdown(everything())).texts)
    for expected in (
        "parcheck: Failed",
        "2 failed, 1 errored",
        "missing-reduction",
        "the gradient of norm.weight is wrong",
        "Injected 3 of 12 possible faults",
        "ring.py:88",
        "the bias is all zeros",
        "update of bias",
        "0123abc",
    ):
        assert expected in text


def test_a_merged_summary_names_the_run_that_failed_and_says_why_a_pass_is_weak():
    results = merged()
    results.cells.append(doubtful())
    markdown = as_markdown(results)
    for expected in (
        "| 2 | ✅ Passed: 2 passed |",
        "| 3 | ❌ Failed: 1 failed |",
        "test_mlp[world2-float32]`, in run 3",
        "(at `model.py:12`)",
        "test_once (cpu, run 2)",
        "input 0 afterwards: it cannot be paired",
        "| 75% | worst row | buffer running_mean |",
    ):
        assert expected in markdown


@pytest.mark.parametrize("words", [HOSTILE, "![a](b) **c** _d_ ~~e~~", "a | b \\| c", "# a &lt;"])
def test_users_text_stays_text_in_markdown(words):
    def summary(text):
        failed = mismatch(cause=text, message=text, nodeid=text, warnings=[text])
        return Rendered(as_markdown(Results([run_info(command=text)], [failed])))

    rendered = summary(words)
    assert rendered.tags <= summary("plain").tags
    assert rendered.texts.count(words) == 5


def test_a_huge_run_fits_a_job_summary_and_keeps_its_rarest_cause():
    long = "<" * 5000
    cells = [mismatch(f"test_{index}{long}", message=long) for index in range(500)]
    markdown = as_markdown(Results([run_info()], [*cells, mismatch(cause="deadlock")]))
    assert len(markdown.encode()) < 2**20
    assert "deadlock" in markdown and "And 441 more" in markdown


def test_the_summary_is_appended_to_the_job_summary(stored, tmp_path, monkeypatch):
    job = tmp_path / "job.md"
    job.write_text("an earlier step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(job))
    summary = (stored(everything()) / "summary.md").read_text()
    assert job.read_text() == f"an earlier step\n{summary}"


def test_an_unwritable_job_summary_costs_no_report(stored, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "absent" / "job.md"))
    assert (stored(everything()) / "matrix.csv").exists()
    assert "cannot write GITHUB_STEP_SUMMARY" in capsys.readouterr().err
