"""What shows at a glance: wrong shapes, NaN, zeros, and a difference in the last bits."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.layouts.cuts import chunk
from parcheck.layouts.shards import widened
from parcheck.results import Cause, Kind
from parcheck.watch.poison import holds_poison


def dropped_rows(wrong: WrongTensor) -> Finding | None:
    """Shards of the wrong shape, because an integer division lost the remainder."""
    if wrong.case.actual is not None:
        return None
    for axes in axis_sets(wrong.grid):
        count = wrong.grid.size(axes)
        line = [p for m in wrong.grid.groups(axes)[0] if (p := wrong.sharded.shards[m]) is not None]
        for dim, length in enumerate(wrong.truth.shape):
            if not (each := length // count) or not length % count:
                continue
            # Either the ranks' shards start at multiples of the short length, or each is cut short.
            chunks = [chunk(length, position, count)[0] for position in range(count)]
            for starts in (range(0, each * count, each), chunks):
                rows = [row for at in starts for row in range(at, at + each) if row < length]
                if any(_are_rows(wrong, shards, dim, rows) for shards in (line, line[:1])):
                    lost = sorted(set(range(length)) - set(rows))
                    sizes = {"length": length, "count": count, "each": each}
                    fact = Claim.DROPPED_ROWS(rows=lost, dim=dim, **sizes)
                    return Finding(Cause.SOME_ROWS, [fact])
    return None


def _are_rows(wrong: WrongTensor, shards: list[Tensor], dim: int, rows: list[int]) -> bool:
    full = wrong.truth
    across = {(each.dim(), each.shape[:dim], each.shape[dim + 1 :]) for each in (full, *shards)}
    if len(across) > 1 or sum(shard.size(dim) for shard in shards) != len(rows):
        return False
    index, joined = torch.tensor(rows, device=full.device), torch.cat(shards, dim)
    return wrong.baseline.accepts(full.index_copy(dim, index, widened(joined).to(full)))


def misfit(wrong: WrongTensor) -> Finding | None:
    found = wrong.sharded.misfit()
    return found and Finding(found[0], [Claim.QUOTED(text=found[1])])


def non_finite(wrong: WrongTensor) -> Finding | None:
    actual, truth = wrong.given.actual, widened(wrong.given.baseline.truth)
    assert actual is not None
    if math.isfinite(wrong.given.measure.error + wrong.given.baseline.size):
        return None
    if truth.isnan().any():
        return Finding(Cause.NON_FINITE, [Claim.ORACLE_NAN()])
    fills = truth.isinf() if (fills := wrong.given.baseline.fills) is None else fills
    if not (bad := actual.isnan() | (actual.isinf() & ~fills)).any():
        return None
    shards = enumerate(wrong.given.sharded.shards)
    holders = [m for m, shard in shards if shard is not None and not shard.isfinite().all()]
    rows = None
    for dim in reversed(range(bad.dim())):
        lines = bad.movedim(dim, 0).reshape(bad.size(dim), -1)
        if lines.size(1) > 1 and lines.any(1).equal(lines.all(1)) and not lines.all():
            rows = Claim.FILLING_ROWS(rows=lines.any(1).nonzero().flatten().tolist(), dim=dim)
    ranks = Claim.ON_RANKS(members=holders) if holders else None
    fact = Claim.NON_FINITE(count=int(bad.sum()), total=bad.numel(), ranks=ranks, rows=rows)
    if any(map(holds_poison, filter(torch.is_tensor, wrong.given.sharded.shards))):
        return Finding(Cause.NON_FINITE, [fact, Claim.POISON()])
    return Finding(Cause.NON_FINITE, [fact])


def complex_and_real(wrong: WrongTensor) -> Finding | None:
    differ = wrong.actual.is_complex() != wrong.truth.is_complex()
    return Finding(Cause.UNEXPLAINED, [Claim.COMPLEX()]) if differ else None


def last_bits(wrong: WrongTensor) -> Finding | None:
    """A tensor that had to be equal, and would have passed with one rounding allowed."""
    if not wrong.case.measure.passes:
        return None
    if any(version.passes for version in wrong.given.versions):
        return Finding(Cause.REPLICAS_DIFFER, [Claim.COPIES_LAST_BITS()])
    return Finding(Cause.PRECISION, [Claim.LAST_BITS()])


def zeros(wrong: WrongTensor) -> Finding | None:
    if any(shard.any() for shard in wrong.sharded.shards if shard is not None):
        return None
    if wrong.kind == Kind.GRADIENT and wrong.clues.forward_detects is not None:
        return Finding(Cause.WRONG_BACKWARD, [Claim.NO_GRADIENT()], proven=False)
    return Finding(Cause.UNEXPLAINED, [Claim.ZEROS()], proven=False)
