"""Whether the ranks hold a model that can be paired with the one at one rank, and start alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from parcheck.core.outcome import Outcome
from parcheck.judge import Baseline
from parcheck.judge.case import Subject, judge
from parcheck.launch.failure import group_by, name_ranks
from parcheck.results import Kind
from parcheck.script import CannotTell
from parcheck.script.causes import failure, quoting
from parcheck.script.recording import MADE_GROUP, SENT, ScriptRecording
from parcheck.script.store import Store

_BY_TEST = "parcheck script does not follow that: declare the layouts in a check_training test."
_UNEQUAL_START = (
    "the ranks' copies differ before the first step. Seed the model alike on every rank, or "
    "broadcast its weights."
)
STEPS, MODE = Subject(Kind.STEPS, "number of steps"), Subject(Kind.MODE, "training mode")


def trained(recording: ScriptRecording) -> dict[str, list[int]]:
    """The shape of each parameter that was stepped with a gradient."""
    gradients = (each for step in recording.steps for each in step.gradients.items())
    return {name: piece.full_shape for name, piece in gradients if piece}


def refuse_pipeline(ranks: Sequence[ScriptRecording]) -> None:
    called = {frozenset(step.activations) for rank in ranks for step in rank.steps[:1]}
    is_staged = len(called) > 1 or not all(rank.steps for rank in ranks)
    if is_staged and any(SENT in rank.seen for rank in ranks):
        raise CannotTell(f"the ranks run different stages of a pipeline. {_BY_TEST}")


def refuse_unpaired(ranks: Sequence[ScriptRecording], own: ScriptRecording) -> None:
    if not any(MADE_GROUP in rank.seen for rank in ranks):
        raise CannotTell(
            "the script never made a process group, so each rank trained on its own. Give it the "
            "arguments that turn on its distributed training."
        )
    if not trained(own):
        raise CannotTell(
            "no gradient was seen: when the optimizer stepped, none of its parameters had one. "
            "Make the optimizer from the parameters that the model has once it is wrapped."
        )
    aliases = {name for names in own.ties for name in names}
    for number, rank in enumerate(ranks):
        state = rank.states[0]
        for name, shape in trained(own).items():
            if name not in state:
                raise CannotTell(
                    f"rank {number} has no {name}, so the model is split between the ranks by "
                    f"hand, or its weights are flattened. {_BY_TEST}"
                )
            if state[name].full_shape != shape:
                raise CannotTell(
                    f"{name} is {state[name].full_shape} on rank {number} and {shape} at one rank, "
                    f"so it is sharded by hand. {_BY_TEST}"
                )
        if extra := trained(rank).keys() - own.states[0].keys() - aliases:
            raise CannotTell(
                f"rank {number} trains {min(extra)}, which one rank has not. {_BY_TEST}"
            )


def compare_start(
    ranks: Sequence[ScriptRecording], own: ScriptRecording, store: Store
) -> Iterator[Outcome]:
    """Replicas must start from the same bits. Copies that training never calls may differ."""
    counts = group_by(range(len(ranks)), lambda rank: len(ranks[rank].steps))
    if len(counts) > 1:
        taken = ", ".join(f"{name_ranks(group)} {len(ranks[group[0]].steps)}" for group in counts)
        yield failure(STEPS, "replicas-differ", f"the ranks took different numbers: {taken}.")
        return
    if len({tuple(len(step.microbatches) for step in rank.steps) for rank in ranks}) > 1:
        name = next(iter(trained(own)))
        last = store.sharded(Subject(Kind.WEIGHT, name), [rank.states[-1][name] for rank in ranks])
        if len(last.versions()) > 1:
            words = (
                "the ranks step at different times, and drift apart. Skip a step on all or none."
            )
            yield failure(STEPS, "replicas-differ", words)
            return
    for number, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=True), 1):
        modes = [set(step.in_eval_mode) for step in steps]
        if apart := set.union(*modes) - set.intersection(*modes):
            where = name_ranks(rank for rank, mode in enumerate(modes) if min(apart) in mode)
            words = f"in step {number}, {min(apart)} is in eval mode on {where} only."
            yield failure(MODE, "replicas-differ", f"{words} Call model.train() there.")
            return
    for names in own.ties:
        if len(copies := [name for name in names if name in ranks[0].states[0]]) > 1:
            words = (
                f"{' and '.join(copies)} are one parameter at one rank, but separate on the "
                "ranks. Tie them again after sharding."
            )
            yield failure(Subject(Kind.WEIGHT, copies[1]), "untied-weights", words)
    used = {name for rank in ranks for name in [*rank.used, *trained(rank)]}
    used -= set(ranks[0].buffers)  # which may hold the rank's own positions or mask
    for name in filter(used.__contains__, ranks[0].states[0]):
        subject, pieces = Subject(Kind.WEIGHT, name), [rank.states[0].get(name) for rank in ranks]
        if len({str(piece.full_shape) for piece in pieces if piece}) > 1:
            continue
        if len((held := store.sharded(subject, pieces)).versions()) == 1:
            yield Outcome.noted(subject, "pass")
        else:
            outcome = Outcome.of(judge(held, Baseline(held.full(), None)))
            yield outcome.because(quoting("replicas-differ", _UNEQUAL_START))
