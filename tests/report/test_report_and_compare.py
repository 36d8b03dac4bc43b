import pytest
from sample_results import audited, cell, comparison, everything, mismatch, run_info

from parcheck.report import store
from parcheck.results import Results


def run_of(*cells, **info):
    return Results([run_info(**info)], list(cells))


def test_report_renders_again_in_place_from_results_alone(stored, command):
    out = stored(everything())
    before = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    for name in before.keys() - {"results.json"}:
        (out / name).unlink()
    code, text = command("report", out / "results.json")
    assert (code, "Failed: 2 failed" in text) == (0, True)
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_report_merges_machines_and_counts_a_run_given_twice_once(stored, command, tmp_path):
    cpu = stored(run_of(cell()), "shards/cpu")
    stored(run_of(mismatch("test_mlp", device="cuda"), machine="H100"), "shards/gpu")
    code, text = command("report", "shards", cpu, "--out", "all")
    merged = store.load(tmp_path / "all")
    assert [(one.device, one.run) for one in merged.cells] == [("cpu", 0), ("cuda", 1)]
    assert (code, merged.runs[1].machine) == (0, "H100")
    assert "test_mlp (cpu, run 1)   pass" in text and "test_mlp (cuda, run 2)  FAIL" in text
    assert "run 1  Passed: 1 passed" in text and "run 2  Failed: 1 failed" in text


def test_a_later_pass_does_not_hide_a_failure(stored, command):
    stored(run_of(mismatch("test_mlp")), "first")
    stored(run_of(cell(), started="2026-01-06T10:00:00+00:00"), "second")
    assert "Failed: 1 failed, 1 passed" in command("report", "first", "second")[1]


def test_merging_into_one_of_the_inputs_keeps_that_input(stored, command):
    out = stored(run_of(cell("test_a")))
    stored(run_of(cell("test_b"), machine="other"), "other")
    command("report", "reports", "other")
    assert len(store.load(out).cells) == 2
    assert store.load(out / "previous").cells == [cell("test_a")]


@pytest.mark.parametrize("name", ["report", "compare"])
def test_a_bad_input_is_one_line_and_changes_nothing(stored, command, name):
    out = stored(everything())
    code, text = command(name, out, "absent")
    assert code == 4
    assert text == "parcheck: error: there are no results at absent; `parcheck run` writes them\n"
    assert not (out / "previous").exists()


def measured(error, noise=1e-7, shape=(32, 32)):
    return cell(comparisons=[comparison(error=error, noise=noise, shape=list(shape))])


def caught_everything():
    careful = audited()
    careful.audit.faults[1].outcome = "caught"
    return careful


@pytest.mark.parametrize(
    ("old", "new", "heading", "code"),
    [
        ([cell()], [cell()], None, 0),
        ([cell()], [mismatch("test_mlp")], "New failures (1)", 1),
        ([cell()], [cell(status="error")], "New failures (1)", 1),
        ([cell(status="xfail")], [cell(status="fail")], "New failures (1)", 1),
        ([cell()], [cell(), mismatch()], "New failures (1)", 1),
        ([cell()], [cell(), cell("test_new")], None, 0),
        ([mismatch("test_mlp")], [cell()], "Fixed (1)", 0),
        ([mismatch()], [mismatch()], "Still failing (1)", 0),
        ([mismatch("test_mlp")], [cell(status="skip")], "No longer checked (1)", 0),
        ([cell(), cell("test_gone")], [cell()], "No longer checked (1)", 0),
        ([cell()], [cell(status="weak")], "Weaker than before (1)", 1),
        ([caught_everything()], [audited()], "Weaker than before (1)", 1),
        ([audited()], [audited()], None, 0),
        ([measured(1e-7)], [measured(3e-7)], "Errors that grew while passing (1)", 1),
        ([measured(0, 0)], [measured(1e-9, 0)], "Errors that grew while passing (1)", 1),
        ([measured(1e-7)], [measured(1.5e-7)], None, 0),
        ([measured(1e-7, shape=())], [measured(3e-7, shape=())], None, 0),
        ([measured(1e-9)], [measured(1e-7)], None, 0),
        ([measured(3e-7)], [measured(3e-6, noise=1e-6)], None, 0),
        ([cell()], [cell(device="cuda", status="fail")], "New failures (1)", 1),
        (
            [cell(), cell(device="cuda", status="fail")],
            [cell(status="fail"), cell(device="cuda", status="fail")],
            "New failures (1) Still failing (1)",
            1,
        ),
    ],
)
def test_compare(stored, command, old, new, heading, code):
    exit_code, text = command("compare", stored(run_of(*old), "old"), stored(run_of(*new), "new"))
    headings = [line for line in text.splitlines() if line.endswith(")") and line[0] != " "]
    assert (exit_code, " ".join(headings) or None) == (code, heading)


def test_compare_names_the_tensor_that_grew_and_takes_a_factor(stored, command):
    old, new = stored(run_of(measured(1e-7)), "old"), stored(run_of(measured(3e-7)), "new")
    assert "output: error 1e-07 -> 3e-07" in command("compare", old, new)[1]
    assert command("compare", old, new, "--growth", "4x")[0] == 0
    code, text = command("compare", old, new, "--growth", "nan")
    assert (code, "not a factor of 1 or more" in text) == (4, True)


def test_an_unfinished_run_is_not_free_of_regressions(stored, command):
    old, new = stored(run_of(cell()), "old"), stored(run_of(state="running"), "new")
    code, text = command("compare", old, new)
    assert (code, "is incomplete" in text, "No regressions" in text) == (1, True, False)


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ([cell(), cell("test_b"), cell("test_new")], 0),
        ([cell()], 1),
        ([cell(), cell("test_b", "skip")], 1),
        ([cell(), cell("test_b", "xfail")], 1),
        ([], 1),
    ],
)
def test_strict_also_fails_on_tests_that_are_no_longer_checked(stored, command, new, code):
    folders = stored(run_of(cell(), cell("test_b")), "old"), stored(run_of(*new), "new")
    assert command("compare", *folders, "--strict")[0] == code
    lenient, text = command("compare", *folders)
    assert (lenient, "--strict fails" in text) == (0, bool(code))
