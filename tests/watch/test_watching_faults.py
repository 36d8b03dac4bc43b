"""Every planted fault fails, with its cause and a message that shows it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck.report import store

PLANTED = Path(__file__).with_name("planted_faults.py")
LINE = r"at \S*planted_faults.py:\d+"
MISMATCH, DEADLOCK = "collective-mismatch", "deadlock"
WAIT, STRIDED = "missing-wait", "strided-collective"
CYCLE = "rank 0 -> rank 1 -> rank 0|rank 1, which has finished"  # NCCL may let a rank run on

EXPECTED = {
    "other_operation": (MISMATCH, rf"rank 0 +broadcast.*{LINE}\n +rank 1 +all_reduce.*{LINE}"),
    "other_size": (MISMATCH, r"float32\[4\].*\n.*float32\[404\]"),
    "other_shape_of_the_same_size": (MISMATCH, r"\[3, 2\].*\n.*\[2, 3\]"),
    "other_dtype": (MISMATCH, r"\(float16.*\n.*\(bfloat16"),
    "other_reduce_op_that_gives_the_right_value": (MISMATCH, r"SUM.*\n.*MAX"),
    "other_root": (MISMATCH, r"root 0.*\n.*root 1"),
    "short_send": (MISMATCH, r"send\(float32\[4\].*\n.*recv\(float32\[8\]"),
    "other_splits": (MISMATCH, r"sends \[1, 3\], expects \[2, 2\]"),
    "mismatch_in_backward": (MISMATCH, f"{LINE}, in backward"),
    "clean_up_after_an_error": (MISMATCH, "rank 1 made its call while handling .*the real trouble"),
    "skipped_collective": (DEADLOCK, "rank 0 waits for rank 1, which has finished"),
    "both_send_first": (DEADLOCK, CYCLE),
    "groups_in_opposite_orders": (DEADLOCK, CYCLE),
    "ring_of_receives": (DEADLOCK, "rank 0 -> rank 2 -> rank 1 -> rank 0"),
    "group_made_on_one_rank": (DEADLOCK, CYCLE),
    "peer_sits_in_a_check": (DEADLOCK, "rank 1 +in a check, waiting for rank 0"),
    "check_on_one_rank": (DEADLOCK, "rank 1, which has finished"),
    "functional_collective_on_one_rank": (DEADLOCK, f"in all_reduce.*{LINE}"),
    "parameter_used_on_one_rank": (DEADLOCK, "in all_reduce.*in backward"),
    "hang_in_a_joined_thread": (DEADLOCK, CYCLE),
    "read_before_wait": (WAIT, rf"used +by mul\(\) {LINE}"),
    "swallowed_read_of_integers": (WAIT, r"by item\(\)"),
    "read_through_the_base": (WAIT, r"by sum\(\)"),
    "result_passed_to_another_group": (WAIT, r"by broadcast\(\)"),
    "receive_read_early": (WAIT, "the result of recv was used"),
    "input_written_before_wait": (WAIT, "a buffer of all_gather was changed"),
    "result_written_through_an_older_view": (WAIT, r"by add_\(\)"),
    "gradient_passed_on_before_its_wait": (WAIT, rf"{LINE}, in backward \(SinBackward0\)"),
    "never_waited": (WAIT, "never waited for"),
    "never_waited_and_read_through_an_alias": (WAIT, r"by tolist\(\)|by to\(\)"),
    "optimizer_step_before_wait": (WAIT, r"by sub_\(\)"),
    "column_view": (STRIDED, r"shape \[4\], strides \[4\]"),
    "column_view_sent": (STRIDED, "send was given a strided view"),
    "transposed_on_one_rank": (STRIDED, r"dims stored as \[1, 0\]|strides \[1, 4\]"),
    "unrelated_error_before_the_wait": ("exception", "not a number"),
    "error_on_one_rank": ("assertion", "rank 1 raised"),
}


def run(out, *arguments):
    command = [sys.executable, "-m", "parcheck", "run", str(PLANTED), "--out", str(out), *arguments]
    subprocess.run(command, capture_output=True, timeout=1800, check=False)
    return store.load(out / "results.json").cells


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    return run(tmp_path_factory.mktemp("reports"))


def name_of(cell):
    return re.search(r"::test_(\w+)", cell.nodeid)[1]


def test_each_planted_fault_has_an_expectation(cells):
    assert {name_of(cell) for cell in cells} == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_fault_is_named(cells, name):
    cause, pattern = EXPECTED[name]
    for cell in cells:
        if name_of(cell) == name:
            assert (cell.status, cell.cause) == ("fail", cause), cell.message
            assert re.search(pattern, cell.message), cell.message


def test_a_finding_that_the_ranks_raise_too_is_told_once(cells):
    told = [cell.message for cell in cells if name_of(cell) == "read_through_the_base"]
    assert {message.count("Keep the handle") for message in told} == {1}


def test_the_report_has_each_ranks_last_calls(cells):
    (cell,) = (cell for cell in cells if name_of(cell) == "other_root")
    assert "root 0" in cell.ranks[0].collectives[-1]
    assert "root 1" in cell.ranks[1].collectives[-1]


def test_watching_can_be_turned_off(tmp_path):
    (cell,) = run(tmp_path, "--no-watch", "-k", "other_shape_of_the_same_size")
    assert cell.status == "pass"


def test_the_guard_on_async_buffers_has_a_switch_of_its_own(tmp_path):
    cells = run(tmp_path, "--no-guard-async", "-k", "read_through_the_base or other_root")
    assert {name_of(cell): cell.cause for cell in cells} == {
        "read_through_the_base": "",
        "other_root": MISMATCH,
    }
