"""Code that passes on gloo gets a warning if it cannot work under NCCL, and only then."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck.report import store

SAMPLES = Path(__file__).with_name("gloo_only_tests.py")
LINE = r"at \S*gloo_only_tests.py:\d+"
EXPECTED = {
    "tags_out_of_order": rf"ignores tags.*\n.*tag 1\) {LINE}\n.*tag 2\) {LINE}",
    "batched_send_meets_plain_receive": rf"(?s){LINE}.*batch both or neither",
    "unbatched_ring": "(?s)rank 0 -> rank 1 -> rank 2 -> rank 0.*first call",
    "first_batch_leaves_a_rank_out": "needs all its members",
    "receive_from_anyone": "names no source",
    "bitwise_reduction": "no BOR",
    "sparse_gradients": "no sparse tensors",
    "tags_on_a_gloo_group": None,
    "tags_where_gloo_is_meant": None,
    "eager_group_has_one_communicator": None,
    "batches_of_two_ranks": None,
    "chain_of_sends": None,
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    out = tmp_path_factory.mktemp("reports")
    command = [sys.executable, "-m", "parcheck", "run", str(SAMPLES), "--device", "cpu"]
    subprocess.run([*command, "--out", str(out)], capture_output=True, timeout=600, check=False)
    cells = store.load(out / "results.json").cells
    return {re.search(r"::test_(\w+)", cell.nodeid)[1]: cell for cell in cells}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_warning_says_why(cells, name):
    cell = cells[name]
    assert cell.status == ("weak" if name == "receive_from_anyone" else "pass"), cell.message
    if EXPECTED[name] is None:
        assert cell.warnings == []
    else:
        (warning,) = cell.warnings
        assert "cannot under NCCL" in warning and re.search(EXPECTED[name], warning), warning
