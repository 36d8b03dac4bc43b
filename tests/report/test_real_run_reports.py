"""Real runs, and everything that their reports promise."""

import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from sample_results import HOSTILE

from parcheck import load_results
from parcheck.report import store


def test_a_run_whose_output_is_closed_finishes_and_says_so_once(real_run):
    assert real_run.exit_code == 1
    assert real_run.stderr == "parcheck: the output was closed; finishing without it\n"
    assert store.load(real_run.out).runs[0].state == "finished"
    assert real_run.cell("test_double[right]").status == "pass"  # though its ranks print


def test_a_failure_reaches_every_report_and_its_dump_loads(real_run):
    out = real_run.out
    matrix, comparisons = load_results(out)
    assert list(matrix.status[:3]) == ["pass", "fail", "fail"]
    assert matrix.cause[2] == "non-finite" and HOSTILE in matrix.nodeid[1]
    assert list(comparisons.query("name == 'output'").used[:3] <= 1) == [True, False, False]

    properties = ElementTree.parse(out.parent / "junit.xml").iter("property")
    causes = [one.get("value") for one in properties if one.get("name") == "cause"]
    assert causes == list(filter(None, matrix.cause))
    assert "non-finite" in (out.parent / "job.md").read_text()

    lines = re.search(r'"dump":("from .*?[^\\]")}', (out / "index.html").read_text())[1]
    loaded = {}
    exec(json.loads(lines), loaded)
    torch.testing.assert_close(loaded["parallel"], 1.5 * loaded["truth"].float())


@pytest.mark.parametrize(
    ("ending", "expected"), [("passes", [True]), ("raises", [True]), ("mismatch", [True, False])]
)
def test_the_mismatches_that_a_test_caught_are_marked(real_run, ending, expected):
    comparisons = real_run.cell(f"test_caught[{ending}]").comparisons
    assert [one.expected for one in comparisons if one.name == "output"] == expected


def test_a_heat_map_knows_its_size_and_its_shards_ranks(real_run):
    heat_map = real_run.cell("test_double[nan]").comparisons[0].evidence.heat_map
    assert (heat_map.shape, heat_map.ranks) == ([8, 6], [[[0]], [[1]]])


def test_a_folder_from_the_settings_is_refused_before_any_test_runs(pytester):
    pytester.makepyprojecttoml('[tool.parcheck]\nout = "."')
    pytester.makepyfile("def test_it(): open('ran', 'w').close()")
    pytester.makefile(".md", summary="my notes")
    result = pytester.runpytest_subprocess()
    assert (result.ret, (pytester.path / "ran").exists()) == (4, False)
    result.stderr.fnmatch_lines(["ERROR: parcheck did not write *summary.md*"])


@pytest.mark.parametrize(
    ("file", "code", "stderr"),
    [("test_a.py", 0, ""), ("test_é.py", 4, r"parcheck: error: .*test_.*set PYTHONUTF8=1\n")],
)
def test_accented_paths_in_the_c_locale_work_or_get_one_line(tmp_path, file, code, stderr):
    """pytest itself cannot keep the second name in its cache."""
    (tmp_path / file).write_text("def test_it(): pass")
    run = subprocess.run(
        [sys.executable, "-m", "parcheck", "run", "--out", "résultats"],
        cwd=tmp_path,
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == code and re.fullmatch(stderr, run.stderr)
    assert file in (tmp_path / "résultats/matrix.csv").read_text()
    assert "--out 'résultats'" in (tmp_path / "résultats/summary.md").read_text()
