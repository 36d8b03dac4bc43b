"""`parcheck selftest`, and the page that lists the causes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck.catalogue.score import Score
from parcheck.cli import main
from parcheck.report import store
from parcheck.results import Cause, Cell


def test_every_fault_is_named_from_a_foreign_project(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise RuntimeError('not ours')\n")
    command = ["selftest", "--world", "3", "--dtype", "FP32", "--device", "cpu", "--out", "kept"]
    done = subprocess.run(
        [sys.executable, "-m", "parcheck", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    scored = Score("float32", store.load(tmp_path / "kept" / "results.json").cells)
    assert len(scored.named) == len(scored.faults) >= 31, done.stdout
    assert {cell.status for cell in scored.twins} == {"pass"}
    assert f"{len(scored.faults)} of {len(scored.faults)} (100%)" in done.stdout
    assert (tmp_path / "kept" / "index.html").exists()


@pytest.mark.parametrize("words", [["--world", "1"], ["--world", "5"], ["--dtype", "bf17"]])
def test_bad_options_are_refused(words, capsys):
    assert main(["selftest", *words]) == 4
    assert f"bad {words[0]}" in capsys.readouterr().err


def cell(expected, status, cause=""):
    return Cell("", f"test[{expected}]", status, cause=cause)


@pytest.mark.parametrize(
    "dtype, odd, broken",
    [
        ("float32", [], ""),
        ("float32", [cell("scaled", "pass")], "caught"),
        ("float32", [cell("scaled", "fail", "exception")], "caught"),
        ("bfloat16", [cell("scaled", "pass")] + [cell("precision", "pass")] * 3, ""),
        ("bfloat16", [cell("scaled", "weak")] * 2, "caught"),
        ("float32", [cell("scaled", "fail", "permuted")] * 3, "cause"),
        ("float32", [cell("correct", "fail", "unexplained")], "correct code"),
    ],
)
def test_promises(dtype, odd, broken):
    cells = [cell("scaled", "fail", "scaled")] * 20 + odd
    found = list(Score(dtype, cells).broken_promises())
    assert len(found) == bool(broken) and all(broken in words for words in found)


def test_every_cause_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/causes.md").read_text()
    assert not {cause for cause in Cause if not re.search(rf"^\|[^|]*`{cause}`", page, re.M)}
