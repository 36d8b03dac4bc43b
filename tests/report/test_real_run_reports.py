"""One real run, and everything that its reports promise."""

import json
import re
from xml.etree import ElementTree

import torch
from sample_results import HOSTILE

from parcheck import load_results

TESTS = f"""
import pytest, torch
from parcheck import Shard, check, dist_test

@dist_test
@pytest.mark.parametrize("factor", [2.0, 3.0, float("nan")], ids=["right", {HOSTILE!r}, "nan"])
def test_double(ctx, factor):
    check(lambda x: x * factor, lambda x: x + x, (ctx.randn(8, 6),),
          input_layouts=Shard(0), output_layouts=Shard(0))
"""


def test_a_failure_reaches_every_report_and_its_dump_loads(pytester, monkeypatch):
    pytester.makepyfile(test_double=TESTS)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md")
    options = ["--parcheck-out=it's here", "--parcheck-dump", "--junitxml=junit.xml"]
    pytester.runpytest_subprocess(*options).assert_outcomes(passed=1, failed=2)
    out = pytester.path / "it's here"

    matrix, comparisons = load_results(out)
    assert list(matrix.status) == ["pass", "fail", "fail"]
    assert matrix.cause[2] == "non-finite" and HOSTILE in matrix.nodeid[1]
    assert list(comparisons.query("name == 'output'").used <= 1) == [True, False, False]

    properties = ElementTree.parse(pytester.path / "junit.xml").iter("property")
    causes = [one.get("value") for one in properties if one.get("name") == "cause"]
    assert causes == list(matrix.cause[1:])
    assert "non-finite" in (pytester.path / "job.md").read_text()

    lines = re.search(r'"dump":("from .*?[^\\]")}', (out / "index.html").read_text())[1]
    loaded = {}
    exec(json.loads(lines), loaded)
    torch.testing.assert_close(loaded["parallel"], 1.5 * loaded["truth"].float())
