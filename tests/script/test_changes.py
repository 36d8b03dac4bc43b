"""Two commands at one rank: other arguments, another commit, another interpreter."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.errors import CannotTell, Reason
from parcheck.results import Cause
from parcheck.script.pairing.renaming import match

AGAINST_PLAIN = "--world 1 --one-rank-args '' changes.py"


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("", "only tests whether it repeats itself"),
        ("recompute", "PASS: it has the same bits for 3 optimizer steps and the end of an epoch ["),
        ("accumulate", "within rounding for 3 optimizer steps and the end of an epoch, with dropo"),
        ("fused", "block.both.weight with block.gate.weight + block.up.weight"),
        ("compile", "one process, compiled"),
        ("compiled-step", "one process, compiled"),
    ],
)
def test_a_change_that_alters_nothing_passes(script, change, shown):
    answer = script(f"{AGAINST_PLAIN} {change}")
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert shown in answer.text


@pytest.mark.parametrize(
    ("change", "cause", "claim"),
    [
        ("recompute other-masks", Cause.WRONG_DRAW, Claim.REDRAWN),
        ("recompute other-masks accumulate", Cause.WRONG_DRAW, Claim.REDRAWN),
        ("accumulate undivided", Cause.ACCUMULATION, None),
        ("fused swapped", None, None),
        ("compile miscompiled", Cause.COMPILED, Claim.RIGHT_UNCOMPILED),
        ("longer-prompt", Cause.DIFFERENT_SAMPLES, Claim.SAME_BUT),
        ("other-texts", Cause.DIFFERENT_SAMPLES, Claim.OTHER_DATA),
    ],
)
def test_a_change_that_alters_training_fails(script, change, cause, claim):
    answer = script(f"--steps 1 {AGAINST_PLAIN} {change}")
    assert answer.code == 1 and "FAIL: training has changed" in answer.text, answer.text
    assert cause in (None, answer.cell["cause"]), answer.text
    assert claim is None or says(answer.text, claim), answer.text
    assert "rank" not in answer.cell["message"].partition("rerun")[0], answer.text


def test_mending_a_recomputation_with_other_masks_is_a_change(script):
    answer = script("--world 1 --steps 1 --one-rank-args 'recompute other-masks' changes.py")
    assert answer.code == 1 and says(answer.text, Claim.REDRAWN_BY_ORACLE), answer.text


def test_a_forward_change_that_the_loss_hides_is_found_in_the_forward_pass(script):
    answer = script(f"--steps 1 {AGAINST_PLAIN} tilted")
    assert answer.code == 1 and "the loss matches" in answer.text, answer.text
    assert answer.cell["cause"] != Cause.WRONG_BACKWARD and says(answer.text, Claim.BEFORE_CALL)


def test_micro_batches_that_count_unequally_are_named(script):
    answer = script("--world 1 --steps 1 --one-rank-args unequal changes.py unequal accumulate")
    assert (answer.code, answer.cell["cause"]) == (1, Cause.LOCAL_STATISTIC), answer.text
    assert "rank" not in answer.cell["message"].partition("rerun")[0], answer.text


def cuts(total):
    inner = st.sets(st.integers(1, total - 1), max_size=4).map(sorted)
    return inner.map(lambda at: [b - a for a, b in zip([0, *at], [*at, total], strict=True)])


@settings(derandomize=True, deadline=None)
@given(cuts(12), cuts(12))
def test_weights_are_paired_so_that_each_pair_has_the_same_rows(ours, theirs):
    tested, oracle = ({f"w{at}": (n, 5) for at, n in enumerate(rows)} for rows in (ours, theirs))
    matches = match(tested, oracle)
    assert [name for each in matches for name in each.tested] == list(tested)
    assert [name for each in matches for name in each.oracle] == list(oracle)
    for each in matches:
        assert sum(tested[n][0] for n in each.tested) == sum(oracle[n][0] for n in each.oracle)


def test_a_weight_with_no_counterpart_is_named():
    with pytest.raises(CannotTell, match="the oracle's bias has no counterpart") as caught:
        match({"new": (4, 2)}, {"old": (4, 2), "bias": (4,)})
    assert caught.value.reason == Reason.UNPAIRED


TRAIN = """
import json, torch
from layers import activation
torch.manual_seed(0)
data = torch.tensor(json.load(open("data/points.json"))) * json.load(open("settings.json"))
model = torch.nn.Linear(2, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in data:
    optimizer.zero_grad()
    activation(model(x)).square().mean().backward()
    optimizer.step()
open("settings.json", "w").write("lost")
"""
LAYERS = "def activation(x):\n    return x.tanh() * {}\n"


@pytest.fixture
def project(script):
    Path("train.py").write_text(TRAIN)
    Path("settings.json").write_text("1.0")
    Path("data").mkdir()
    Path("data/points.json").write_text(json.dumps([[[n, 1.0], [0.5, -n]] for n in range(3)]))


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *words])


def contents():
    files = (path for path in Path().rglob("*") if path.is_file() and "reports" not in path.parts)
    return {path: path.read_bytes() for path in files}


def test_the_oracle_runs_a_commits_code_on_untracked_data(script, project, monkeypatch):
    Path("src").mkdir()
    Path("src/layers.py").write_text(LAYERS.format(1))
    monkeypatch.syspath_prepend(Path("src").resolve())  # as an editable install does
    monkeypatch.syspath_prepend(Path.cwd().parent)
    git("init", "-q")
    git("add", "train.py", "settings.json", "src")
    git("commit", "-qm", "first")
    assert "the same bits" in script("--world 1 --oracle-commit HEAD train.py").text
    Path("src/layers.py").write_text(LAYERS.format(2))
    before = contents()
    answer = script("--world 1 --oracle-commit HEAD train.py")
    assert (answer.code, answer.cell["cause"]) == (1, Cause.SCALED), answer.text
    assert contents() == before
    assert "there is no commit 'nothing'" in script("--oracle-commit nothing train.py").text
    git("add", "odd.py")
    assert "has no odd.py" in script("--oracle-commit HEAD odd.py").text


def test_the_oracle_runs_under_a_python_without_parcheck(project, tmp_path):
    venv.create(tmp_path / "old", symlinks=True)
    command = [sys.executable, "-m", "parcheck", "script", "--world", "1", "--oracle-python"]
    command += [str(tmp_path / "old/bin/python"), "train.py"]
    assert "needs torch numpy" in subprocess.run(command, capture_output=True, text=True).stderr

    (packages,) = tmp_path.glob("old/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in ("parcheck", "msgspec", "pytest", "rich", ".pth")):
            (packages / path.name).symlink_to(path)
    Path("layers.py").write_text(
        "import sys\n" + LAYERS.format("(2 if sys.prefix.endswith('old') else 1)")
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "changed (scaled)" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--oracle-commit main odd.py", "there is no git repository here"),
        ("--oracle-python nowhere/python odd.py", "there is no program nowhere/python"),
        ("--oracle-python true odd.py", "does not run as a Python 3"),
    ],
)
def test_a_side_that_cannot_be_had_is_refused(script, words, shown):
    answer = script(words)
    assert answer.code == 4 and shown in answer.text
