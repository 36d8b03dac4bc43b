"""Whether the ranks together read an epoch's samples, and prepare each of them alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import HiddenBugWarning
from parcheck.judge.case import Subject
from parcheck.launch.failure import name_ranks
from parcheck.results import Cause, Kind
from parcheck.script.recording import Epoch
from parcheck.script.step import Recordings

EPOCH = Subject(Kind.SAMPLES, "data of an epoch")

# Samplers that group by length or pack sequences drop more than a last batch.
_DROPPED = 0.02
_DROPPED_BY_CHANCE = 0.2  # where samples are drawn with replacement
_BEYOND_CHANCE = 4  # standard deviations of a count of repeats
_TELLING = 12  # repeats that ranks with orders of their own must be expected to show
_TOO_FEW = (
    "the ranks' datasets have other samples at the same index, and too few could be read to tell "
    "whether they repeat each other. Split and shuffle the data from one seed on all ranks."
)


def compare_epochs(runs: Recordings) -> Iterator[Outcome]:
    for own, theirs in runs.epochs():
        if finding := _prepared_apart(theirs):
            yield Outcome.failure(EPOCH, finding)
        elif not all(each.is_whole for each in (own, *theirs.values())):
            yield Outcome.noted(EPOCH, "ignored", "those of a whole epoch, which is too long")
        elif theirs:
            finding = _left_out(runs, list(theirs.values()), own)
            if finding:
                yield Outcome.failure(EPOCH, finding)
            else:
                yield _compare_contents(runs, list(theirs.values()), own)


def uneven_epochs(runs: Recordings) -> list[str]:
    """Warn of what ending an epoch early hides."""
    firsts = [epoch for rank in runs.ranks for epoch in list(rank.epochs.values())[:1]]
    counts = sorted({epoch.batches for epoch in firsts})
    if len(counts) < 2 or not all(epoch.is_whole for epoch in firsts):
        return []
    return [
        f"{HiddenBugWarning.__name__}: An epoch has {counts[0]} batches on one rank and "
        f"{counts[-1]} on another. Unless the script allows for that, it hangs at the end."
    ]


def _prepared_apart(epochs: dict[int, Epoch]) -> Finding | None:
    """Where one field shows that two ranks hold the same samples, all others must be equal too."""
    for (a, one), (b, other) in itertools.combinations(epochs.items(), 2):
        shown = [name for name in one.agreeing(other) if (f := one.fields[name]) and f.identifies]
        if shown and (differing := one.differing(other)):
            fact = Claim.PREPARED_APART(ranks=name_ranks([a, b]), same=shown[0], field=differing[0])
            return Finding(Cause.DIFFERENT_SAMPLES, [fact])
    return None


def _left_out(runs: Recordings, theirs: Sequence[Epoch], own: Epoch) -> Finding | None:
    by_dataset: dict[object, list[torch.Tensor]] = {}
    for rank, epoch in enumerate(theirs):
        # An index names the same sample on two ranks only if they hold the same dataset.
        dataset = epoch.fingerprints if epoch.fingerprints or epoch.size == own.size else rank
        by_dataset.setdefault(dataset, []).append(runs.store.get(epoch.samples))
    read = sum(len(each) for lists in by_dataset.values() for each in lists)
    distinct = sum(len(torch.cat(lists).unique()) for lists in by_dataset.values())
    alone = runs.store.get(own.samples)
    wanted = len(alone.unique())
    share = _DROPPED if wanted == len(alone) else _DROPPED_BY_CHANCE
    if wanted - distinct <= max(sum(epoch.spare for epoch in theirs), share * wanted):
        return None
    if read // runs.peers - distinct >= (wanted - distinct) / 2:
        fact = Claim.OVERLAPPING_EPOCH(read=read, distinct=distinct, own=wanted)
        return Finding(Cause.SAME_SAMPLES, [fact])
    advice = [Claim.SPLIT_ONCE()] if len(runs.ranks) > 1 else []
    return Finding(Cause.MISSING_SAMPLES, [Claim.SHORT_EPOCH(total=distinct, own=wanted), *advice])


def _compare_contents(runs: Recordings, theirs: Sequence[Epoch], own: Epoch) -> Outcome:
    """Look for repeats that the indices hide, as where each rank splits the data at random."""
    readers = _readers_of_other_datasets(theirs)
    lengths = [len(runs.store.get(epoch.samples)) for epoch in readers]
    spare, wanted = sum(epoch.spare for epoch in theirs), len(runs.store.get(own.samples))
    if len(readers) < 2 or not own.contents or sum(lengths) > wanted + spare:
        return Outcome.noted(EPOCH, "pass")
    alone, *by_rank = (runs.store.get(epoch.contents).tolist() for epoch in (own, *readers))
    each = min(len(alone) // len(readers), *map(len, by_rank))
    read = each * len(readers)
    seen = [set(hashes[:each]) for hashes in by_rank]
    distinct, own_distinct = len(set().union(*seen)), len(set(alone[:read]))
    # Samples that the data itself has twice are no fault.
    repeats = min(own_distinct, sum(map(len, seen))) - distinct
    # A repeat shows only if both of its readings are among those hashed.
    shown = (each / max(1, *lengths)) ** 2
    chance = _BEYOND_CHANCE * math.sqrt(read - own_distinct + 1)
    if repeats > max(chance, shown * spare, shown * _DROPPED * wanted):
        fact = Claim.SHUFFLED_APART(read=read, repeats=repeats)
        return Outcome.failure(EPOCH, Finding(Cause.SAME_SAMPLES, [fact]))
    is_blind = len(alone) < wanted and math.comb(len(readers), 2) * each**2 < _TELLING * wanted
    if is_blind and readers[0].size == own.size and readers[0].differing(readers[1]):
        return Outcome.noted(EPOCH, "weak", _TOO_FEW)
    return Outcome.noted(EPOCH, "pass")


def _readers_of_other_datasets(epochs: Sequence[Epoch]) -> list[Epoch]:
    """Keep one rank's epoch for each dataset that is not shown to be another's."""
    return list({e.fingerprints or e.samples: e for e in epochs if e.contents}.values())
