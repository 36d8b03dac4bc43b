"""Whether the ranks hold a model that can be paired with the one at one rank, and keep in step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Subject
from parcheck.launch.failure import group_by, name_ranks
from parcheck.results import Cause, Kind
from parcheck.script.recording import Habit, ScriptRecording
from parcheck.script.step import Recordings
from parcheck.verify.compare import are_untied

_BY_TEST = "parcheck script does not follow that: declare the layouts in a check_training test."
_STEPS, MODE = Subject(Kind.STEPS, "number of steps"), Subject(Kind.MODE, "training mode")
_DROPOUT = Subject(Kind.DRAW, "dropout")


def refuse_pipeline(ranks: Sequence[ScriptRecording]) -> None:
    called = {frozenset(step.squares) for rank in ranks for step in rank.steps[:1]}
    is_staged = len(called) > 1 or not all(rank.steps for rank in ranks)
    if is_staged and any(Habit.SENDS in rank.habits for rank in ranks):
        words = f"the ranks run different stages of a pipeline. {_BY_TEST}"
        raise CannotTell(Reason.PIPELINE, words)


def refuse_fallback(ranks: Sequence[ScriptRecording]) -> None:
    """Refuse a script that may wrap its model on GPUs alone, and here has reduced nothing."""
    first, steps = ranks[0], [step for rank in ranks for step in rank.steps[:1]]
    may_fall_back = {Habit.ASKS_FOR_GPUS, Habit.NAMES_WRAPPER, Habit.MAKES_GROUP} <= first.habits
    if may_fall_back and len(steps) > 1 and not first.parallelism:
        gradients = [[step.gradients.get(name) for step in steps] for name in first.trained()]
        if all(len({each and each.key for each in own}) == len(steps) for own in gradients):
            words = (
                "having found no GPU, the script does not wrap its model: each rank trains alone."
            )
            raise CannotTell(Reason.NEEDS_GPUS, words)


def require_pairing(runs: Recordings) -> None:
    """Require every rank to hold each trained weight, whole or as an engine's shard."""
    pairing, trained = runs.pairing, runs.own.trained()
    if len(runs.ranks) > 1 and not any(Habit.MAKES_GROUP in rank.habits for rank in runs.ranks):
        raise CannotTell(
            Reason.NO_PROCESS_GROUP,
            "the script never made a process group, so each rank trained on its own. Give it the "
            "arguments that turn on its distributed training.",
        )
    if not trained:
        raise CannotTell(
            Reason.NO_GRADIENT,
            "no gradient was seen: when the optimizer stepped, none of its parameters had one. "
            "Make the optimizer from the parameters that the model has once it is wrapped.",
        )
    for name in trained:
        shape = pairing.oracle[name].shape
        for rank, holding in enumerate(pairing.holdings(name)):
            if holding is None:
                raise _by_hand(
                    f"rank {rank} has no {name}, so the model is split between the ranks by hand, "
                    "or its weights are flattened."
                )
            if holding.shape != shape:
                raise _by_hand(
                    f"{name} is {list(holding.shape)} on rank {rank} and {list(shape)} at one "
                    "rank, so it is sharded by hand."
                )
    for rank, recording in enumerate(runs.ranks):
        if extra := set(recording.trained()).intersection(pairing.extra):
            raise _by_hand(f"rank {rank} trains {min(extra)}, which one rank has not.")


def _by_hand(words: str) -> CannotTell:
    return CannotTell(Reason.SHARDED_BY_HAND, f"{words} {_BY_TEST}")


def compare_ranks(runs: Recordings) -> Iterator[Outcome]:
    """Find ranks that step at other times or in another mode, or that tie other weights."""
    if fact := _out_of_step(runs):
        yield Outcome.failure(_STEPS, Finding(Cause.REPLICAS_DIFFER, [fact]))
    elif fact := in_other_modes(runs.ranks):
        yield Outcome.failure(MODE, Finding(Cause.REPLICAS_DIFFER, [fact]))
    for copies in runs.pairing.untied:
        yield Outcome.failure(Subject(Kind.WEIGHT, copies[1]), are_untied(copies))
    for names in runs.pairing.tied:
        if not set(names).isdisjoint(runs.own.trained()):
            finding = Finding(Cause.TIED_WEIGHTS, [Claim.TIED(names=names)])
            yield Outcome.failure(Subject(Kind.WEIGHT, names[1]), finding)


def compare_dropout(runs: Recordings) -> Iterator[Outcome]:
    """Compare its rates, which a run without its masks does not show."""
    rates, own = set().union(*(rank.dropout_rates for rank in runs.ranks)), runs.own.dropout_rates
    if rates != own and not any(run.compiles for run in (runs.own, *runs.ranks)):
        fact = Claim.OTHER_DROPOUT(rates=sorted(rates) or [0], own=sorted(own) or [0])
        yield Outcome.failure(_DROPOUT, Finding(Cause.WRONG_DRAW, [fact]))


def _out_of_step(runs: Recordings) -> Fact | None:
    ranks = runs.ranks
    groups = group_by(range(len(ranks)), lambda rank: len(ranks[rank].steps))
    if len(groups) > 1:
        counts = [f"{name_ranks(group)} {len(ranks[group[0]].steps)}" for group in groups]
        return Claim.OTHER_STEP_COUNTS(counts=counts)
    if len({tuple(len(step.microbatches) for step in rank.steps) for rank in ranks}) > 1:
        last = runs.state(Subject(Kind.WEIGHT, runs.own.trained()[0]), -1)
        if len(last.versions()) > 1:
            return Claim.STEP_AT_OTHER_TIMES()
    return None


def in_other_modes(ranks: Sequence[ScriptRecording]) -> Fact | None:
    for number, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=True), 1):
        modes = [set(step.in_eval_mode) for step in steps]
        if apart := set.union(*modes) - set.intersection(*modes):
            where = name_ranks(rank for rank, mode in enumerate(modes) if min(apart) in mode)
            return Claim.EVAL_MODE(step=number, module=min(apart), ranks=where)
    return None
