"""The runs and comparisons that it takes to reach a verdict on a script, in their order."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from parcheck.launch.failure import Failure
from parcheck.results import Comparison
from parcheck.script import CannotTell, quoted, structure
from parcheck.script.controls import Undealt
from parcheck.script.dealing import Dealer
from parcheck.script.findings import Findings
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import ASKED_FOR_GPUS, NO_STEP
from parcheck.script.runs import ScriptRun, ScriptRunner
from parcheck.script.samples import compare_samples
from parcheck.script.schedule import compare_rates
from parcheck.script.start import identical_shards, unlike_one_rank
from parcheck.script.store import Store
from parcheck.script.training import Training

# Errors that come from the machine: from standing the CPU in for GPUs, or from sharing one.
_OF_THE_MACHINE = {
    "cpu": re.compile(r"(?i)cuda|nccl|\bgpus?\b|accelerator|gloo.* not support"),
    "cuda": re.compile(r"(?i)out of memory|invalid device ordinal"),
}


def reach(runner: ScriptRunner, findings: Findings, device: str) -> None:
    """Fill in `findings`, or raise CannotTell."""
    try:
        _reach(runner, findings, device)
    except Undealt as reason:
        if not reason.maker or runner.request.batches:
            raise
        runner.request.batches, findings.comparisons = reason.maker, []
        _reach(runner, findings, device)


def _reach(runner: ScriptRunner, findings: Findings, device: str) -> None:
    run = _on_ranks(runner)
    ranks, request = run.recordings, runner.request
    findings.notes = [
        *dict.fromkeys(n for rank in ranks for n in rank.notes),
        *run.attempt.warnings,
    ]
    if run.refusal:
        raise CannotTell(run.refusal)
    if run.failure:
        _refuse_unrelated(run.failure, runner, device)
        findings.failure = run.failure
        return
    structure.refuse_pipeline(ranks)
    if not any(rank.steps for rank in ranks):
        raise CannotTell(f"{NO_STEP}{quoted(run.last_words())}")
    findings.steps = len(ranks[0].steps)

    one_rank, store = OneRank(runner), Store(runner.store, runner.most_bytes)
    own = one_rank.on_own_data("on its own data")
    structure.refuse_unpaired(ranks, own)
    start = list(structure.compare_start(ranks, own, store))
    if not any(outcome.failed for outcome in start):
        start = list(unlike_one_rank(ranks, own, store, one_rank)) or start
    if not findings.add(start):
        return
    if name := identical_shards(ranks, own, store):
        where = "On a CPU, DTensor does that unless each rank has its own seed." * (device == "cpu")
        findings.notes.append(f"Shards of {name} start with the same values. {where}".strip())
    dealer = Dealer(ranks, own, store)
    if not findings.add([compare_samples(dealer, store, one_rank)]):
        return
    training = Training(request, dealer, one_rank, store, findings, torch.device(device))
    if not all(training.step_matches(step) for step in range(findings.steps)):
        return
    rates = compare_rates(dealer, training.baselines.truth, request.source())
    findings.notes += filter(None, [rates.record.note])
    if findings.add([rates]):
        _refuse_blind(findings.comparisons)


def _on_ranks(runner: ScriptRunner) -> ScriptRun:
    what = f"on {runner.request.world} ranks"
    run = runner.run(what, on_ranks=True)
    has_trained = any(rank.steps for rank in run.recordings)
    if not has_trained and any(ASKED_FOR_GPUS in rank.seen for rank in run.recordings):
        runner.pretend_gpus = True
        return runner.run(f"{what}, told that it has GPUs", on_ranks=True)
    return run


def _refuse_unrelated(failure: Failure, runner: ScriptRunner, device: str) -> None:
    """An error that has nothing to do with the number of ranks is no verdict."""
    if failure.unraised is None and _OF_THE_MACHINE[device].search(failure.headline):
        raise CannotTell(f"the script needs GPUs that this machine has not:{quoted(failure.text)}")
    if failure.unraised is None or failure.cause == "crash":
        alone = runner.run("at one rank", data_only=True).failure
        if alone and _ending(alone) == _ending(failure):
            raise CannotTell(f"the script fails at one rank too:{quoted(alone.text)}")


def _ending(failure: Failure) -> tuple[str, str] | None:
    """How and where the first rank failed."""
    ended = (rank for rank in failure.ranks if rank.ending not in ("waiting", "finished"))
    return next(((rank.ending, rank.stack) for rank in ended), None)


def _refuse_blind(comparisons: Sequence[Comparison]) -> None:
    verified = {each.kind for each in comparisons if each.verdict == "pass" and each.detects}
    if "gradient" not in verified:
        raise CannotTell("every gradient is zero, or no larger than its rounding. Check the loss.")
    if "update" not in verified:
        raise CannotTell(
            "the gradients match, but no update is larger than the weights' rounding. Raise "
            "--steps past the start of the warm-up, or raise the learning rate."
        )
