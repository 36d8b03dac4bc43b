"""Whether an error on the ranks is the script's own fault, or the machine's or parcheck's."""

from __future__ import annotations

import re

from parcheck.containment import refusals
from parcheck.errors import CannotTell, Reason
from parcheck.launch.failure import Failure
from parcheck.results import Cause
from parcheck.script.one_rank import OneRank
from parcheck.script.runs import EpochEnd

# Errors that come from the machine: from standing the CPU in for GPUs, or from sharing one.
_OF_THE_MACHINE = {
    "cpu": re.compile(
        r"(?i)cuda|nccl|\bgpus?\b|accelerator|(gloo|cpu).* not (support|have|impl)"
        r"|not implemented|on a cpu"
        r"|Pair is not connected .* <--> \[none\]"  # a send to oneself, which NCCL allows
    ),
    "cuda": re.compile(r"(?i)out of memory|invalid device ordinal"),
}
_WHOLE_EPOCH = "To check a whole one, give it less data, and more --steps than an epoch has."


def refuse_unrelated(failure: Failure, device: str, one_rank: OneRank) -> None:
    """Give no verdict on an error that the oracle has too, or that a GPU would not have."""
    if _is_of_the_machine(failure, device):
        words = "the script needs GPUs that this machine has not:"
        raise CannotTell(Reason.NEEDS_GPUS, words, failure.text)
    if failure.unraised is None or failure.cause == Cause.CRASH:
        alone = one_rank.failure()
        if alone and _place(alone) == _place(failure):
            words = f"the script fails {one_rank.where} too:"
            raise CannotTell(Reason.FAILS_AT_ONE_RANK, words, alone.text)


def excuse(ending: EpochEnd, device: str, one_rank: OneRank) -> str:
    """Say why the end of an epoch shows nothing. It is empty if it does, be it a failure."""
    failure = ending.failure
    if refusal := next((each.refusal for each in ending.recordings if each.refusal), None):
        return refusal[1].partition("\n")[0]
    if failure is None:
        has_ended = all(each.has_ended_epoch for each in ending.recordings)
        return "" if has_ended else "the script did not ask its loader for another batch."
    if ending.refusals:
        return refusals.explain(ending.refusals)
    if failure.cause == Cause.TIMEOUT:
        return "it takes too long."
    if failure.unraised is None and "StopIteration" in failure.headline:
        return f"the script takes its batches with next(), and expects no end. {_WHOLE_EPOCH}"
    is_error = failure.unraised is None or failure.cause == Cause.CRASH
    if _is_of_the_machine(failure, device) or (is_error and not one_rank.past_an_epoch()):
        error = failure.headline.rstrip(".")
        return f"the script does not expect one that is cut short ({error}). {_WHOLE_EPOCH}"
    return ""


def _is_of_the_machine(failure: Failure, device: str) -> bool:
    return failure.unraised is None and bool(_OF_THE_MACHINE[device].search(failure.headline))


def _place(failure: Failure) -> tuple[str, list[str]] | None:
    """Say how the first rank failed, and at which lines. Two commits lie in two folders."""
    for rank in failure.ranks:
        if rank.ending not in ("waiting", "finished"):
            return rank.ending, [line for line in rank.stack.splitlines() if "File " not in line]
    return None
