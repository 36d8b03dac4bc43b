import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sample_results import cell, comparison, everything, mismatch, run_info

from parcheck import UsageError, load_results
from parcheck.report import store
from parcheck.report.folder import REPORTS
from parcheck.report.writer import RunWriter
from parcheck.results import Results

HERE = Path(__file__).parent


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_format_1_still_opens(tmp_path, command):
    """The stored file is never made again: every later release must read it as it is."""
    results = store.load(HERE / "format-1.json")
    assert (len(results.cells), results.runs[0].commit) == (16, "0123abc")
    (failed,) = (one for one in results.cells if one.cause == "missing-reduction")
    evidence = failed.comparisons[1].evidence
    assert (evidence.by_rank, evidence.heat_map.cells[2][2]) == ([0.2, 53.0], float("inf"))
    assert command("report", HERE / "format-1.json", "--out", tmp_path)[0] == 0
    assert "missing-reduction" in (tmp_path / "index.html").read_text()


def test_format_2_still_opens(tmp_path, command):
    assert len(store.load(HERE / "format-2.json").cells) == 16
    assert command("report", HERE / "format-2.json", "--out", tmp_path)[0] == 0
    assert "missing-reduction" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("file", ["format-1.json", "format-2.json"])
def test_a_released_format_loses_nothing_when_it_is_written_again(stored, file):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(old[key], new[key]) for key in old)
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    old = strict_json(HERE / file)
    new = strict_json(stored(store.load(HERE / file)) / "results.json")
    assert within(old | {"version": 2}, new)


@pytest.mark.parametrize(
    ("cause", "expected"),
    [("scaled", [True, False, False]), ("exception", [True] * 3), ("", [True] * 3)],
)
def test_format_1_learns_which_mismatches_its_tests_caught(stored, cause, expected):
    failed = [
        comparison(used=9, check=check, cause=own)
        for check, own in [(0, "scaled"), (1, "scaled"), (1, "unexplained")]
    ]
    one = cell(status="fail" if cause else "pass", cause=cause, comparisons=failed)
    file = stored(Results([run_info()], [one])) / "results.json"
    file.write_text(file.read_text().replace('"version":2', '"version":1'))
    assert [each.expected for each in store.load(file).cells[0].comparisons] == expected


def test_the_file_is_strict_json_after_every_test(tmp_path):
    writer = RunWriter(tmp_path, run_info())
    for count, one in enumerate(everything().cells):
        data = strict_json(tmp_path / "results.json")
        assert (len(data["cells"]), data["runs"][0]["state"]) == (count, "running")
        writer.add(one)
    writer.finish("finished")
    data = strict_json(tmp_path / "results.json")
    assert (data["version"], len(data["cells"]), data["runs"][0]["state"]) == (2, 16, "finished")


def test_a_killed_run_leaves_its_results_and_no_stale_report(stored, command):
    out = stored(everything())
    script = f"""
import os, pathlib, signal
from sample_results import cell, run_info
from parcheck.report.writer import RunWriter
writer = RunWriter(pathlib.Path({str(out)!r}), run_info())
writer.add(cell("test_before_the_kill"))
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=HERE).returncode == -signal.SIGKILL
    assert {path.name for path in out.glob("[!.]*")} == {"index.html", "previous", "results.json"}
    page = (out / "index.html").read_text()
    assert "<title>Incomplete" in page and "test_mlp" not in page
    assert {path.name for path in (out / "previous").glob("[!.]*")} == set(REPORTS)
    with pytest.warns(UserWarning, match="killed"):
        assert list(load_results(out).matrix.test) == ["test_tp.py::test_before_the_kill"]
    assert "Incomplete: 1 passed" in command("report", out)[1]
    assert "test_before_the_kill" in (out / "index.html").read_text()


def test_a_kill_in_the_middle_of_a_write_loses_that_test_only(tmp_path):
    writer = RunWriter(tmp_path, run_info())
    writer.add(cell())
    writer.add(mismatch())
    journal = (tmp_path / "results.json").read_bytes()
    writer.finish("interrupted")
    (tmp_path / "torn.json").write_bytes(journal[:-200])
    assert store.load(tmp_path / "torn.json").cells == [cell()]


def test_two_runs_at_once_in_one_folder_keep_both_reports(tmp_path):
    first, second = RunWriter(tmp_path, run_info()), RunWriter(tmp_path, run_info())
    first.add(cell("test_first"))
    second.add(cell("test_second"))
    second.finish()
    first.finish()
    assert store.load(tmp_path).cells == [cell("test_first")]
    assert store.load(tmp_path / "run-2").cells == [cell("test_second")]
    assert RunWriter(tmp_path, run_info()).out == tmp_path


def test_a_finished_file_cut_anywhere_is_refused(stored):
    file = stored(everything()) / "results.json"
    whole = file.read_bytes()
    line_ends = [index for index, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for end in [*range(1, len(whole) - 1, 499), *line_ends]:
        file.write_bytes(whole[:end])
        with pytest.raises(UsageError, match=r"results\.json is truncated"):
            store.load(file)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "nodeid,test\n", "is not JSON"),
        (lambda text: "[" * 100_000, "is not JSON"),
        (lambda text: "\udc89PNG", "is not text"),
        (lambda text: '{"tests": []}', "not parcheck's results.json"),
        (lambda text: "[]", "not parcheck's results.json"),
        (lambda text: text.replace('"version":2', '"version":3'), "version 3.*upgrade parcheck"),
        (lambda text: text.replace('"version":2', '"version":"x"'), "format version is 'x'"),
        (lambda text: text.replace('"cells":[\n', '"other":['), 'needs both "runs" and "cells"'),
        (lambda text: text.replace('"world":4', '"world":"four"'), r"cells\[3\].world"),
        (lambda text: text.replace('"run":0', '"run":1'), "a run that is not in"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(stored, spoil, message):
    file = stored(everything()) / "results.json"
    file.write_text(spoil(file.read_text()), errors="surrogateescape")
    with pytest.raises(UsageError, match=message) as refusal:
        store.load(file)
    assert str(file) in str(refusal.value)


def test_a_file_past_the_size_limit_is_refused(stored, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 100)
    with pytest.raises(UsageError, match="the limit"):
        store.load(stored(everything()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(stored, encoding):
    file = stored(everything()) / "results.json"
    clean = store.load(file)
    file.write_text(json.dumps(strict_json(file), indent=2), encoding, newline="\r\n")
    assert repr(store.load(file)) == repr(clean)


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_an_unusable_folder_is_refused_before_the_run(tmp_path, out):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UsageError, match=r"cannot write reports to .*--out"):
        RunWriter(tmp_path / out, run_info())
    assert (tmp_path / "file").read_text() == "mine"


def test_writing_reports_loads_neither_torch_nor_pandas():
    script = "import sys, parcheck.report.writer, parcheck.report.terminal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "parcheck.report.writer" in loaded and not {"torch", "pandas", "pytest"} & set(loaded)
