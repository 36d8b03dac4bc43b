"""Whether data-parallel ranks repeat each other's samples or noise, which no gradient shows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import xxhash

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome, failures
from parcheck.errors import HiddenBugWarning
from parcheck.judge.case import Subject
from parcheck.launch.failure import name_ranks
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import (
    Rebatcher,
    loaded,
    model_inputs,
    readers,
    samples,
)
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import MASK, Microbatch, ScriptRecording
from parcheck.script.rules.structure import DROPOUT
from parcheck.script.step import Recordings
from parcheck.script.store import Store

_SAMPLES = Subject(Kind.SAMPLES, "choice of samples")

# A sampler pads the last batch with repeats, and random draws meet by chance. More than this share
# of repeats is looked into, and is a fault if it is several times what one rank has.
_SUSPICIOUS, _SEVERAL = 0.15, 3
_LEAST_REPEATS = 4
_LEAST_NOISE = 32  # values: fewer may be equal by chance
# Over other values, a sum of n magnitudes differs by about 1/√n. This share of that is rounding.
_ALIKE = 0.03

Rows = list[int]


def compare_samples(data: Rebatcher, one_rank: OneRank) -> Outcome:
    ranks, store = data.runs.ranks, data.runs.store
    if twins := _twins(ranks, store):
        facts = [Claim.SAME_BATCHES(ranks=name_ranks(twins)), Claim.OWN_SAMPLES()]
        return Outcome.failure(_SAMPLES, Finding(Cause.SAME_SAMPLES, facts))
    read, repeats, is_new_later = _repeats([ranks[rank] for rank in data.replicas], store)
    if repeats >= max(_LEAST_REPEATS, _SUSPICIOUS * read):
        steps = math.ceil(len(ranks[0].steps) * data.growth)
        alone = one_rank.on_own_data("reading as many samples", steps)
        own = [row for each in alone.microbatches for row in _rows(each, store)][:read]
        own_share = 1 - len(set(own)) / max(1, len(own))
        # A dataset that has been used up repeats itself too, but then nothing new comes after.
        if repeats / read > _SEVERAL * own_share and (len(own) == read or is_new_later):
            fact = Claim.REPEATED_SAMPLES(repeats=repeats, read=read, own=own_share)
            finding = Finding(Cause.SAME_SAMPLES, [fact, Claim.OWN_SAMPLES()])
            return Outcome.failure(_SAMPLES, finding)
    return Outcome.noted(_SAMPLES, "pass")


def compare_masks(recorded: Sequence[ScriptRecording], runs: Recordings) -> Iterator[Outcome]:
    """Peers that hold copies of an activation must drop the same values of it."""
    drawn: dict[tuple[object, ...], tuple[int, str]] = {}
    for at, (rank, paired) in enumerate(zip(recorded, runs.ranks, strict=True)):
        masks = [a for each in rank.steps[0].microbatches for a in each.arguments if a.masked]
        for number, mask in enumerate(masks) if paired.model_peers else ():
            place = *paired.model_peers, number, mask.masked
            other, key = drawn.setdefault(place, (at, mask.key))
            if key != mask.key:
                fact = Claim.MASKS_APART(ranks=[other, at], line=mask.site.split()[0])
                yield Outcome.failure(DROPOUT, Finding(Cause.WRONG_DRAW, [fact]))
                return


def compare_peers(runs: Recordings) -> Iterator[Outcome]:
    """In generation, the ranks of one model must go on with the same tokens."""
    if peers := split_with_other_data(runs.ranks):
        finding = Finding(Cause.DIFFERENT_SAMPLES, [Claim.OTHER_TOKENS(ranks=peers)])
        yield Outcome.failure(_SAMPLES, finding)


def may_be_peers(runs: Recordings, outcomes: Sequence[Outcome]) -> list[str]:
    """Only equal batches show that ranks which cut weights by hand share a layer."""
    is_loss_wrong = any(each.record.kind == Kind.LOSS for each in failures(outcomes))
    if not (is_loss_wrong and runs.cut_by_hand and runs.peers == 1):
        return []
    return [
        "Ranks that hold shards of one weight read different samples, as with ZeRO or experts. If "
        "they are tensor-parallel, that is the fault: give them the same batch."
    ]


def shared_noise(data: Rebatcher) -> list[str]:
    """Warn of data-parallel ranks that draw the same numbers, which wastes the larger batch."""

    def noise(rank: ScriptRecording) -> frozenset[str]:
        given = (argument for each in rank.microbatches for argument in each.arguments)
        drawn = [
            a.key
            for a in given
            if a.is_random and a.name != MASK and math.prod(a.shape) >= _LEAST_NOISE
        ]
        masks = [each.generator for each in rank.microbatches if rank.dropout_rates]
        return frozenset(drawn + masks)

    draws = [noise(data.runs.ranks[rank]) for rank in data.replicas]
    if data.runs.peers > 1 or not any(a & b for a, b in itertools.combinations(draws, 2)):
        return []
    return [
        f"{HiddenBugWarning.__name__}: Data-parallel ranks draw noise or dropout masks from the "
        "same seed. Once the model is made, seed each rank in its own way."
    ]


def has_own_data(runs: Recordings) -> bool:
    """Whether one rank reads the very samples by itself that all the ranks read together."""

    def by_step(recordings: Sequence[ScriptRecording]) -> list[set[int]]:
        return [
            {row for step in steps for each in step.microbatches for row in _rows(each, runs.store)}
            for steps in zip(*(recording.steps for recording in recordings), strict=True)
        ]

    return by_step(runs.ranks) == by_step([runs.own])


def split_with_other_data(ranks: Sequence[ScriptRecording]) -> list[int]:
    """Find ranks that share the layers of one model, and yet read different batches."""
    for read in (loaded, model_inputs):
        groups = readers(ranks, read)
        if any(read(each) for rank in ranks for each in rank.microbatches):
            apart = [g for g in groups if not set(ranks[g[0]].model_peers) <= set(g)]
            if not apart:
                return []
    return ranks[apart[0][0]].model_peers


def _twins(ranks: Sequence[ScriptRecording], store: Store) -> list[int]:
    """Find ranks that hold the same weights, and do the same work on the same batches."""
    found: set[int] = set()
    first = ranks[0].microbatches[0]
    given = samples(first)
    if given is None:
        return []
    for group in readers(ranks, model_inputs):
        for a, b in _data_parallel(ranks, group):
            is_random = any(argument.name == "random" for argument in first.arguments)
            if is_random or _compute_alike(ranks[a], ranks[b]):
                found |= {a, b}
    # Each rank may augment the batch in its own way, but one that takes a slice of it is right.
    shapes = [
        list(store.get(key).shape) for d in ranks[0].steps[0].batches for key in d.tensors.values()
    ]
    if not given.from_loader and given.shape in shapes:
        for group in readers(ranks, loaded):
            found.update(*_data_parallel(ranks, group))
    return sorted(found)


def _compute_alike(a: ScriptRecording, b: ScriptRecording) -> bool:
    """Whether their modules' outputs differ by no more than atomics explain, in every step."""
    if a.steps[0].magnitudes == b.steps[0].magnitudes:
        return True
    return all(
        one.magnitudes.keys() == other.magnitudes.keys()
        and all(
            math.isclose(total, other.magnitudes[name][0], rel_tol=_ALIKE / math.sqrt(size or 1))
            for name, (total, size) in one.magnitudes.items()
        )
        for one, other in zip(a.steps, b.steps, strict=True)
    )


def _data_parallel(ranks: Sequence[ScriptRecording], group: list[int]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.combinations(group, 2) if b not in ranks[a].model_peers]


def _repeats(replicas: Sequence[ScriptRecording], store: Store) -> tuple[int, int, bool]:
    """Count the samples and those that another rank had read, and say if new ones followed."""
    first_reader: dict[tuple[int, int], int] = {}
    read = repeats = 0
    is_new_later = False
    for steps in zip(*(replica.steps for replica in replicas), strict=True):
        known, had_repeats = len(first_reader), bool(repeats)
        for reader, step in enumerate(steps):
            for microbatch in step.microbatches:
                epoch = microbatch.batches[0].epoch if microbatch.batches else 0
                rows = _rows(microbatch, store)
                read += len(rows)
                repeats += sum(first_reader.setdefault((epoch, r), reader) != reader for r in rows)
        is_new_later |= had_repeats and len(first_reader) > known
    return read, repeats, is_new_later


def _rows(microbatch: Microbatch, store: Store) -> Rows:
    """Hash each sample."""
    if (given := samples(microbatch)) is None or not all(given.shape):
        return []
    rows = store.get(given.key).reshape(given.shape[0], -1).view(torch.uint8).numpy()
    return [xxhash.xxh3_64_intdigest(row.data) for row in rows]
