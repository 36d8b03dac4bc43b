"""Holds the ranks' collator to one rank's, where one rank is handed batches and not samples."""

from __future__ import annotations

from collections.abc import Iterator

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.recording import Epoch
from parcheck.script.samples import are_close

_COLLATOR = Subject(Kind.SAMPLES, "collator")


def compare_collators(data: Rebatcher) -> Iterator[Outcome]:
    """Each side has tried its collator on the same samples, with the same seeds."""
    runs = data.runs
    if data.uses_samples or not data.uses_loader or len(runs.ranks) == 1:
        return
    if finding := local_statistic(data):
        yield Outcome.failure(_COLLATOR, finding)
    for own, theirs in runs.epochs():
        outcomes = [each for at, epoch in theirs.items() for each in _compare(data, at, epoch, own)]
        yield from [each for each in outcomes if each.failed][:1] or outcomes[:1]


def local_statistic(data: Rebatcher) -> Finding | None:
    """Find a field that the collator makes of a whole batch, where one rank's batch is larger."""
    # Only on the ranks does it show whether a collective takes the statistic over all batches.
    for epoch in data.runs.ranks[0].epochs.values() if data.joined != 1 else ():
        for name, field in (epoch.collated or {}).items():
            if field.is_mixed and not (field.is_drawn or field.is_index):
                return Finding(Cause.LOCAL_STATISTIC, [Claim.COLLATED_TOGETHER(field=name)])
    return None


def _compare(data: Rebatcher, rank: int, theirs: Epoch, own: Epoch) -> Iterator[Outcome]:
    if own.collated is None or theirs.collated is None:
        yield _unverified("it could not be tried on a few samples alone")
        return
    load, differing = data.runs.store.get, {}
    has_same_samples = bool(own.fields) and own.agreeing(theirs) == list(own.fields)
    for name, field in own.collated.items():
        if field.is_mixed and data.joined != 1 and field.is_drawn:
            yield _unverified(f"the field {name} seems to take a statistic of each rank's batch")
        other = theirs.collated.get(name)
        if other and are_close(load(other.key), load(field.key)):
            has_same_samples |= field.identifies and not own.differing(theirs)
        elif not field.is_index:  # which may count on from the rank before
            differing[name] = field, other
    for name, (field, other) in differing.items():
        # Ranks may rightly take their own part of what is drawn, or of a sample.
        is_whole = other and load(other.key).shape == load(field.key).shape
        is_fixed = other and not (field.is_drawn or other.is_drawn)
        if has_same_samples and is_whole and is_fixed and data.runs.peers == 1:
            fact = Claim.COLLATED_APART(rank=rank, field=name)
            yield Outcome.failure(_COLLATOR, Finding(Cause.DIFFERENT_SAMPLES, [fact]))
        else:
            yield _unverified(f"rank {rank} makes the field {name} differently, which may be right")


def _unverified(why: str) -> Outcome:
    words = f"one rank was given the collator's batches, and {why}. A fault in it would pass."
    return Outcome.noted(_COLLATOR, "weak", words)
