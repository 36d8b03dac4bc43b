"""Hold an observation to its reference. Pure, and on the root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from torch import Tensor

from parcheck.checks.overrides import Overrides
from parcheck.checks.strength import with_ceiling
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import NORM, Observation
from parcheck.core.outcome import Outcome
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest, dtype_name, judge
from parcheck.layouts.pieces import widened
from parcheck.oracle import state
from parcheck.oracle.fitting import best_fit
from parcheck.oracle.reference import Reference
from parcheck.oracle.updates import spacing
from parcheck.results import Cause, Kind

WEIGHTS = Subject(Kind.UPDATE, "the weights")

_UNPAIRED = (
    "the oracle changes {0}, but the ranks' side of it is not compared. Give it the oracle's name, "
    'or map it with names=; declare its layout, as in param_layouts={{"{0}": Shard(0)}}; or, in a '
    "Trainer, show it in named_buffers(). ignore= leaves it out."
)
_RANKS_OWN = (
    "the ranks change the buffer {0}, and the oracle does not. If it is scratch space, leave it "
    'out with ignore="{0}".'
)


def compare(observation: Observation, reference: Reference, overrides: Overrides) -> list[Outcome]:
    """A step's update is compared only if its loss and gradients are right."""
    if len(set(observation.skipped)) > 1:
        ranks = compress(observation.grid.ranks, observation.skipped)
        fact = Claim.SKIPPED_ON_SOME(ranks=list(ranks))
        return [Outcome.failure(WEIGHTS, Finding(Cause.REPLICAS_DIFFER, [fact]))]
    outcomes = with_ceiling(
        [
            *_computing_weights(observation, overrides),
            *_results(observation, reference, overrides),
            *_state(reference, overrides),
            *_ranks_own_state(observation, reference, overrides),
        ],
        reference.coarsest,
    )
    if not any(outcome.failed for outcome in outcomes):
        outcomes += with_ceiling(list(_updates(observation, reference, overrides)))
    for record in (outcome.record for outcome in outcomes if outcome.record.dtype):
        is_of_step = record.kind in (Kind.NORM, Kind.UPDATE)
        record.truth = "float64" if is_of_step else str(reference.oracle.ladder)
    return outcomes


def compare_tensor(sharded: Sharded, baseline: Baseline, overrides: Overrides) -> Outcome:
    if overrides.ignores(sharded.subject):
        return Outcome.noted(sharded.subject, "ignored")
    if len(dtypes := _dtypes(sharded)) > 1:
        listed = ", but ".join(f"{dtype} on rank {rank}" for dtype, rank in dtypes.items())
        finding = Finding(Cause.WRONG_DTYPE, [Claim.MIXED_DTYPES(dtypes=listed)])
        return Outcome.failure(sharded.subject, finding)
    if (shape := sharded.placements[0].full_shape) != baseline.truth.shape and baseline.truth.dim():
        finding = Finding(Cause.WRONG_SHAPE, [Claim.SHAPE_BY_CHOICES(shape=list(shape))])
        return Outcome.failure(sharded.subject, finding)
    baseline.tolerance = overrides.tolerance(sharded.subject)
    return Outcome.of(judge(sharded, baseline))


def _dtypes(sharded: Sharded) -> dict[str, int]:
    """With the first rank that has each. An empty piece's does not count, nor a logged number's."""
    found: dict[str, int] = {}
    for rank, piece in zip(sharded.grid.ranks, sharded.pieces, strict=True):
        if (
            piece is not None
            and piece.numel()
            and sharded.subject.kind not in (Kind.LOSS, Kind.NORM)
        ):
            found.setdefault(dtype_name(piece.dtype), rank)
    return found


def _computing_weights(step: Observation, overrides: Overrides) -> Iterator[Outcome]:
    """The oracle computes with the masters, rounded. So must the ranks."""
    for weight, theirs in step.computing.items():
        masters, subject = step.before[weight], Subject(Kind.COMPUTING, f"model's {weight.of}")
        if (
            not (theirs.dtype and theirs.dtype.is_floating_point)
            or masters.misfit()
            or overrides.ignores(weight)
        ):
            continue
        full = masters.full()
        fit = (theirs, None) if theirs.layout else best_fit(theirs, full)
        if fit is not None and not fit[0].misfit():
            # One spacing either way, as rounding may be stochastic.
            allowed, sharded = spacing(widened(full), theirs.dtype), fit[0].to(full.device)
            if any(((sharded.full(v) - full).abs() > allowed).any() for v in sharded.versions()):
                yield Outcome.failure(subject, Finding(Cause.WRONG_UPDATE, [Claim.STALE_COPY()]))


def _state(reference: Reference, overrides: Overrides) -> list[Outcome]:
    outcomes, would_miss = [], []
    for subject, sharded in reference.state.items():
        baseline, earlier = reference.baselines[subject], reference.earlier.get(subject)
        if overrides.ignores(subject):
            outcomes.append(Outcome.noted(subject, "ignored"))
        elif sharded is None:
            outcomes.append(Outcome.noted(subject, "weak", _UNPAIRED.format(subject.of)))
        else:
            _allow_own_dtype(baseline, sharded, reference)
            outcomes.append(compare_tensor(sharded, baseline, overrides))
            if earlier is None or earlier.shape != baseline.truth.shape:
                would_miss.append(False)
            elif not baseline.exact and not widened(earlier).to(baseline.truth).equal(
                baseline.truth
            ):
                would_miss.append(baseline.accepts(earlier))
    if would_miss and all(would_miss):
        words = (
            "the buffers change by less than their rounding, so ones that never move would pass."
        )
        outcomes.append(Outcome.noted(Subject(Kind.STATE, "the buffers"), "weak", words))
    return outcomes


def _ranks_own_state(
    seen: Observation, reference: Reference, overrides: Overrides
) -> Iterator[Outcome]:
    """A buffer that only the ranks change is scratch space or a fault: nothing shows which."""
    alone = [s for s in seen.before if s.kind == Kind.BUFFER and s not in reference.state]
    kept = state.registered(reference.oracle.target) if alone else ()
    for subject in (s for s in alone if s.of in kept and not overrides.ignores(s)):
        pairs = zip(seen.before[subject].pieces, seen.after[subject].pieces, strict=True)
        if any(_is_overwritten(old, new) for old, new in pairs):
            yield Outcome.noted(subject, "weak", _RANKS_OWN.format(subject.of))


def _is_overwritten(old: Tensor | None, new: Tensor | None) -> bool:
    """Not by a cast, nor by a table that has grown."""
    if old is None or new is None or old is new or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return not state.same_bits(old, new)


def _allow_own_dtype(baseline: Baseline, sharded: Sharded, reference: Reference) -> None:
    """A result may be rounded to the test's dtype where the oracle's is not, but to no less."""
    if baseline.dtype is not None and sharded.dtype in reference.dtypes:
        baseline.dtype = coarsest(baseline.dtype, sharded.dtype)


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
        if overflowed and subject.kind == Kind.GRADIENT:
            yield Outcome.noted(subject, "unjudged", "it overflowed, and the step was skipped.")
            continue
        baseline = reference.baselines[subject]
        _allow_own_dtype(baseline, sharded, reference)
        outcome = compare_tensor(sharded, baseline, overrides)
        copies = next((names for names in untied if subject.of in names), None)
        yield outcome.because(_are_untied(copies)) if copies else outcome
    # A tied weight may have copies, but only their gradients can show that they stay equal.
    for copies in untied if not observation.upstream else ():
        holders = [observation.placements[Subject(Kind.WEIGHT, name)] for name in copies]
        if any(first.held and second.held for first, second in zip(*holders[:2], strict=True)):
            subject = Subject(Kind.WEIGHT, copies[1])
            yield Outcome.failure(subject, _are_untied(copies))


def _untied(observation: Observation, reference: Reference) -> list[list[str]]:
    """For each parameter that the ranks hold as several, the names of those."""
    listed = {subject.of for subject in observation.placements if subject.kind == Kind.WEIGHT}
    copies = ([name for name in tie if name in listed] for tie in reference.ties)
    return [names for names in copies if len(names) > 1]


def _are_untied(copies: Sequence[str]) -> Finding:
    return Finding(Cause.UNTIED_WEIGHTS, [Claim.UNTIED(names=copies)])


def _updates(step: Observation, reference: Reference, overrides: Overrides) -> Iterator[Outcome]:
    for subject, baseline in reference.updates:
        if subject == NORM and step.norm is not None:
            yield (outcome := compare_tensor(step.norm, baseline, overrides))
            if outcome.failed:
                return
            continue
        before, after = (
            each[Subject(Kind.WEIGHT, subject.of)] for each in (step.before, step.after)
        )
        outcome = compare_tensor(difference(subject, before, after), baseline, overrides)
        if step.skipped[0]:
            if outcome.record.verdict == "pass":
                outcome = outcome.with_verdict("unjudged", "the step was skipped.")
            yield outcome.because(Finding(Cause.WRONG_UPDATE, [Claim.SKIPPED_YET_CHANGED()]))
            continue
        gradient = step.results[Subject(Kind.GRADIENT, subject.of)]
        is_spurious = (
            subject.of in step.stepped and subject.of in reference.unused and not gradient.is_none
        )
        if is_spurious and outcome.record.verdict != "ignored" and reference.minds_zero(subject.of):
            yield Outcome.failure(subject, Finding(Cause.WRONG_UPDATE, [Claim.SPURIOUS_ZEROS()]))
            continue
        yield outcome
        if outcome.record.verdict not in ("fail", "ignored"):
            yield from drift(before, gradient, after)


def drift(before: Sharded, gradient: Sharded, after: Sharded) -> Iterator[Outcome]:
    if len(after.versions()) > max(len(before.versions()), len(gradient.versions())):
        replicas = Subject(Kind.REPLICAS, f"weight {gradient.subject.of}")
        yield Outcome.failure(replicas, Finding(Cause.REPLICAS_DIFFER, [Claim.DRIFT()]))


def difference(subject: Subject, before: Sharded, after: Sharded) -> Sharded:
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
