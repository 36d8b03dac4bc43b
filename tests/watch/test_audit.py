import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from parcheck.cli import main
from parcheck.plugin.audit import audit
from parcheck.report import store

AUDITED = Path(__file__).with_name("audited_tests.py")


def run_audit(out, *arguments):
    command = [sys.executable, "-m", "parcheck", "audit", str(AUDITED), "--out", str(out)]
    ran = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=1800)
    cells = store.load(out / "results.json").cells
    assert {cell.status for cell in cells} == {"pass"}, ran.stdout
    return ran, {cell.test.partition("::test_")[2]: cell.audit for cell in cells}


@pytest.fixture(scope="module")
def holes(tmp_path_factory):
    return run_audit(
        tmp_path_factory.mktemp("reports"), "-k", "not exact and not with_a_check", "--faults", "99"
    )


def outcomes(result, phase):
    return {fault.outcome for fault in result.faults if fault.phase == phase}


def test_a_loose_ring_test_lets_its_backward_faults_survive(holes):
    ran, audits = holes
    result = audits["ring_with_a_fixed_tolerance_and_a_mean_loss"]
    assert len(result.faults) == result.possible == 21
    assert outcomes(result, "forward") == {"caught"}
    assert outcomes(result, "backward") == {"survived"}
    assert ran.returncode == 1
    source = AUDITED.read_text().splitlines()
    for fault in result.faults:
        if fault.outcome == "survived":
            assert fault.line in ran.stdout
            line = source[int(fault.line.rpartition(":")[2]) - 1]
            assert {"send": "batch_isend_irecv", "all_reduce": "all_reduce"}[
                fault.collective
            ] in line


def test_a_frameworks_collectives_are_broken_too(holes):
    assert outcomes(holes[1]["ddp_that_asserts_nothing_of_its_gradients"], "backward") == {
        "survived"
    }


def test_no_fault_is_caught_by_the_injection_itself(holes):
    result = holes[1]["blind_to_every_op"]
    assert len(result.faults) == result.possible == 4 * 3 + 10 * 4
    assert [fault for fault in result.faults if fault.outcome != "survived"] == []


def test_a_fault_that_changes_no_value_is_not_counted(holes):
    _, audits = holes
    assert [fault.outcome for fault in audits["sum_of_zeros"].faults] == ["harmless"] * 3
    by_kind = {fault.kind: fault.outcome for fault in audits["maximum_that_rank_0_holds"].faults}
    assert by_kind == {"dropped": "survived", "scaled": "survived", "zeroed": "harmless"}


def test_strict_tests_catch_every_fault(tmp_path):
    ran, audits = run_audit(tmp_path, "-k", "exact or with_a_check")
    faults = [fault for result in audits.values() for fault in result.faults]
    assert {fault.outcome for fault in faults} == {"caught"}
    assert {fault.kind for fault in faults} == {"dropped", "scaled", "swapped", "zeroed"}
    assert len(faults) == 12 + 4 * 4 + 3
    assert ran.returncode == 0


def sampled(seed, limit):
    """Of a test with a line that runs 50 times in forward, and three that run once in backward."""
    lines = [("loop.py:1", "forward")] * 50 + [(f"once.py:{n}", "backward") for n in range(3)]
    calls = [
        [f"0,1#{number}", "all_reduce", line, phase, ["dropped", "scaled", "zeroed"], 1]
        for number, (line, phase) in enumerate(lines)
    ]
    orders = []

    def rerun(order):
        orders.append(order)
        return order["kind"] is None, [{"calls": calls, "changed": True}] * 2

    return audit(rerun, nodeid="test_x", seed=seed, limit=limit), orders[1:]


def test_sampling_is_bounded_spread_and_repeatable():
    result, orders = sampled(seed=0, limit=6)
    assert (len(orders), result.possible) == (6, 159)
    assert len({fault.line for fault in result.faults}) == 4
    assert Counter(fault.kind for fault in result.faults if fault.phase == "forward").total() == 3
    assert orders == sampled(seed=0, limit=6)[1] != sampled(seed=1, limit=6)[1]


def test_a_large_enough_limit_tries_every_fault_once():
    _, orders = sampled(seed=0, limit=1000)
    assert len(orders) == len({str(order) for order in orders}) == 159


def test_a_test_that_cannot_be_repeated_is_not_called_strong():
    with pytest.warns(UserWarning, match="test_x was not audited"):
        assert audit(lambda order: (False, []), nodeid="test_x", seed=0, limit=5).faults == []


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_a_bad_number_of_faults_is_refused(count, capsys):
    assert main(["audit", f"--faults={count}"]) == 4
    assert "a whole number from 1 up" in capsys.readouterr().err
