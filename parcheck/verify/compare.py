"""Hold an observation to what is expected of it, stage by stage. These functions are pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from torch import Tensor

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import AFTER_THE_PASS, Observation, by_name
from parcheck.core.outcome import Outcome, failures
from parcheck.core.sides import Expectation
from parcheck.judge import Baseline, Fixed
from parcheck.judge.case import Sharded, Subject, dtype_name, judge
from parcheck.judge.updates import spacing
from parcheck.layouts.shards import widened
from parcheck.oracle.fitting import best_fit
from parcheck.results import Cause, Kind
from parcheck.verify.overrides import Overrides
from parcheck.verify.strength import with_ceiling

WEIGHTS = Subject(Kind.UPDATE, "the weights")

_BUFFERS = Subject(Kind.STATE, "the buffers")
_UNMOVED = "the buffers change by less than their rounding, so ones that never move would pass."
_UNSHOWN = (
    "the oracle's optimizer keeps {0}, which no update shows, and the ranks' has none of that name "
    'and shape. Show it in a Trainer\'s optimizer_state(), or leave it out with ignore="{0}".'
)


def compare(observation: Observation, expected: Expectation, overrides: Overrides) -> list[Outcome]:
    """Judge each tensor of a step. A stage is compared only if those before it are right."""
    if len(set(observation.skipped)) > 1:
        ranks = compress(observation.grid.ranks, observation.skipped)
        fact = Claim.SKIPPED_ON_SOME(ranks=list(ranks))
        return [Outcome.failure(WEIGHTS, Finding(Cause.REPLICAS_DIFFER, [fact]))]
    of_pass = [
        *_computing_weights(observation, overrides),
        *_results(observation, expected, overrides),
        *_state(expected, overrides),
        *expected.remarks,
    ]
    outcomes = with_ceiling(of_pass, expected.coarsest)
    for stage in (_clipping, _updates, _idle_state):
        if not failures(outcomes):
            outcomes += with_ceiling(list(stage(observation, expected, overrides)))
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
    if (
        baseline.tolerance == Fixed()
        and sharded.subject.kind in AFTER_THE_PASS
        and baseline.samples
    ):
        baseline = Baseline(baseline.samples[0], None, tolerance=Fixed())  # the same bits
    return Outcome.of(judge(sharded, baseline))


def _dtypes(sharded: Sharded) -> dict[str, int]:
    """Find the first rank with each dtype. Empty shards and logged numbers do not count."""
    found: dict[str, int] = {}
    if sharded.subject.kind not in (Kind.LOSS, Kind.NORM):
        for rank, piece in zip(sharded.grid.ranks, sharded.shards, strict=True):
            if piece is not None and piece.numel():
                found.setdefault(dtype_name(piece.dtype), rank)
    return found


def _computing_weights(step: Observation, overrides: Overrides) -> Iterator[Outcome]:
    """Require the ranks to compute with their master weights, rounded, as the oracle does."""
    for weight, theirs in step.computing.items():
        masters, dtype = step.before[weight], theirs.dtype
        if not (dtype and dtype.is_floating_point) or masters.misfit() or overrides.ignores(weight):
            continue
        full = masters.full()
        fit = (theirs, None) if theirs.layout else best_fit(theirs, full)
        if fit is not None and not fit[0].misfit():
            # One spacing either way, as rounding may be stochastic.
            allowed, sharded = spacing(widened(full), dtype), fit[0].to(full.device)
            if any(((sharded.full(v) - full).abs() > allowed).any() for v in sharded.versions()):
                subject = Subject(Kind.COMPUTING, f"model's {weight.of}")
                yield Outcome.failure(subject, Finding(Cause.WRONG_UPDATE, [Claim.STALE_COPY()]))


def _results(
    observation: Observation, expected: Expectation, overrides: Overrides
) -> Iterator[Outcome]:
    for subject in observation.outputs:
        if overrides.ignores(subject) and subject not in observation.results:
            yield Outcome.noted(subject, "ignored")
    overflowed = any(observation.skipped) and not all(
        piece is None or piece.isfinite().all()
        for gradient in observation.gradients.values()
        for piece in gradient.shards
    )
    untied = observation.pairing.untied
    for subject, sharded in observation.results.items():
        if overflowed and subject.kind == Kind.GRADIENT:
            yield Outcome.noted(subject, "unjudged", "it overflowed, and the step was skipped.")
        elif baseline := expected.baseline(subject):
            outcome = compare_tensor(sharded, baseline, overrides)
            copies = next((names for names in untied if subject.of in names), None)
            yield outcome.because(are_untied(copies)) if copies else outcome
    if not any(subject.kind == Kind.GRADIENT for subject in observation.results):
        # A tied weight may have copies, but only their gradients can show that they stay equal.
        for copies in untied:
            first, second = (observation.placements[Subject(Kind.WEIGHT, n)] for n in copies[:2])
            if any(one.held and other.held for one, other in zip(first, second, strict=True)):
                yield Outcome.failure(Subject(Kind.WEIGHT, copies[1]), are_untied(copies))


def are_untied(copies: Sequence[str]) -> Finding:
    return Finding(Cause.UNTIED_WEIGHTS, [Claim.UNTIED(names=copies)])


def _state(expected: Expectation, overrides: Overrides) -> Iterator[Outcome]:
    would_miss = []  # for each one that changes: whether it would also pass unchanged
    for subject, sharded in expected.state.items():
        baseline, earlier = expected.baseline(subject), expected.earlier.get(subject)
        assert baseline is not None
        yield compare_tensor(sharded, baseline, overrides)
        truth = baseline.truth
        if earlier is None or earlier.shape != truth.shape:
            would_miss.append(False)
        elif not baseline.exact and not widened(earlier).to(truth).equal(truth):
            would_miss.append(baseline.accepts(earlier))
    if would_miss and all(would_miss):
        yield Outcome.noted(_BUFFERS, "weak", _UNMOVED)


def _clipping(step: Observation, expected: Expectation, overrides: Overrides) -> Iterator[Outcome]:
    for subject, sharded in step.clipping.items():
        if baseline := expected.baseline(subject):
            yield compare_tensor(sharded, baseline, overrides)


def _updates(step: Observation, expected: Expectation, overrides: Overrides) -> Iterator[Outcome]:
    for name, before in by_name(step.before, Kind.WEIGHT).items():
        subject, after = Subject(Kind.UPDATE, name), step.after[before.subject]
        if (baseline := expected.baseline(subject)) is None:
            continue
        update = difference(
            subject, before.to(baseline.truth.device), after.to(baseline.truth.device)
        )
        outcome = compare_tensor(update, baseline, overrides)
        gradient = step.results[Subject(Kind.GRADIENT, name)]
        if outcome.record.verdict == "ignored":
            yield outcome
        elif step.skipped[0]:
            if outcome.record.verdict == "pass":
                outcome = outcome.with_verdict("unjudged", "the step was skipped.")
            yield outcome.because(Finding(Cause.WRONG_UPDATE, [Claim.SKIPPED_YET_CHANGED()]))
        elif name in step.stepped and not gradient.is_none and expected.needs_none(name):
            yield Outcome.failure(subject, Finding(Cause.WRONG_UPDATE, [Claim.SPURIOUS_ZEROS()]))
        else:
            yield outcome
            if not outcome.failed and _have_drifted(before, gradient, after):
                replicas = Subject(Kind.REPLICAS, f"weight {name}")
                yield Outcome.failure(replicas, Finding(Cause.REPLICAS_DIFFER, [Claim.DRIFT()]))


def _idle_state(
    step: Observation, expected: Expectation, overrides: Overrides
) -> Iterator[Outcome]:
    for subject, sharded in step.idle_state.items():
        if (baseline := expected.baseline(subject)) is None:
            continue
        if sharded is not None:
            outcome = compare_tensor(sharded, baseline, overrides)
            yield outcome.because(Finding(Cause.WRONG_UPDATE, [Claim.IDLE_STATE()]))
        elif overrides.ignores(subject):
            yield Outcome.noted(subject, "ignored")
        else:
            yield Outcome.noted(subject, "weak", _UNSHOWN.format(subject.name))


def _have_drifted(before: Sharded, gradient: Sharded, after: Sharded) -> bool:
    return len(after.versions()) > max(len(before.versions()), len(gradient.versions()))


def difference(subject: Subject, before: Sharded, after: Sharded) -> Sharded:
    made: dict[tuple[int, int], Tensor] = {}  # so that equal replicas stay one object
    pieces: list[Tensor | None] = []
    for old, new in zip(before.shards, after.shards, strict=True):
        if old is None or new is None or old.shape != new.shape:
            pieces.append(new)
            continue
        if (key := (id(old), id(new))) not in made:
            made[key] = new.double() - old.to(new.device).double()
        pieces.append(made[key])
    return replace(after, subject=subject, shards=pieces, stored=after.dtype)
