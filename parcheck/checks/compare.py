"""Hold an observation to its reference. Pure, and on the root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from parcheck.checks.overrides import Overrides
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest, judge
from parcheck.judge.outcome import Outcome
from parcheck.observation import NORM, Observation
from parcheck.oracle.reference import Reference

WEIGHTS = Subject("update", "the weights")

_DRIFT = "replicas with the same weights and gradients took different steps, and will drift apart."


def compare(observation: Observation, reference: Reference, overrides: Overrides) -> list[Outcome]:
    """A step's update is compared only if its loss and gradients are right."""
    if len(set(observation.skipped)) > 1:
        pairs = zip(observation.grid.ranks, observation.skipped, strict=True)
        ranks = [rank for rank, skipped in pairs if skipped]
        words = f"only ranks {ranks} skipped the step. All ranks must agree on an overflow."
        return [Outcome.failure(WEIGHTS, "replicas-differ", words)]
    outcomes = list(_results(observation, reference, overrides))
    if not any(outcome.failed for outcome in outcomes):
        outcomes += _updates(observation, reference, overrides)
    return outcomes


def compare_tensor(sharded: Sharded, baseline: Baseline, overrides: Overrides) -> Outcome:
    if overrides.ignores(sharded.subject):
        return Outcome.noted(sharded.subject, "ignored")
    baseline.tolerance = overrides.tolerance(sharded.subject)
    return Outcome.of(judge(sharded, baseline))


def _results(
    observation: Observation, reference: Reference, overrides: Overrides
) -> Iterator[Outcome]:
    for subject in observation.outputs:
        if overrides.ignores(subject) and subject not in observation.results:
            yield Outcome.noted(subject, "ignored")
    overflowed = any(observation.skipped) and not all(
        piece is None or piece.isfinite().all()
        for gradient in observation.gradients.values()
        for piece in gradient.pieces
    )
    untied = _untied(observation, reference)
    for subject, sharded in observation.results.items():
        if overflowed and subject.kind == "gradient":
            continue
        baseline = reference.baselines[subject]
        # A result may be rounded to the test's dtype where the oracle's is not, but to no less.
        if baseline.dtype is not None and sharded.dtype in reference.dtypes:
            baseline.dtype = coarsest(baseline.dtype, sharded.dtype)
        outcome = compare_tensor(sharded, baseline, overrides)
        copies = next((names for names in untied if subject.of in names), None)
        yield outcome.because("untied-weights", _are_untied(copies)) if copies else outcome
    # A tied weight may have copies, but only their gradients can show that they stay equal.
    for copies in untied if not observation.upstream else ():
        holders = [observation.placements[Subject("weight", name)] for name in copies]
        if any(first.held and second.held for first, second in zip(*holders[:2], strict=True)):
            subject = Subject("weight", copies[1])
            yield Outcome.failure(subject, "untied-weights", _are_untied(copies))


def _untied(observation: Observation, reference: Reference) -> list[list[str]]:
    """For each parameter that the ranks hold as several, the names of those."""
    listed = {subject.of for subject in observation.placements if subject.kind == "weight"}
    copies = ([name for name in tie if name in listed] for tie in reference.ties)
    return [names for names in copies if len(names) > 1]


def _are_untied(copies: Sequence[str]) -> str:
    return (
        f"{' and '.join(copies)} are one parameter in the oracle, but separate on the "
        "ranks. Tie them again after sharding, or add their gradients up."
    )


def _updates(step: Observation, reference: Reference, overrides: Overrides) -> Iterator[Outcome]:
    for subject, baseline in reference.updates:
        if subject == NORM and step.norm is not None:
            yield (outcome := compare_tensor(step.norm, baseline, overrides))
            if outcome.failed:
                return
            continue
        before, after = (each[Subject("weight", subject.of)] for each in (step.before, step.after))
        outcome = compare_tensor(_difference(subject, before, after), baseline, overrides)
        if step.skipped[0]:
            yield outcome.because("wrong-update", "the step was skipped, yet it changed.")
            continue
        yield outcome
        sources = before, step.results[Subject("gradient", subject.of)]
        drifted = len(after.versions()) > max(len(each.versions()) for each in sources)
        if drifted and outcome.record.verdict not in ("fail", "ignored"):
            replicas = Subject("replicas", f"weight {subject.of}")
            yield Outcome.failure(replicas, "replicas-differ", _DRIFT)


def _difference(subject: Subject, before: Sharded, after: Sharded) -> Sharded:
    made: dict[tuple[int, int], Tensor] = {}
    pieces: list[Tensor | None] = []
    for old, new in zip(before.pieces, after.pieces, strict=True):
        if old is None or new is None or old.shape != new.shape:
            pieces.append(new)
            continue
        if (key := (id(old), id(new))) not in made:
            made[key] = new.double() - old.to(new.device).double()
        pieces.append(made[key])
    return replace(after, subject=subject, pieces=pieces, stored=after.dtype)
