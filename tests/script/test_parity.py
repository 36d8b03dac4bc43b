"""The same faults get the same status and cause from check_training and from `parcheck script`."""

import runpy
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed.device_mesh import init_device_mesh

from parcheck import Mismatch, Shard, check_training, dist_test
from parcheck.checks import scope
from parcheck.results import Cause

PARITY = Path(__file__).with_name("scripts") / "parity.py"
# The case, and then the status, the cause and what the message must name.
CASES = [
    ("right", "pass", "", ""),
    ("frozen", "fail", Cause.FROZEN_PARAMETER, "0.weight"),
    ("tied", "fail", Cause.TIED_WEIGHTS, "2.weight"),
    ("untied", "fail", Cause.UNTIED_WEIGHTS, "2.weight"),
    ("uncleared", "fail", Cause.ACCUMULATION, "step 2"),
    ("setting", "fail", Cause.WRONG_UPDATE, "weight decay 0.01"),
    ("axis", "fail", Cause.MISSING_REDUCTION, '"sp"'),
    ("summed", "fail", Cause.SCALED, "4 times"),
    ("dtype", "fail", Cause.WRONG_DTYPE, "float64"),
    ("loss", "fail", Cause.UNEXPLAINED, "loss"),
    ("coarse", "weak", "", "update"),
]
both_ways = pytest.mark.parametrize(("case", "status", "cause", "named"), CASES)


@dist_test(world=4)
@both_ways
def test_by_check_training(ctx, case, status, cause, named):
    if ctx.device.type != "cpu":
        pytest.skip("the script is written for the CPU")
    parity = SimpleNamespace(**runpy.run_path(str(PARITY)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    # In a scope of its own, a weak check warns every rank, and leaves this test a plain pass.
    with scope.entered(scope.Scope()) as own, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            check_training(
                parity.Loop(case, mesh),
                parity.build(case, is_parallel=False),
                parity.batches(case),
                loss=parity.loss_of,
                optimizer=partial(parity.optimizer_of, case),
                input_layouts=Shard(0, axis=("dp", "sp")),
                mesh=mesh,
            )
        except Mismatch as mismatch:
            found, message = ("fail", mismatch.cause), str(mismatch)
        else:
            is_weak = any(each.verdict in ("weak", "blind") for each in own.comparisons)
            found = ("weak" if is_weak else "pass", "")
            message = " ".join(str(each.message) for each in warned)
    if ctx.rank == 0:
        assert found == (status, cause) and named in " ".join(message.split()), message


@both_ways
def test_by_script(script, case, status, cause, named):
    answer = script(f"--world 4 --device cpu parity.py {case}")
    assert (answer.cell["status"], answer.cell["cause"]) == (status, cause), answer.text
    assert named in " ".join(answer.cell["message"].split()), answer.text
