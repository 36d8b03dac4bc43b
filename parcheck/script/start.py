"""Whether the ranks start from the model that one rank starts from.

No later comparison can show that, since one rank is given the ranks' weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Kind
from parcheck.script.causes import failure
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import ScriptRecording, StoredPiece
from parcheck.script.store import Store
from parcheck.script.structure import trained

_SAME = 0.01  # relative: above a cast to bfloat16, and a computed weight's rounding
# Two draws of a weight may differ in size by this share, and by this many standard errors.
_SAME_SIZE, _ERRORS = 0.25, 8

_NOT_RANDOM = "it starts from other values than at one rank, where another seed leaves it as it is."
_ADVICE = {
    "weight": "Check that a checkpoint's keys fit the wrapped model, and that all is initialised.",
    "buffer": "Fill it again after to_empty, and from all of the data if it is a statistic.",
}
_CAUSES = {"weight": "wrong-start", "buffer": "wrong-buffer"}


def unlike_one_rank(
    ranks: Sequence[ScriptRecording], own: ScriptRecording, store: Store, one_rank: OneRank
) -> Iterator[Outcome]:
    """The failures. Random values may be drawn otherwise on shards, and only their size counts."""
    reseeded = cache(lambda: one_rank.with_another_seed().states[0])
    for subject, pieces in _comparable(ranks, own):
        start = own.states[0][subject.of]
        if all(piece and piece.key == start.key for piece in pieces):
            continue
        held = store.sharded(subject, pieces)
        if len(held.versions()) > 1:  # a buffer of the rank's own positions or mask
            continue
        theirs, ours = held.full(), store.get(start.key)
        if _are_close(theirs, ours):
            continue
        again = reseeded().get(subject.of)
        if again is None:
            continue
        if again.key == start.key:
            words = _NOT_RANDOM
        elif not (words := _other_size(theirs, ours, store.get(again.key), len(ranks))):
            continue
        yield failure(subject, _CAUSES[subject.kind], f"{words} {_ADVICE[subject.kind]}")


def identical_shards(
    ranks: Sequence[ScriptRecording], own: ScriptRecording, store: Store
) -> str | None:
    """The first weight of which two shards have the same values, where one rank's parts differ."""
    for subject, pieces in _comparable(ranks, own):
        for a, b in combinations(filter(None, pieces), 2):
            if a.key == b.key and a.placement != b.placement and subject.kind == Kind.WEIGHT:
                ours = store.get(own.states[0][subject.of].key)
                first, second = (p.placement.take(ours) for p in (a, b))
                if not first.equal(second) and len(store.get(a.key).unique()) > 1:
                    return subject.of
    return None


def _comparable(
    ranks: Sequence[ScriptRecording], own: ScriptRecording
) -> Iterator[tuple[Subject, list[StoredPiece | None]]]:
    used = {*own.used, *trained(own)}
    for name, start in own.states[0].items():
        pieces = [rank.states[0].get(name) for rank in ranks]
        if name not in used or not all(p and p.full_shape == start.full_shape for p in pieces):
            continue
        if name not in own.buffers:
            yield Subject(Kind.WEIGHT, name), pieces
        # A number may be the world's size, and a buffer that changes may have seen data already.
        elif start.full_shape not in ([], [1]) and pieces[0] == ranks[0].states[-1].get(name):
            yield Subject(Kind.BUFFER, name), pieces


def _are_close(a: Tensor, b: Tensor) -> bool:
    a, b = (each.to(torch.promote_types(b.dtype, torch.float32)) for each in (a, b))
    usual = float(b.abs().nan_to_num(0, 0).median()) if b.numel() else 0.0
    return a.allclose(b, rtol=_SAME, atol=_SAME * usual, equal_nan=True)


def _other_size(theirs: Tensor, ours: Tensor, again: Tensor, world: int) -> str:
    """Ranks that are seeded alike draw equal shards, so a weight has as few draws as one shard."""
    size, *expected = (_root_mean_square(each) for each in (theirs, ours, again))
    chance = _ERRORS * (world / ours.numel()) ** 0.5
    if chance >= 1 or min(expected) < max(expected) / (1 + _SAME_SIZE):
        return ""  # too few independent values to have a size
    most = 1 + max(_SAME_SIZE, chance)
    if min(expected) / most <= size <= max(expected) * most:
        return ""
    return f"its root mean square starts at {size:.3g}, and at {expected[0]:.3g} at one rank."


def _root_mean_square(values: Tensor) -> float:
    return float((values * 1.0).abs().double().square().mean().sqrt())
