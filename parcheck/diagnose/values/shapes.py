"""Pieces of the wrong shape: were rows lost to an integer division?"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from parcheck.diagnose.values.finding import Finding, axis_sets, name_numbers, truth
from parcheck.judge.case import Case
from parcheck.layouts.cuts import chunk
from parcheck.layouts.pieces import widened


def misfit(case: Case) -> Finding | None:
    if not (found := case.sharded.misfit()):
        return None
    return (_dropped_rows(case) if found[0] == "wrong-shape" else None) or Finding(*found)


def _dropped_rows(case: Case) -> Finding | None:
    grid, full = case.sharded.grid, truth(case)
    for axes in axis_sets(grid):
        count = grid.size(axes)
        for dim, length in enumerate(full.shape):
            each = length // count
            if not each or not length % count:
                continue
            # Either the ranks' pieces start at multiples of the short length, or each is cut short.
            for starts in (
                [position * each for position in range(count)],
                [chunk(length, position, count)[0] for position in range(count)],
            ):
                kept = [[r for r in range(at, at + each) if r < length] for at in starts]
                rows = [row for own in kept for row in own]
                joined = _joined(case, axes, dim, len(rows))
                if any(_matches(case, piece, dim, rows) for piece in joined):
                    lost = name_numbers(sorted(set(range(length)) - set(rows)))
                    return Finding(
                        "some-rows",
                        f"rows {lost} of dim {dim} are missing, and the others are right: "
                        f"{length} // {count} gives each rank {each}, which drops the remainder. "
                        "Pad, or let the pieces be uneven.",
                    )
    return None


def _joined(case: Case, axes: tuple[str, ...], dim: int, length: int) -> Iterator[Tensor]:
    """What the first ranks along these axes hold, if it is `length` rows."""
    line = [
        p for m in case.sharded.grid.groups(axes)[0] if (p := case.sharded.pieces[m]) is not None
    ]
    shape = list(case.baseline.truth.shape)
    if all(
        p.dim() == len(shape) and all(p.size(d) == n for d, n in enumerate(shape) if d != dim)
        for p in line
    ):
        for pieces in (line, line[:1]):
            if pieces and sum(piece.size(dim) for piece in pieces) == length:
                yield torch.cat(pieces, dim)


def _matches(case: Case, held: Tensor, dim: int, rows: list[int]) -> bool:
    full = truth(case)
    index = torch.tensor(rows, device=full.device)
    return case.baseline.accepts(full.index_copy(dim, index, widened(held).to(full)))
