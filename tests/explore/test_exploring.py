import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from parcheck import Shard, UsageError
from parcheck.explore.inputs import varied
from parcheck.explore.search import Explorer, Trial
from parcheck.explore.variation import KINDS, InputOutline, Variation
from parcheck.layouts import Grid

PARCHECK = sys.executable, "-m", "parcheck"


def test_hidden_faults_are_found_shrunk_and_reproduced(pytester):
    shutil.copy(Path(__file__).with_name("friendly_tests.py"), pytester.path / "test_it.py")
    run = pytester.run(*PARCHECK, "explore", "--tries", "12", "--vary", " Sizes, values,WORLD")
    assert run.ret == 1
    cells = json.loads((pytester.path / "reports/results.json").read_text())["cells"]
    cells = {cell["test"].partition("::")[2]: cell for cell in cells}
    failed = {name: cell["message"] for name, cell in cells.items() if cell["status"] != "pass"}
    assert len(cells) == 15 and len(failed) == 8
    assert cells["test_slightly_wrong"]["status"] == "weak"
    assert "--only values=large" in failed["test_slightly_wrong"]
    assert "fixes a size or the world" in failed["test_shift[hidden]"]
    assert "does not divide by the world" in failed["test_mean[hidden]"]
    assert "lengths of 24 cut to 3" in failed["test_mean[hidden]"]
    exploration = cells["test_mean[hidden]"]["exploration"]
    assert failed["test_mean[hidden]"].startswith(exploration["finding"] + "\n")
    wrong = [each["spelling"] for each in exploration["tried"] if each["is_wrong"]]
    assert "24=3" in exploration["smallest"] and exploration["smallest"] in wrong
    assert "all negative" in failed["test_maximum[hidden]"]
    assert "all negative" in failed["test_zero_is_due"]
    assert "with large values" in failed["test_saturated[hidden]"]
    assert "lost precision" in cells["test_saturated[right]"]["explored"][-1]
    assert "values=masked" in failed["test_masked_shard[hidden]"]
    assert "at world 3" in failed["test_shift[hidden]"]
    assert "as written.\nSmallest failing case: world 2," in failed["test_always_wrong"]
    for report in (run.stdout.str(), (pytester.path / "reports/summary.md").read_text()):
        assert "12 rows a rank" in report
    command = shlex.split(cells["test_shift[hidden]"]["rerun"])
    assert pytester.run(*PARCHECK, *command[1:]).ret == 1


def explorer(fails, tries=30):
    outline = InputOutline({48: 2, 8: 1}, {"large"})

    def run(variation):
        return Trial("silent" if fails(variation) else "passed", "scaled", outline=outline)

    return Explorer(run, (2,), outline, KINDS, tries, "seed")


def test_a_failure_that_a_second_draw_does_not_repeat_is_no_finding():
    assert explorer(lambda each: each == Variation(values="large")).find() is None


def test_a_fault_that_needs_two_variations_is_found_in_the_same_order_each_time():
    first, second = (explorer(lambda v: v.mesh == (3,) and v.values, 60) for _ in range(2))
    assert first.find() == second.find() == Variation((3,), values="large")
    assert list(first.tried) == list(second.tried)


def test_the_work_is_bounded():
    bounded = explorer(lambda each: False, tries=5)
    assert bounded.find() is None and len(bounded.tried) == 5


def test_inputs_that_share_a_length_are_cut_together_and_offsets_are_kept():
    given = torch.randn(6, 4, requires_grad=True), torch.tensor([3, 0, 2, 1, 5, 4]), torch.rand(6)
    variation, outline = Variation(lengths=((6, 5),), values="negative"), InputOutline()
    x, labels, weights = varied(given, (Shard(0), None, None), Grid.of(world=2), variation, outline)
    assert x.shape == (5, 4) and x.requires_grad and x.max() < 0
    assert labels.equal(given[1][:5]) and weights.equal(given[2][:5])
    assert outline.lengths == {6: 2, 4: 1}
    varied(
        (given[0], torch.tensor([0, 2, 6])),
        None,
        Grid.of(world=2),
        variation,
        outline := InputOutline(),
    )
    assert outline.lengths == {4: 1} and "repeated" not in outline.values


def test_a_variation_is_read_as_it_is_written():
    variation = Variation((2, 3), ((48, 47),), "large", 1)
    assert (
        Variation.parse(str(variation))
        == Variation.parse(" World=2X3, 48=47,values=Large,draw=1")
        == variation
    )
    for bad in ("48=49", "values=huge", "world=0", "world=9999", "draw=-1", "x"):
        with pytest.raises(UsageError):
            Variation.parse(bad)
