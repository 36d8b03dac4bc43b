"""An error that is confined: to some ranks, to some rows, or to one stage of a step."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.evidence import edges_of, owners_of, rms
from parcheck.diagnose.wording import stretches
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.results import Cause, Kind

_LEVELS = (1.0, 0.5, 4.0)  # of the limit: where the line between right and wrong parts is tried
_GAP = 4.0  # how much worse than every right part the typical wrong part must be
_ODDS = 100  # against the right parts being so by chance
_HALO, _NEAR_EDGE = 8, 1 / 4  # how far a boundary reaches at most: in rows, and as part of a shard
_WIDE = 4  # elements: a shorter row, or a tensor with fewer rows, shows no pattern within itself
# Scattered errors leave some rows untouched by chance. A row is wrong as such if over 40% of its
# elements are off by over half the limit.
_DENSE, _OFF = 0.4, 0.5
_LEAST_RIGHT = 6  # elements, where most rows are wrong
_NEARLY_ALL = 0.85  # of a rank's rows: if these are wrong, the rank is
_CLEARLY = 2.0  # times the error that the forward pass would have shown


class _Rows(NamedTuple):
    dim: int
    wrong: list[int]
    length: int


def confined(wrong: WrongTensor) -> Finding | None:
    if wrong.truth.numel() < 2:
        return None
    excess, owners = wrong.excess, owners_of(wrong.case)
    if wrong.is_sum:  # no element is one rank's own
        members, owners = [], torch.zeros_like(owners)
    else:
        members = _wrong_members(wrong, owners)
    found = [rows for dim in range(excess.dim()) if (rows := _wrong_rows(wrong, dim))]
    rows = min(found, key=lambda rows: len(rows.wrong) / rows.length, default=None)
    if members:
        # The ranks are at fault as a whole, unless many of the rows that they hold are right.
        region = torch.isin(owners, owners.new_tensor(members))
        rows = next(
            (r for r in found if edges_of(owners, r.dim, False) and not _covers(r, region)), None
        )
        if rows is None:
            ranks = Claim.SOME_RANKS(wrong=members, right={*wrong.case.members} - {*members})
            return Finding(Cause.SOME_RANKS, [ranks], proven=False)
    if rows is None:
        return None
    claim = Claim.SOME_ROWS if len(rows.wrong) > 1 else Claim.ONE_ROW
    held = Claim.ON_RANKS(members=members) if members else None
    fact = claim(rows=rows.wrong, count=len(rows.wrong), ranks=held, **rows._asdict())
    return Finding(Cause.SOME_ROWS, [fact, *_at_edges(wrong, rows, owners)], proven=False)


def _wrong_members(wrong: WrongTensor, owners: Tensor) -> list[int]:
    shards = {m: wrong.sharded.placements[m].take(wrong.excess) for m in wrong.case.members}
    holders = [member for member, shard in shards.items() if shard.numel()]
    for parts in _splits(torch.tensor([rms(shards[m]) for m in holders]), wrong.truth.numel()):
        members = [holders[at] for at in parts]
        if _right_outside(wrong, torch.isin(owners, owners.new_tensor(members))):
            return members
    return []


def _wrong_rows(wrong: WrongTensor, dim: int) -> _Rows | None:
    lines = wrong.excess.movedim(dim, 0).unsqueeze(-1)
    length, width = len(lines), lines[0].numel()
    norms = torch.linalg.vector_norm(lines, dim=tuple(range(1, lines.dim())), dtype=torch.float64)
    for rows in _splits(norms / math.sqrt(width), lines.numel()):
        mask = torch.zeros(length, dtype=torch.bool, device=lines.device)
        mask[rows] = True
        dense = width >= _WIDE and (lines[mask] > _OFF).sum() > _DENSE * len(rows) * width
        few = len(rows) <= length / 2 or (length - len(rows)) * width >= _LEAST_RIGHT
        regular = len(stretches(rows)) <= 2 or len({b - a for a, b in pairwise(rows)}) <= 2
        alone = few and regular and length >= _WIDE and (width < _WIDE or len(rows) <= length / 4)
        # Under a causal mask the first row survives most faults.
        telling = length - len(rows) > 1 or length <= _WIDE
        shape = [length if each == dim else 1 for each in range(wrong.truth.dim())]
        if (dense or alone) and telling and _right_outside(wrong, mask.view(shape)):
            return _Rows(dim, rows, length)
    return None


def _splits(levels: Tensor, elements: int) -> list[list[int]]:
    """The parts that stand well clear of the rest. `levels` are errors over the limit."""
    found = []
    for above in (levels > level for level in _LEVELS):
        if above.any() and not above.all():
            ranked = levels[above].sort().values
            # Where most parts are wrong, even the best tenth of them must stand clear.
            typical = ranked[len(ranked) // (2 if 2 * len(ranked) <= len(levels) else 10)]
            if typical > _gap(len(levels), len(ranked), elements) * levels[~above].max():
                found.append(above.nonzero().flatten().tolist())
    return [each for at, each in enumerate(found) if each not in found[:at]]


def _gap(parts: int, wrong: int, elements: int) -> float:
    """How much smaller the right parts' errors must be: a few are small by chance."""
    choices = math.lgamma(parts + 1) - math.lgamma(wrong + 1) - math.lgamma(parts - wrong + 1)
    right = max(1, elements * (parts - wrong) // parts)
    return _GAP * math.exp((choices + math.log(_ODDS)) / right)


def _right_outside(wrong: WrongTensor, mask: Tensor) -> bool:
    """Whether it is right outside the mask, and not just because the truth is zero there."""
    full, accepts = wrong.truth, wrong.baseline.accepts
    if not accepts(torch.where(mask, full, wrong.actual)):
        return False
    return not accepts(torch.where(mask, full, 0)) or accepts(torch.where(mask, 0, full))


def _covers(rows: _Rows, region: Tensor) -> bool:
    held = region.movedim(rows.dim, 0).reshape(rows.length, -1).any(1)
    return bool(held[rows.wrong].sum() > _NEARLY_ALL * held.sum())


def _at_edges(wrong: WrongTensor, rows: _Rows, owners: Tensor) -> list[Fact]:
    counts, length = [wrong.grid.size(axes) for axes in axis_sets(wrong.grid)], rows.length
    for count in counts:
        if length > count and rows.wrong == list(range(length // count * count, length)):
            return [Claim.REMAINDER(length=length, count=count)]
    cuts = []
    if own := edges_of(owners, rows.dim, everywhere=False):
        cuts = [own]
    elif wrong.clues.cut_lengths is None or length in wrong.clues.cut_lengths:
        # A gathered result has no shards of its own, but it may have been made of some.
        cuts = [list(range(0, length, math.ceil(length / count)))[1:] for count in counts]
    # In shards of two rows, every row lies at a boundary.
    cuts = [each for each in cuts if length > 2 * (len(each) + 1)]
    if not cuts:
        return []
    spans, ends = stretches(rows.wrong), [0, length]
    reach = min(_HALO, max(1, _NEAR_EDGE * length / (len(cuts[0]) + 1)))
    # The tensor's own ends are boundaries too: the first rank's halo is padding.
    for edges in [*cuts, ends, *([0, *each, length] for each in cuts)]:
        touching = all(any(a <= e <= b + 1 for e in edges) for a, b in spans)
        if touching and all(any(abs(row + 0.5 - e) < reach for e in edges) for row in rows.wrong):
            return [Claim.AT_ENDS() if edges is ends else Claim.AT_EDGES(edges=edges)]
    return []


def stage(wrong: WrongTensor, where: Finding | None = None) -> Finding | None:
    """Tell which stage of a step is at fault, from what matched before this tensor."""
    where = where or wrong.recall(confined)
    detail, bound = where.facts[:1] if where else [], wrong.clues.forward_detects
    if wrong.kind == Kind.UPDATE:
        advice = [Claim.OVER_RESUME()] if wrong.clues.resumed else []
        return Finding(Cause.WRONG_UPDATE, [Claim.ANOTHER_STEP(), *detail, *advice], proven=False)
    if (
        wrong.kind == Kind.GRADIENT
        and bound is not None
        and wrong.relative_error > _CLEARLY * bound
    ):
        if wrong.clues.only_loss:
            return Finding(Cause.UNEXPLAINED, [Claim.AFTER_LOSS(), *detail], proven=False)
        return Finding(Cause.WRONG_BACKWARD, [Claim.AFTER_FORWARD(), *detail], proven=False)
    return where


def unexplained(wrong: WrongTensor) -> Finding:
    advice = {Kind.WEIGHT: [Claim.BUILD_ALIKE()], Kind.RESUMED: [Claim.NOT_RESTORED()]}
    facts = [Claim.NO_FIT(), *advice.get(wrong.kind, [])]
    return Finding(Cause.UNEXPLAINED, facts, proven=False)
