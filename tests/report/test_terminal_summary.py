import io
import math

import pytest
from rich.console import Console
from sample_results import (
    DTYPES,
    HOSTILE,
    audited,
    cell,
    comparison,
    everything,
    hostile,
    mismatch,
    run_info,
)

from parcheck.report import overview
from parcheck.report.matrix import lay_out
from parcheck.report.terminal import Progress, print_summary
from parcheck.results import Results


def printed(cells, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=80, force_terminal=False)
    print_summary(console, Results([run_info()], cells))
    file.seek(0)
    return file.read()


def grid(name, **changes):
    worlds = (1, 2, 3, 4, 8)
    return [cell(name, world=world, dtype=dtype, **changes) for world in worlds for dtype in DTYPES]


def test_five_worlds_by_three_dtypes_fit_80_columns():
    cells = grid("test_ring_attention[zigzag-causal-grouped-query]") + grid("test_" + "x" * 70)
    cells[4].status = "skip"
    text = printed(cells)
    assert max(map(len, text.splitlines())) <= 80
    assert "✓ ✓ ✓  ✓ s ✓  ✓ ✓ ✓" in text and "under each world: fp32 fp16 bf16" in text
    assert "[zigzag-causal-grouped-query]" in text


def test_a_long_name_breaks_between_words():
    text = printed(grid("test_cross_entropy_smoothed_over_an_uneven_vocabulary"))
    assert "  test_cross_entropy_smoothed_over_\n    an_uneven_vocabulary " in text


def test_the_summary_names_causes_weak_tests_warnings_and_survivors():
    text = printed(everything().cells)
    for expected in (
        "test_mlp        pass pass pass  pass pass pass     40%",
        "missing-reduction  1 test",
        "norm.weight is wrong: each rank holds a partial sum",
        "ImportError: x",
        "load_file('reports/dumps/norm.safetensors')",
        "1 test: needs a GPU",
        "test_bias[world2-float32]\n    update of bias: the comparison could not have failed",
        "the bias is all zeros",
        "ring.py:88\n    survived  send zeroed, in backward",
    ):
        assert expected in text
    assert text.splitlines()[-1].startswith("Failed: 2 failed, 1 errored, 1 weak, 10 passed")


def test_thousands_of_rows_fold_but_a_failure_keeps_its_own():
    cells = [cell(f"test_many[{index}]") for index in range(2000)] + [mismatch("test_many[bad]")]
    text = printed(cells)
    assert len(text.splitlines()) < 20
    assert "test_many (2,000 cases)  pass" in text and "test_many[bad]           FAIL" in text


def test_many_functions_fold_into_their_file_below_its_failures():
    text = printed([cell(f"test_{index}") for index in range(100)] + [mismatch()])
    assert text.index("test_norm ") < text.index("the rest (100 cases)")


def test_a_terminal_that_knows_only_ascii_gets_everything():
    text = printed([*grid("test_" + "x" * 40), mismatch(message="größe")], encoding="ascii")
    assert ". . .  . . ." in text and r"gr\xf6\xdfe" in text


def test_users_text_is_neither_markup_nor_escape_codes():
    text = printed([*hostile().cells, mismatch("test_\x1b[2J")])
    assert HOSTILE in text and "\x1b" not in text


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_failures_at_once_and_redraws_only_a_terminal(terminal):
    file = io.StringIO()
    console = Console(file=file, force_terminal=terminal, _environ={"TERM": "xterm"})
    progress = Progress(console, total=2)
    progress.start()
    progress.advance(cell())
    progress.advance(mismatch())
    assert "test_norm[world2-float32]" in file.getvalue()
    progress.stop()
    assert ("\x1b" in file.getvalue()) == terminal == ("2/2" in file.getvalue())


@pytest.mark.parametrize(
    ("cells", "state", "title"),
    [
        ([cell(), cell(status="skip"), cell(status="xfail")], "finished", "Passed"),
        ([cell(), cell(status="weak")], "finished", "Passed, with weak checks"),
        ([cell(), cell(status="error")], "finished", "Failed"),
        ([cell(status="fail")], "interrupted", "Failed"),
        ([cell()], "interrupted", "Incomplete"),
        ([cell()], "running", "Incomplete"),
        ([cell(status="skip")], "finished", "Nothing ran"),
        ([], "finished", "Nothing ran"),
        ([audited()], "finished", "Audit failed"),
    ],
)
def test_only_a_finished_run_with_nothing_wrong_has_passed(cells, state, title):
    assert overview.verdict(Results([run_info(state=state)], cells)).title == title


def test_merged_results_say_which_run_did_not_finish():
    runs = [run_info(), run_info(state="interrupted")]
    assert overview.verdict(Results(runs, [cell()])).caveat.startswith("Run 2 was interrupted")


def test_nan_is_the_worst_share_and_ignored_tensors_have_none():
    shares = [comparison(used=2), comparison(used=math.nan), comparison(used=3)]
    assert math.isnan(overview.most_used([cell(status="fail", comparisons=shares)]))
    assert overview.most_used([cell(comparisons=[comparison(used=9, verdict="ignored")])]) is None


def test_a_mismatch_that_a_failing_test_expected_is_neither_its_error_nor_its_explanation():
    failed = mismatch(message="Mismatch: the loss is wrong")
    failed.comparisons[1].expected = True
    assert (overview.most_used([failed]), overview.what_and_why(failed)) == (
        0.25,
        "the loss is wrong",
    )


def test_a_mismatch_that_a_passing_test_expected_is_not_its_margin():
    assert overview.most_used([cell(comparisons=[comparison(used=0.5), comparison(used=9)])]) == 0.5


@pytest.mark.parametrize(
    ("first", "second", "variants"),
    [
        ({"world": 2, "mesh": "dp=1,tp=2"}, {"world": 4, "mesh": "dp=2,tp=2"}, [""]),
        ({"mesh": "dp=2"}, {"mesh": "tp=2"}, ["dp=2", "tp=2"]),
        ({}, {"device": "cuda", "backend": "nccl"}, ["cpu", "cuda"]),
        ({}, {"seed": 7}, ["seed 0", "seed 7"]),
        ({}, {"run": 1}, ["", ""]),
    ],
)
def test_a_test_has_as_few_rows_as_keep_its_cells_apart(first, second, variants):
    assert [row.variant for row in lay_out([cell(**first), cell(**second)]).rows] == variants


def test_a_warning_of_several_lines_is_summed_up_by_its_first():
    text = printed([cell(warnings=["it ignores tags\n  rank 0    send"])])
    assert "it ignores tags\n" in text and "rank 0" not in text
