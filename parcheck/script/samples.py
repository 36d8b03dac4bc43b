"""Whether data-parallel ranks repeat or leave out samples: faults that no gradient shows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import xxhash

from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.launch.failure import name_ranks
from parcheck.results import Kind
from parcheck.script.causes import failure
from parcheck.script.dealing import (
    Dealer,
    drawn,
    draws,
    microbatches,
    model_inputs,
    readers,
    samples,
)
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Microbatch, ScriptRecording
from parcheck.script.store import Store

SAMPLES = Subject(Kind.SAMPLES, "choice of samples")

# A sampler pads the last batch with repeats, and random draws meet by chance. More than this share
# of repeats is looked into, and is a fault if it is several times what one rank has.
_SUSPICIOUS, _SEVERAL = 0.15, 3
_LEAST_REPEATS = 4
_SHORT_EPOCH = 0.75  # of one rank's. Data that is split twice gives a half at most
# Over other values, a sum of n squares differs by about 1/√n. This share of that is rounding.
_ALIKE = 0.03
_ADVICE = "Give each its own: a DistributedSampler, or a seed or offset that depends on the rank."

Rows = list[int]


def compare_samples(dealer: Dealer, store: Store, one_rank: OneRank) -> Outcome:
    ranks = dealer.ranks
    if twins := _twins(ranks, store):
        words = (
            f"{name_ranks(twins)} are data-parallel, but read the same batches in every step, so "
            f"they compute the same gradient. {_ADVICE}"
        )
        return failure(SAMPLES, "same-samples", words)
    read, repeats, is_new_later = _repeats([ranks[rank] for rank in dealer.replicas], store)
    if repeats >= max(_LEAST_REPEATS, _SUSPICIOUS * read):
        steps = math.ceil(len(ranks[0].steps) * dealer.growth)
        alone = one_rank.on_own_data("reading as many samples", steps)
        own = [row for each in microbatches(alone) for row in _rows(each, store)][:read]
        own_share = 1 - len(set(own)) / max(1, len(own))
        # A dataset that has been used up repeats itself too, but then nothing new comes after.
        if repeats / read > _SEVERAL * own_share and (len(own) == read or is_new_later):
            words = (
                f"{repeats} of the {read} samples that the ranks read had been read by another "
                f"rank, where one rank alone repeats {own_share:.0%}. {_ADVICE}"
            )
            return failure(SAMPLES, "same-samples", words)
    return _short_epoch(dealer) or Outcome.noted(SAMPLES, "pass")


def _short_epoch(dealer: Dealer) -> Outcome | None:
    """By the lengths of the first loaders, each of which may drop or fill up its last batch."""
    loading = [dealer.ranks[group[0]] for group in readers(dealer.ranks, drawn)]
    firsts = [draw for run in (dealer.own, *loading) for draw in draws(run.steps[0])[:1]]
    sizes = [(d.length, d.batch_size) for d in firsts if d.length and d.batch_size]
    if len(sizes) != 1 + len(loading):
        return None
    (batches, rows), *theirs = sizes
    total, spare = sum(count * size for count, size in theirs), sum(size for _, size in theirs)
    if total >= _SHORT_EPOCH * batches * rows or total + spare > (batches - 1) * rows:
        return None
    words = (
        f"an epoch has about {total} samples on all the ranks together, and {batches * rows} at "
        "one rank. Split the data between the ranks once: by hand, by a sampler or by the library."
    )
    return failure(SAMPLES, "missing-samples", words)


def has_own_data(ranks: Sequence[ScriptRecording], own: ScriptRecording, store: Store) -> bool:
    """Whether one rank reads the very samples by itself that all the ranks read together."""

    def by_step(recordings: Sequence[ScriptRecording]) -> list[set[int]]:
        return [
            {row for step in steps for each in step.microbatches for row in _rows(each, store)}
            for steps in zip(*(recording.steps for recording in recordings), strict=True)
        ]

    return by_step(ranks) == by_step([own])


def split_with_other_data(ranks: Sequence[ScriptRecording]) -> list[int]:
    """Ranks that share the layers of one model, and yet read different batches."""
    for read in (drawn, model_inputs):
        groups = readers(ranks, read)
        if any(read(each) for rank in ranks for each in microbatches(rank)):
            apart = [g for g in groups if not set(ranks[g[0]].model_peers) <= set(g)]
            if not apart:
                return []
    return ranks[apart[0][0]].model_peers


def _twins(ranks: Sequence[ScriptRecording], store: Store) -> list[int]:
    """Ranks that hold the same weights, and do the same work on the same batches."""
    found: set[int] = set()
    first = ranks[0].steps[0].microbatches[0]
    given = samples(first)
    for group in readers(ranks, model_inputs) if given else ():
        for a, b in _data_parallel(ranks, group):
            is_random = any(argument.name == "random" for argument in first.arguments)
            if is_random or _compute_alike(ranks[a], ranks[b]):
                found |= {a, b}
    # Each rank may augment the batch in its own way, but one that takes a slice of it is right.
    shapes = [
        list(store.get(key).shape) for d in draws(ranks[0].steps[0]) for key in d.tensors.values()
    ]
    if given and not given.from_draws and given.shape in shapes:
        for group in readers(ranks, drawn):
            found.update(*_data_parallel(ranks, group))
    return sorted(found)


def _compute_alike(a: ScriptRecording, b: ScriptRecording) -> bool:
    """Whether their modules' outputs differ by no more than atomics explain, in every step."""
    if a.steps[0].activations == b.steps[0].activations:
        return True
    return all(
        one.activations.keys() == other.activations.keys()
        and all(
            math.isclose(total, other.activations[name][0], rel_tol=_ALIKE / math.sqrt(size or 1))
            for name, (total, size) in one.activations.items()
        )
        for one, other in zip(a.steps, b.steps, strict=True)
    )


def _data_parallel(ranks: Sequence[ScriptRecording], group: list[int]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.combinations(group, 2) if b not in ranks[a].model_peers]


def _repeats(replicas: Sequence[ScriptRecording], store: Store) -> tuple[int, int, bool]:
    """The samples read, how many another rank had read that epoch, and if new ones followed."""
    first_reader: dict[tuple[int, int], int] = {}
    read = repeats = 0
    is_new_later = False
    for steps in zip(*(replica.steps for replica in replicas), strict=True):
        known, had_repeats = len(first_reader), bool(repeats)
        for reader, step in enumerate(steps):
            for microbatch in step.microbatches:
                epoch = microbatch.draws[0].epoch if microbatch.draws else 0
                rows = _rows(microbatch, store)
                read += len(rows)
                repeats += sum(first_reader.setdefault((epoch, r), reader) != reader for r in rows)
        is_new_later |= had_repeats and len(first_reader) > known
    return read, repeats, is_new_later


def _rows(microbatch: Microbatch, store: Store) -> Rows:
    """A digest of each sample."""
    if (given := samples(microbatch)) is None or not all(given.shape):
        return []
    rows = store.get(given.key).reshape(given.shape[0], -1).view(torch.uint8).numpy()
    return [xxhash.xxh3_64_intdigest(row.data) for row in rows]
