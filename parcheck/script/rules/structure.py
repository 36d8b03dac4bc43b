"""Whether the ranks hold a model that can be paired with the one at one rank, and keep in step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.core.pairing import Holdings
from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Subject
from parcheck.launch.failure import group_by, name_ranks
from parcheck.results import Cause, Kind
from parcheck.script.pairing.names import pattern_of
from parcheck.script.recording import Habit, ScriptRecording, are_apart
from parcheck.script.step import Recordings
from parcheck.verify.compare import are_untied

_STEPS, MODE = Subject(Kind.STEPS, "number of steps"), Subject(Kind.MODE, "training mode")
DROPOUT = Subject(Kind.DRAW, "dropout")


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


def require_training(runs: Recordings) -> None:
    if len(runs.ranks) > 1 and not any(Habit.MAKES_GROUP in rank.habits for rank in runs.ranks):
        raise CannotTell(
            Reason.NO_PROCESS_GROUP,
            "the script never made a process group, so each rank ran on its own. Give it the "
            "arguments that turn on its distributed training.",
        )
    if not (runs.own.trained() or runs.own.infers):
        raise CannotTell(
            Reason.NO_GRADIENT,
            "no gradient was seen: when the optimizer stepped, none of its parameters had one. "
            "Make the optimizer from the parameters that the model has once it is wrapped.",
        )


def require_pairing(runs: Recordings) -> None:
    """Refuse ranks that use weights which one rank has not."""
    pairing = runs.pairing
    for rank, recording in enumerate(runs.ranks):
        used = recording.called() if runs.own.infers else set(recording.trained())
        if extra := [name for name in pairing.extra if name in used]:
            missing = [name for name in pairing.missing if name in runs.own.called()]
            lacks = f", and no rank has {_listed(missing, pairing.oracle)}" if missing else ""
            raise CannotTell(
                Reason.UNPAIRED,
                f"rank {rank} has {_listed(extra, recording.holdings)}, which one rank has not"
                f"{lacks}. Give --one-rank-args with which it builds the same model.",
            )


def refuse_growth(runs: Recordings) -> None:
    """Refuse local layers or experts that have one rank's names because each rank has as many."""
    if not all(rank.steps for rank in runs.ranks):
        return
    starts = [rank.states[0] for rank in runs.ranks]
    gradients = [rank.steps[0].gradients for rank in runs.ranks]
    local = [name for name in runs.own.trained() if are_apart(name, starts)]
    if any(
        len({runs.store.get(own[n].key).dtype for own in starts if n in own}) > 1 for n in local
    ):
        return
    unreduced = [name for name in runs.own.trained() if are_apart(name, gradients)]
    if runs.stages:
        is_growth = all(len({own[n] for own in runs.stages if n in own}) > 1 for n in local)
    else:
        is_growth = not runs.cut_by_hand and {*local} <= {*unreduced} < {*runs.own.trained()}
    if local and is_growth and all(pattern_of(name) != name for name in local):
        raise CannotTell(
            Reason.UNPAIRED,
            f"each rank has {_listed(local, runs.own.holdings)} with values of its own, as if the "
            "model grew with the world. Give --one-rank-args with which one rank builds all of it.",
        )


def _listed(names: Sequence[str], holdings: Holdings) -> str:
    shown = ", ".join(f"{name} {list(holdings[name].shape)}" for name in names[:3])
    return f"{shown} and {len(names) - 3} more" if names[3:] else shown


def compare_ranks(runs: Recordings) -> Iterator[Outcome]:
    """Find ranks that step at other times or in another mode, or that lack or tie other weights."""
    needed = runs.own.called() if runs.own.infers else set(runs.own.trained())
    for name in (name for name in runs.pairing.missing if name in needed):
        finding = Finding(Cause.MISSING_TENSOR, [Claim.HELD_BY_NONE()])
        yield Outcome.failure(Subject(Kind.WEIGHT, name), finding)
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
        yield Outcome.failure(DROPOUT, Finding(Cause.WRONG_DRAW, [fact]))


def compare_recomputation(runs: Recordings) -> Iterator[Outcome]:
    """Find masks that one side alone draws anew in backward. With dropout off, none would show."""
    redraws = any(Habit.REDRAWS in rank.habits for rank in runs.ranks)
    if redraws != (Habit.REDRAWS in runs.own.habits):
        claim = Claim.REDRAWN if redraws else Claim.REDRAWN_BY_ORACLE
        yield Outcome.failure(DROPOUT, Finding(Cause.WRONG_DRAW, [claim()]))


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
        training = (step.magnitudes.keys() - mode for step, mode in zip(steps, modes, strict=True))
        if apart := set.union(*modes) & set().union(*training):
            where = name_ranks(rank for rank, mode in enumerate(modes) if min(apart) in mode)
            return Claim.EVAL_MODE(step=number, module=min(apart), ranks=where)
    return None
