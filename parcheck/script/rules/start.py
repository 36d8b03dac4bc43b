"""Whether the ranks start alike, and from the model that one rank starts from.

No later comparison can show the second, since one rank is given the ranks' weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.diagnose.wording import sentences
from parcheck.errors import HiddenBugWarning
from parcheck.judge import Baseline
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.one_rank import OneRank
from parcheck.script.pairing.names import pattern_of
from parcheck.script.rank.stand_ins.devices import STOOD_IN
from parcheck.script.step import Recordings
from parcheck.verify.compare import compare_tensor
from parcheck.verify.overrides import Overrides

# Relative. A cast to 16 bits and back costs the first, and a computed weight's rounding the second.
_SAME_IF_CAST, _SAME = 2**-7, 1e-4
_NARROW = (torch.bfloat16, torch.float16)
_ERRORS = 8  # standard errors by which two draws of a weight may differ in size
_SAME_SIZE = 0.05  # and the share that they may in any case, as after a truncation
_SAME_ON_CPU = (
    "Shards of {name} start with the same values. A CPU has neither CUDA's seeds nor DTensor's, so "
    "run it on a GPU to tell whether that is a fault."
)
_BY_SHARD = (
    f"{HiddenBugWarning.__name__}: {{name}} starts larger than at one rank, as if its scale came "
    "from the shape of a shard. Draw it for the whole weight's shape."
)


def compare_copies_at_start(runs: Recordings) -> Iterator[Outcome]:
    """Require the same bits of all copies of a weight, unless training never calls it."""
    used = {name for rank in runs.ranks for name in rank.called()}
    for rank in runs.ranks:
        used -= set(rank.buffers)  # which may hold the rank's own positions or mask
    for name in dict.fromkeys(name for rank in runs.ranks for name in rank.states[0]):
        shapes = {holding.shape for holding in runs.pairing.holdings(name) if holding}
        if name not in used or len(shapes) > 1:
            continue
        held = runs.state(Subject(Kind.WEIGHT, name), 0)
        if len(held.versions()) == 1:
            yield Outcome.noted(held.subject, "pass")
            continue
        outcome = compare_tensor(held, Baseline(held.full(), None), Overrides())
        unequal = Finding(Cause.REPLICAS_DIFFER, [Claim.UNEQUAL_START()])
        yield outcome.because(outcome.finding or unequal)


def compare_start(runs: Recordings, one_rank: OneRank, notes: list[str]) -> Iterator[Outcome]:
    """Find wrong first values. Shards may draw other random ones, of which only the size counts."""
    reseeded = cache(lambda: one_rank.with_another_seed().states[0])
    for subject in _comparable(runs):
        start = runs.own.states[0][subject.of]
        if all(rank.states[0].get(subject.of, start).key == start.key for rank in runs.ranks):
            continue
        held = runs.state(subject, 0)
        if len(held.versions()) > 1:  # a buffer of the rank's own positions or mask
            continue
        theirs, ours = held.full(), runs.store.full([start])
        if _are_close(theirs, ours) or (again := reseeded().get(subject.of)) is None:
            continue
        if again.key == start.key:
            fact: Fact | None = Claim.OTHER_START()
        else:
            fact = other_size(theirs, ours, runs.store.full([again]), len(runs.ranks))
            if fact and _may_follow_shard(runs, subject.of, fact):
                notes.append(_BY_SHARD.format(name=pattern_of(subject.of)))
                continue
        if fact and subject.kind == Kind.WEIGHT:
            yield Outcome.failure(subject, Finding(Cause.WRONG_START, [fact, Claim.CHECK_KEYS()]))
        elif fact:
            yield Outcome.failure(subject, Finding(Cause.WRONG_BUFFER, [fact, Claim.FILL_AGAIN()]))


def _may_follow_shard(runs: Recordings, name: str, fact: Fact) -> bool:
    """Whether a weight is as much too large as a scale by the fan of a shard would make it."""
    module = name.rpartition(".")[0]
    is_cut = any(other.rpartition(".")[0] == module for other in runs.cut_by_hand)
    return is_cut and 1 < fact.values["size"] / fact.values["own"] < 1.25 * len(runs.ranks) ** 0.5


def misplaced(runs: Recordings, notes: list[str]) -> Iterator[Outcome]:
    """Find a layer or an expert that starts with the very values of another of one rank's."""
    own = {n: shard.key for n, shard in runs.own.states[0].items() if n not in runs.own.buffers}
    counts = Counter(own.values())
    names = {key: name for name, key in own.items() if counts[key] == 1}  # and no constant
    held = (runs.holder(name).states[0].get(name) for name in names.values())
    sources = {
        n: names.get(shard.key) for n, shard in zip(names.values(), held, strict=True) if shard
    }
    name = next((name for name, source in sources.items() if source not in (None, name)), None)
    if name is None:
        return
    # Ranks that are seeded alike and build their own layers alone repeat one rank's first ones,
    # but cannot have its later weights as well.
    later = list(sources)[list(sources).index(name) :]
    fact = Claim.OTHERS_VALUES(name=name, source=sources[name])
    if any(sources[each] == each for each in later):
        yield Outcome.failure(Subject(Kind.WEIGHT, name), Finding(Cause.WRONG_START, [fact]))
    else:
        notes.append(f"{HiddenBugWarning.__name__}: {sentences([fact])}")


def identical_shards(runs: Recordings, device: str, notes: list[str]) -> Iterator[Outcome]:
    """Find the first weight of which two shards are equal, where one rank's parts differ."""
    for name in (subject.of for subject in _comparable(runs) if subject.kind == Kind.WEIGHT):
        held = [
            (at, rank.states[0][name])
            for at, rank in enumerate(runs.ranks)
            if name in rank.states[0]
        ]
        for (one, a), (other, b) in combinations(held, 2):
            if a.key == b.key and a.placement != b.placement:
                ours = runs.store.full([runs.own.states[0][name]])
                are_apart = not a.placement.take(ours).equal(b.placement.take(ours))
                if not are_apart or len(runs.store.get(a.key).unique()) <= 1:
                    continue
                is_ours = name not in runs.cut_by_hand or STOOD_IN in runs.ranks[0].notes
                if device == "cpu" and is_ours:
                    warning = f"{HiddenBugWarning.__name__}: " if name in runs.cut_by_hand else ""
                    notes.append(warning + _SAME_ON_CPU.format(name=name))
                else:
                    facts = [Claim.SAME_SHARDS(ranks=[one, other])]
                    facts += (
                        [Claim.BROADCAST_BY_DDP()] if "DDP" in runs.ranks[0].parallelism else []
                    )
                    finding = Finding(Cause.IDENTICAL_SHARDS, facts)
                    yield Outcome.failure(Subject(Kind.WEIGHT, name), finding)
                return


def _comparable(runs: Recordings) -> Iterator[Subject]:
    """List the weights and constant buffers that training uses, and that the ranks hold too."""
    own = runs.own
    used = {*own.used, *own.trained()}
    for name, start in own.states[0].items():
        shards = [rank.states[0][name] for rank in runs.ranks if name in rank.states[0]]
        if name not in used or {tuple(s.full_shape) for s in shards} != {tuple(start.full_shape)}:
            continue
        if name not in own.buffers:
            yield Subject(Kind.WEIGHT, name)
        # A number may be the world's size, and a buffer that changes may have seen data already.
        elif start.full_shape not in ([], [1]) and shards[0] == runs.holder(name).states[-1].get(
            name
        ):
            yield Subject(Kind.BUFFER, name)


def _are_close(a: Tensor, b: Tensor) -> bool:
    is_cast = any(each.to(to).to(each.dtype).equal(each) for each in (a, b) for to in _NARROW)
    share = _SAME_IF_CAST if is_cast else _SAME
    a, b = (each.to(torch.promote_types(b.dtype, torch.float32)) for each in (a, b))
    usual = float(b.abs().nan_to_num(0, 0).median()) if b.numel() else 0.0
    return a.allclose(b, rtol=share, atol=share * usual, equal_nan=True)


def other_size(theirs: Tensor, ours: Tensor, again: Tensor, world: int) -> Fact | None:
    """Compare the ranks' random weight with two of one rank's, by their sizes.

    Ranks that are seeded alike draw equal shards, so a weight has as few draws as one shard.
    """
    size, *expected = (_root_mean_square(each) for each in (theirs, ours, again))
    squares = (ours * 1.0).abs().double().square()
    spread = float(squares.std(correction=0) / squares.mean()) / 2  # of one value's share in a size
    chance = _ERRORS * max(spread, 0.5) * (world / ours.numel()) ** 0.5
    most = 1 + max(_SAME_SIZE, chance)
    if not chance < 1 or min(expected) * most < max(expected):
        return None  # too few independent values to have a size
    if min(expected) / most <= size <= max(expected) * most:
        return None
    return Claim.OTHER_SIZE(size=size, own=expected[0])


def _root_mean_square(values: Tensor) -> float:
    return float((values * 1.0).abs().double().square().mean().sqrt())
