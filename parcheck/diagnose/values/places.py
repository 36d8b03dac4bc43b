"""An error that is confined: to some ranks, or to some rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from parcheck.diagnose.evidence import owners_of
from parcheck.diagnose.values.finding import (
    Clues,
    Finding,
    actual,
    axis_sets,
    name_numbers,
    name_ranks,
    runs,
    truth,
)
from parcheck.judge.case import Case

_GAP = 4.0  # how much worse than every right part the typical wrong part must be
_HALO = 8  # rows from a shard's edge


@dataclass
class _Rows:
    dim: int
    wrong: list[int]
    length: int

    @property
    def share(self) -> float:
        return len(self.wrong) / self.length


def confined(case: Case, clues: Clues) -> Finding | None:
    assert case.actual is not None
    if case.actual.numel() < 2:
        return None
    squares = case.baseline.excess(case.actual).square()
    is_sum = any(placement.terms > 1 for placement in case.sharded.placements)
    owners = owners_of(case).long() * (not is_sum)
    members = _wrong_members(case, squares, owners)
    on_them = torch.isin(owners, torch.tensor(members or case.members, device=owners.device))
    found = [rows for dim in range(squares.dim()) if (rows := _wrong_rows(case, squares, dim))]
    rows = min(found, key=lambda rows: rows.share, default=None)
    if members:
        # The ranks are at fault as a whole, unless many of the rows that they hold are right.
        split = [each for each in found if _edges(owners, each.dim)]
        rows = next((each for each in split if not _covers(each, on_them)), None)
        if rows is None:
            others = set(case.members) - set(members)
            grid = case.sharded.grid
            words = f"it is wrong on {name_ranks(grid, members)} only, and right on "
            advice = "Look for an offset, a position or an index that depends on the rank."
            return Finding("some-ranks", f"{words}{name_ranks(grid, others)}. {advice}", firm=False)
    if rows is None:
        return None
    held = f", on {name_ranks(case.sharded.grid, members)}" if members else ""
    several = len(rows.wrong) > 1
    words = (
        f"only row{'s' * several} {name_numbers(rows.wrong)} of dim {rows.dim} "
        f"{'are' if several else 'is'} wrong ({len(rows.wrong)} of {rows.length}{held}). "
    )
    return Finding("some-rows", words + _at_edges(case, rows, owners), firm=False)


def _wrong_members(case: Case, squares: Tensor, owners: Tensor) -> list[int]:
    labels = owners.flatten() + 1
    sums = torch.zeros(len(case.sharded.grid) + 1, dtype=squares.dtype, device=squares.device)
    sizes = sums.index_add(0, labels, torch.ones_like(squares).flatten())
    levels = (sums.index_add(0, labels, squares.flatten()) / sizes.clamp(min=1)).sqrt()
    holders = [member for member in case.members if sizes[member + 1]]
    for wrong in _splits(levels[[member + 1 for member in holders]], squares.numel()):
        members = [holders[at] for at in wrong]
        if _right_outside(case, torch.isin(owners, torch.tensor(members, device=owners.device))):
            return members
    return []


def _wrong_rows(case: Case, squares: Tensor, dim: int) -> _Rows | None:
    length = squares.size(dim)
    lines = squares.movedim(dim, 0).reshape(length, -1)
    for wrong in _splits(lines.mean(1).sqrt(), lines.numel()):
        mask = torch.zeros(length, dtype=torch.bool, device=squares.device)
        mask[wrong] = True
        shape = [length if each == dim else 1 for each in range(squares.dim())]
        # Scattered elements leave some rows untouched too, by chance.
        dense = lines.size(1) >= 4 and (lines[mask] > 0.25).float().mean() > 0.4
        gaps = {b - a for a, b in pairwise(wrong)}
        few = len(wrong) <= length / 2 or (length - len(wrong)) * lines.size(1) >= 6
        tidy = few and (len(runs(wrong)) <= 2 or len(gaps) <= 2) and length >= 4
        alone = tidy and (lines.size(1) < 4 or len(wrong) <= length / 4)
        # Under a causal mask the first row survives most faults.
        telling = length - len(wrong) > 1 or length <= 4
        if (dense or alone) and telling and _right_outside(case, mask.view(shape)):
            return _Rows(dim, wrong, length)
    return None


def _splits(levels: Tensor, elements: int) -> list[list[int]]:
    """The parts that stand well clear of the rest. `levels` are errors over the limit."""
    found = []
    for threshold in (1.0, 0.5, 4.0):
        wrong = levels > threshold
        if not wrong.any() or wrong.all():
            continue
        ranked = levels[wrong].sort().values
        typical = ranked[len(ranked) // (2 if 2 * len(ranked) <= len(levels) else 10)]
        if typical > _gap(len(levels), len(ranked), elements) * levels[~wrong].max():
            found.append(wrong.nonzero().flatten().tolist())
    return [each for at, each in enumerate(found) if each not in found[:at]]


def _gap(parts: int, wrong: int, elements: int) -> float:
    """Among random errors a few are small by chance, so few right elements must be far smaller."""
    choices = math.lgamma(parts + 1) - math.lgamma(wrong + 1) - math.lgamma(parts - wrong + 1)
    right = max(1, elements * (parts - wrong) // parts)
    return _GAP * math.exp((choices + math.log(100)) / right)


def _right_outside(case: Case, mask: Tensor) -> bool:
    """And right for a reason: where the truth is zero, any multiple of it is right too."""
    full, baseline = truth(case), case.baseline
    if not baseline.accepts(torch.where(mask, full, actual(case))):
        return False
    is_zero = baseline.accepts(torch.where(mask, full, 0))
    return not is_zero or baseline.accepts(torch.where(mask, 0, full))


def _covers(rows: _Rows, region: Tensor) -> bool:
    held = region.movedim(rows.dim, 0).reshape(rows.length, -1).any(1)
    return float(held[rows.wrong].sum()) > 0.85 * float(held.sum())


def _edges(owners: Tensor, dim: int) -> list[int]:
    lines = owners.movedim(dim, 0).reshape(owners.size(dim), -1)
    return list(((lines[1:] != lines[:-1]).any(1).nonzero().flatten() + 1).tolist())


def _at_edges(case: Case, rows: _Rows, owners: Tensor) -> str:
    grid, length = case.sharded.grid, rows.length
    counts = [grid.size(axes) for axes in axis_sets(grid)]
    for count in counts:
        if length > count and rows.wrong == list(range(length // count * count, length)):
            return f"That is the remainder of {length} // {count}: integer division drops it."
    own = _edges(owners, rows.dim)
    # A gathered result has no shards of its own, but it was made of some.
    gathered = [list(range(0, length, -(-length // count)))[1:] for count in counts]
    for edges in [own] if own else gathered:
        reach = min(_HALO, length / (len(edges) + 1) / 2)
        touching = all(
            {first, last + 1} & {*edges} or any(first < e <= last for e in edges)
            for first, last in runs(rows.wrong)
        )
        if touching and all(any(abs(row + 0.5 - e) < reach for e in edges) for row in rows.wrong):
            return (
                f"They lie at the shard boundaries ({name_numbers(edges)}): look for a missing "
                "halo or carry, or a mask that is off by one."
            )
    return "They do not follow the shard boundaries: look at masks, lengths and padding."
