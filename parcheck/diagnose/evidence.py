"""Where a failed tensor is wrong: the worst element, the error by rank, and a map of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from parcheck.judge.baseline import Fixed
from parcheck.judge.case import Case
from parcheck.layouts.pieces import assemble
from parcheck.results import Evidence, HeatMap

_MAP_SIZE = (48, 64)
_MOST_EDGES = 32
_CEILING = 1e30  # stands for an infinite error


def locate(case: Case, with_map: bool = True) -> Evidence:
    if case.actual is None or not case.actual.numel():
        return Evidence()
    excess = case.baseline.excess(case.actual).clamp(max=_CEILING)
    if case.baseline.exact:  # every difference fails, but the largest is the one to show
        excess = excess * (1 + _distance(case.actual, case.baseline.truth))
    index = [int(i) for i in torch.unravel_index(excess.argmax(), excess.shape or (1,))]
    index = index[: excess.dim()]
    owners = owners_of(case)
    owner = int(owners[tuple(index)])
    is_sum = any(placement.terms > 1 for placement in case.sharded.placements)
    ranks = () if is_sum else case.sharded.grid.ranks  # a sum's elements belong to no one rank
    return Evidence(
        index=index,
        rank=None if is_sum or owner < 0 else case.sharded.grid.ranks[owner],
        value=_number(case.actual[tuple(index)]),
        expected=_number(case.baseline.truth[tuple(index)]),
        by_rank=_by_rank(case),
        heat_map=_heat_map(_by_element(case, excess), owners, ranks) if with_map else None,
    )


def _by_element(case: Case, excess: Tensor) -> Tensor:
    """Over the limit for a single element, so that no cell of a right part is above 1."""
    baseline = case.baseline
    if baseline.exact or isinstance(baseline.tolerance, Fixed):
        return excess
    share = baseline.limit / float(baseline.limits.local.peaks.max())
    return torch.where(excess < _CEILING, excess * share, excess)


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


def _by_rank(case: Case) -> list[float | None]:
    sharded = case.sharded
    found: list[float | None] = [None] * (max(sharded.grid.ranks) + 1)
    excess: dict[int, Tensor] = {}
    for members in sharded.versions():
        whole = case.baseline.excess(assemble(sharded.placements, sharded.pieces, members))
        excess |= {id(sharded.pieces[m]): whole.clamp(max=_CEILING) for m in members}
    for rank, placement, piece in zip(
        sharded.grid.ranks, sharded.placements, sharded.pieces, strict=True
    ):
        if piece is not None and piece.numel() and placement.terms == 1:
            found[rank] = float(placement.take(excess[id(piece)]).square().mean().sqrt())
    return found


def _heat_map(excess: Tensor, owners: Tensor, ranks: Sequence[int]) -> HeatMap:
    """Keeps two dimensions, the sharded ones first, and shows the worst over the others."""
    vector = excess.dim() < 2
    excess, owners = torch.atleast_2d(excess), torch.atleast_2d(owners)
    edges = [_edges(owners, dim) for dim in range(owners.dim())]
    ranked = sorted(range(excess.dim()), key=lambda d: (bool(edges[d]), excess.shape[d] > 1, d))
    down, across = sorted(ranked[-2:])
    plane = excess.amax(ranked[:-2]) if excess.dim() > 2 else excess
    size = (min(plane.size(0), _MAP_SIZE[0]), min(plane.size(1), _MAP_SIZE[1]))
    cells = F.adaptive_max_pool2d(plane[None], size)[0].tolist()

    def label(dim: int) -> str:
        return "" if vector and dim == 0 else f"dim {dim - vector} ({excess.size(dim)})"

    def drawn(dim: int) -> list[int]:
        return edges[dim] if len(edges[dim]) <= _MOST_EDGES else []

    def holders(block: Tensor) -> list[int]:
        return [ranks[member] for member in block.unique().tolist() if ranks and member >= 0]

    return HeatMap(
        cells=[[math.inf if c >= _CEILING else float(f"{c:.3g}") for c in row] for row in cells],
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


def _edges(owners: Tensor, dim: int) -> list[int]:
    """Where along `dim` the owner changes, for every index of the other dimensions."""
    lines = owners.movedim(dim, 0).reshape(owners.size(dim), -1)
    return list(((lines[1:] != lines[:-1]).all(1).nonzero().flatten() + 1).tolist())
