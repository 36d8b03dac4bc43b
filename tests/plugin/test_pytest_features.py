"""Ordinary pytest keeps working in dist tests, and nothing leaks from one to the next."""

import json
import re
from collections import Counter
from xml.etree import ElementTree

import pytest

RANKS_ARE_KILLED = """

@dist_test(timeout=3)
def test_one_rank_hangs(ctx):
    import time
    assert ctx.rank or time.sleep(600)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().add("features").add("leaks").add("options_conftest", "conftest.py")
    words = ["--flavour=mint", "--parcheck-out=reports", "--junitxml=junit.xml", "--strict-markers"]
    project.environment |= {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    run = project.run("pytest", *words)
    assert not project.leftovers()
    return run


def test_each_sample_ends_as_its_name_says(run):
    def promised(name):
        word = re.search(r"test_(fail|skip|xfail|error|weak)(?![a-z])", name)
        return "skip" if "world3" in name else word[1] if word else "pass"

    statuses = {name: cell["status"] for name, cell in run.cells.items()}
    assert statuses == {name: promised(name) for name in statuses}
    assert (len(statuses), run.code) == (66, 1)


def test_cells_name_the_test_apart_from_its_case(run):
    cell = run.cell("test_parametrized[world1-bfloat16-mine-too-double]")
    assert cell["test"] == "test_features.py::test_parametrized[mine-too-double]"
    assert (cell["world"], cell["dtype"], cell["mesh"]) == (1, "bfloat16", "")
    assert run.cell("test_mesh[world4-dp2xtp2-float32]")["mesh"] == "dp=2,tp=2"
    assert "does not fit world 3" in run.cell("test_mesh[world3-dpxtp2-float32]")["message"]
    assert run.cell("test_skip_by_marker")["message"] == "marked"
    assert run.cell("test_skip_by_marker")["world"] == 2


def test_wide_fixtures_run_once_in_each_process(run):
    events = Counter((run.folder / "events").read_text().splitlines())
    assert set(events.values()) == {1}
    where = Counter(line.rsplit(" ", 1)[0] for line in events)
    assert where["module-up controller"] == where["module-down controller"] == 1
    assert where["session-up 1"] == where["module-up 1"] == 1
    assert "session-up controller" not in where


def test_header_and_warnings_are_shown_once(run):
    assert len(re.findall(r"^parcheck \S+: (gloo on CPU|NCCL)", run.output, re.MULTILINE)) == 1
    assert run.output.count("test session starts") == 1
    assert run.output.count("DeprecationWarning: said by both ranks") == 1
    assert run.cell("test_warning")["warnings"] == ["DeprecationWarning: said by both ranks"]


def test_junit_has_every_test_with_its_cause_and_properties(run):
    cases = ElementTree.parse(run.folder / "junit.xml").findall(".//testcase")
    properties = {
        case.get("name").partition("[")[0]: [
            tuple(p.attrib.values()) for p in case.iter("property")
        ]
        for case in cases
    }
    assert len(cases) == len(run.cells)
    assert properties["test_builtin_fixtures"] == [("colour", "green")]
    assert properties["test_fail_by_warning"] == [("cause", "exception")]
    assert properties["test_fail_on_one_rank"] == [("cause", "assertion")]


def test_weak_tests_have_their_own_count_and_reasons(run):
    reasons = "output: the comparison could not have failed", "cache: no pair"
    assert run.cell("test_weak")["message"] == "\n".join(reasons)
    assert "\n  ".join(["WEAK test_features.py::test_weak[world2-float32]", *reasons]) in run.output
    assert ", 1 weak" in run.output.splitlines()[-1]


def test_a_failure_for_want_of_another_default_group_names_the_argument(run):
    assert "@dist_test(eager=True)" in run.cell("test_fail_to_split_a_lazy_group")["message"]


def test_reruns_are_not_ignored_in_silence(run):
    assert run.output.count("pytest-rerunfailures does not apply to dist tests") == 1


def test_ctx_without_the_marker_says_what_to_do(run):
    assert "mark the test with @dist_test" in run.cell("test_error_without_marker")["message"]


def test_x_then_lf_with_s_and_importlib(project):
    project.add("small", "one/test_small.py").add("small", "two/test_small.py")
    first = project.run("pytest", "-x", "-s", "--import-mode=importlib")
    assert "1 failed, 3 passed" in first.output
    assert first.output.count("rank 1 speaks\n") == 3
    again = project.run("pytest", "--lf", "--import-mode=append", "one")
    assert "1 failed" in again.output and " passed" not in again.output
    assert not (project.folder / "reports").exists()


def test_xdist_with_coverage_of_the_ranks(project):
    project.add("small")
    (project.folder / "pyproject.toml").write_bytes(
        "[tool.parcheck]\r\nworld = 3\r\n[tool.pytest.ini_options]\r\n".encode("utf-8-sig")
    )
    with (project.folder / "test_small.py").open("a") as file:
        file.write(RANKS_ARE_KILLED)
    run = project.run("parcheck", "run", "-n", "2", "--", "--cov=.", "--cov-report=json")
    assert Counter(cell["status"] for cell in run.cells.values()) == {"pass": 4, "fail": 3}
    assert {cell["world"] for cell in run.cells.values()} == {3}
    report = json.loads((project.folder / "coverage.json").read_text())
    source = (project.folder / "test_small.py").read_text().splitlines()
    missed = [source[line - 1] for line in report["files"]["test_small.py"]["missing_lines"]]
    assert [line.strip() for line in missed] == ["breakpoint()"]
    assert not project.leftovers()


def test_breakpoint_and_pdb_on_the_chosen_rank_outlast_the_timeout(project):
    project.add("small").environment["STOP"] = "1"
    typed = "p secret * 1000\nc\n" + "import time; time.sleep(1.5)\np secret * 1000\nc\n"
    words = ["--debug-rank", "1", "--pdb", "-k", "breakpoint or float32-0"]
    run = project.run("parcheck", "run", *words, typed=typed)
    assert re.findall(r"\(Pdb rank (\d)\) (\d+)", run.output) == [("1", "41000"), ("1", "51000")]
    assert run.cell("test_breakpoint")["status"] == "pass"


def test_a_project_with_no_dist_test_loads_and_starts_nothing(project):
    (project.folder / "test_plain.py").write_text(
        "import sys, psutil\n"
        "def test_plain():\n"
        "    assert not {'torch', 'rich', 'parcheck.launch'} & set(sys.modules)\n"
        "    assert not psutil.Process().children()\n"
    )
    run = project.run("pytest")
    assert run.code == 0 and "parcheck 0" not in run.output
