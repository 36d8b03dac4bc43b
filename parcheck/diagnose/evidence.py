"""Where a failed tensor is wrong: the worst element, the error by rank, and a map of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from parcheck.judge.case import Case
from parcheck.results import Evidence, HeatMap

_MAP_SIZE, _MOST_EDGES = (48, 64), 32  # what a map in the report has room for
_CEILING = 2.0**100  # stands for an infinite error


def excess_of(case: Case, actual: Tensor | None = None) -> Tensor:
    """Each element's error over the limit. float32 is exact enough, and twice as fast to search."""
    actual = case.actual if actual is None else actual
    assert actual is not None
    return case.baseline.excess(actual).clamp_(max=_CEILING).float()


def locate(case: Case, with_map: bool = True, excess: Tensor | None = None) -> Evidence:
    """`excess` spares working it out again."""
    if case.actual is None or not case.actual.numel():
        return Evidence()
    excess = excess_of(case) if excess is None else excess
    by_rank = _by_rank(case, excess)
    shares = cache(partial(case.baseline.element_shares, case.actual, case.measure))
    if case.baseline.exact:  # every difference fails, but the largest is the one to show
        excess = excess * (1 + _distance(case.actual, case.baseline.truth))
    elif case.measure.statistic == "element":
        excess = shares()
    index = [int(i) for i in torch.unravel_index(excess.argmax(), excess.shape or (1,))]
    index = index[: excess.dim()]
    owners = owners_of(case)
    owner = int(owners[tuple(index)])
    is_sum = any(placement.partials > 1 for placement in case.sharded.placements)
    ranks = () if is_sum else case.sharded.grid.ranks  # a sum's elements belong to no one rank
    return Evidence(
        index=index,
        rank=None if is_sum or owner < 0 else case.sharded.grid.ranks[owner],
        value=_number(case.actual[tuple(index)]),
        expected=_number(case.baseline.truth[tuple(index)]),
        by_rank=by_rank,
        heat_map=_heat_map(shares(), owners, ranks) if with_map else None,
    )


def rms(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / math.sqrt(values.numel())


def _distance(actual: Tensor, truth: Tensor) -> Tensor:
    distance = (
        (actual.to(torch.complex128) - truth.to(torch.complex128))
        .abs()
        .nan_to_num(_CEILING, _CEILING)
    )
    return distance / distance.max().clamp(min=1e-300)


def _number(element: Tensor) -> float:
    return float(element.abs() if element.is_complex() else element)


def owners_of(case: Case) -> Tensor:
    """The member that each element comes from; -1 for none."""
    assert case.actual is not None
    owners = torch.full(case.actual.shape, -1, dtype=torch.int16, device=case.actual.device)
    for member in case.members:
        placement = case.sharded.placements[member]
        placement.put(owners, owners.new_full(placement.shape, member))
    return owners


def _by_rank(case: Case, worst: Tensor) -> list[float | None]:
    sharded = case.sharded
    found: list[float | None] = [None] * (max(sharded.grid.ranks) + 1)
    excess: dict[int, Tensor] = {}
    for members in sharded.versions():
        whole = worst if members == case.members else excess_of(case, sharded.full(members))
        excess |= {id(sharded.shards[member]): whole for member in members}
    for rank, placement, shard in zip(
        sharded.grid.ranks, sharded.placements, sharded.shards, strict=True
    ):
        if shard is not None and shard.numel() and placement.partials == 1:
            own = placement.take(excess[id(shard)])
            is_infinite = own.any() if case.baseline.exact else own.max() >= _CEILING
            found[rank] = math.inf if is_infinite else rms(own)
    return found


def _heat_map(excess: Tensor, owners: Tensor, ranks: Sequence[int]) -> HeatMap:
    """Keeps two dimensions, the sharded ones or else the longest, and the worst of the others."""
    vector = excess.dim() < 2
    excess, owners = torch.atleast_2d(excess), torch.atleast_2d(owners)
    edges = [edges_of(owners, dim, everywhere=True) for dim in range(owners.dim())]
    ranked = sorted(range(excess.dim()), key=lambda d: (bool(edges[d]), excess.shape[d], d))
    down, across = sorted(ranked[-2:])
    plane = excess.amax(ranked[:-2]) if excess.dim() > 2 else excess
    size = (min(plane.size(0), _MAP_SIZE[0]), min(plane.size(1), _MAP_SIZE[1]))
    cells = F.adaptive_max_pool2d(plane[None], size)[0].tolist()

    def label(dim: int) -> str:
        return "" if vector and dim == 0 else f"dim {dim - vector} ({excess.size(dim)})"

    def drawn(dim: int) -> list[int]:
        return edges[dim] if len(edges[dim]) <= _MOST_EDGES else []

    def holders(block: Tensor) -> list[int]:
        least, most = map(int, block.aminmax()) if block.numel() else (-1, -1)
        members = [least] if least == most else block.unique().tolist()  # which is slow
        return [ranks[member] for member in members if ranks and member >= 0]

    return HeatMap(
        cells=[[float(f"{cell:.3g}") for cell in row] for row in cells],
        row_label=label(down),
        column_label=label(across),
        row_edges=[edge / plane.size(0) for edge in drawn(down)],
        column_edges=[edge / plane.size(1) for edge in drawn(across)],
        shape=list(plane.shape),
        ranks=[
            [holders(block) for block in band.tensor_split(drawn(across), across)]
            for band in owners.tensor_split(drawn(down), down)
        ],
    )


def edges_of(owners: Tensor, dim: int, everywhere: bool) -> list[int]:
    """Where along `dim` the owner changes: at all indices of the other dimensions, or at any."""
    changes = owners.diff(dim=dim).bool().movedim(dim, 0).unsqueeze(-1)
    others = tuple(range(1, changes.dim()))
    found = changes.all(others) if everywhere else changes.any(others)
    return list((found.nonzero().flatten() + 1).tolist())
