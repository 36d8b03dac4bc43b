"""Ranks that should agree and do not, and ranks that agree and should not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from parcheck.diagnose.values.factors import offset_along
from parcheck.diagnose.values.finding import (
    Clues,
    Finding,
    actual,
    axis_argument,
    axis_sets,
    explains,
    fits,
    name_axes,
    name_ranks,
    truth,
)
from parcheck.judge.case import Case, Sharded
from parcheck.layouts.pieces import widened


def are_apart(case: Case) -> bool:
    """Whether replicas differ by more than the noise."""
    sharded = case.sharded
    others = (sharded.full(members) for members in sharded.versions() if members != case.members)
    return any(not case.baseline.accepts(actual(case) - other + truth(case)) for other in others)


def missing_reduction(case: Case, clues: Clues) -> Finding | None:
    sharded, grid = case.sharded, case.sharded.grid
    kind = sharded.subject.kind
    if len(case.versions) < 2 or kind in ("weight", "update") or not are_apart(case):
        return None
    for axes in axis_sets(grid):
        if (summed := _summed(sharded, axes)) is None:
            continue
        totals = [summed.full(members) for members in summed.versions()]
        over = name_axes(grid, axes)
        for op, words, repaired in _readings(case, clues, axes, totals):
            if all(explains(case, each) for each in repaired):
                advice = "An all-reduce is missing" + _declaration(case, axes, op) + "."
                return Finding("missing-reduction", f"{words.format(over)} {advice}")
    return None


def _readings(
    case: Case, clues: Clues, axes: tuple[str, ...], totals: list[Tensor]
) -> Iterator[tuple[str, str, list[Tensor]]]:
    """The reduction that could be declared, the words, and the totals as they would be."""
    grid, full = case.sharded.grid, truth(case)
    count = grid.size(axes)
    partial = "each rank holds a partial sum: added up over {} they match the oracle"
    yield "sum", partial + ".", totals
    words = "each rank holds the result of its own data: averaged over {} they match the oracle."
    yield "avg", words, [total / count for total in totals]
    if full.numel() < 4:
        return
    for other in (each for each in axis_sets(grid) if not set(each) & set(axes)):
        size = grid.size(other)
        words = f", times {size}: the sum ran over {name_axes(grid, other)}, the wrong axis."
        yield "", partial + words, [total / size for total in totals]
    for name, whole in clues.known.items():
        if whole.shape == full.shape:
            words = f", but for the residual, which every rank has in full ({_plain(name)})."
            yield "", partial + words, [t - (count - 1) * widened(whole).to(t) for t in totals]
    if full.dim() > 1 and full.numel() >= 4 * full.size(-1):
        words = ", but for a bias, which every rank has in full."
        yield "", partial + words, [t - offset_along(t - full, [-1]) for t in totals]


def _plain(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def _declaration(case: Case, axes: tuple[str, ...], op: str) -> str:
    axis = axis_argument(case.sharded.grid, axes)
    arguments = ", ".join(filter(None, ['"avg"' * (op == "avg"), axis and f"axis={axis}"]))
    layout = f"Partial({arguments})"
    if case.sharded.subject.kind == "gradient":
        layout = f"Replicate(grad={layout})"
    return f", or declare {layout}" if op else ""


def _summed(sharded: Sharded, axes: tuple[str, ...]) -> Sharded | None:
    """The pieces after an all-reduce, if the ranks along these axes are replicas."""
    pieces = list(sharded.pieces)
    for group in sharded.grid.groups(axes):
        holders = [member for member in group if sharded.pieces[member] is not None]
        if len({sharded.placements[member] for member in holders}) > 1:
            return None
        terms = [widened(piece) for m in holders if (piece := sharded.pieces[m]) is not None]
        total = torch.stack(terms).sum(0) if terms else None
        for member in holders:
            pieces[member] = total
    return replace(sharded, pieces=pieces)


def replicas_differ(case: Case, clues: Clues) -> Finding | None:
    sharded = case.sharded
    if len(case.versions) < 2 or not are_apart(case):
        return None
    full = truth(case)
    right: list[int] = []
    wrong: list[int] = []
    for member, (placement, piece) in enumerate(
        zip(sharded.placements, sharded.pieces, strict=True)
    ):
        if piece is not None and placement.terms == 1:
            alone = full.clone()
            placement.put(alone, widened(piece) * placement.weight)
            (right if fits(case, alone) else wrong).append(member)
    words = "ranks that should hold the same values do not"
    if right and wrong:
        grid = sharded.grid
        words += f": it is right on {name_ranks(grid, right)}, wrong on {name_ranks(grid, wrong)}"
    kind = sharded.subject.kind
    advice = {
        "weight": " Seed the ranks alike or broadcast their weights, or pass load=True.",
        "update": " The gradients were right, so the ranks clipped or stepped differently.",
    }
    firm = kind in advice or any(version.passes for version in case.versions)
    return Finding("replicas-differ", f"{words}.{advice.get(kind, '')}", firm)


def identical_shards(case: Case, clues: Clues) -> Finding | None:
    sharded, full = case.sharded, truth(case)
    if sharded.subject.kind == "gradient":  # no seed or slice: a backward gathered the wrong thing
        return None
    twins = set()
    for a, b in combinations(case.members, 2):
        first, second = sharded.placements[a], sharded.placements[b]
        one, other = sharded.pieces[a], sharded.pieces[b]
        if one is None or other is None or first.cuts == second.cuts or one.numel() < 2:
            continue
        if one.shape == other.shape and one.equal(other) and (one != one.flatten()[0]).any():
            copied = full.clone()
            second.put(copied, first.take(full))
            if not case.baseline.accepts(copied):
                twins |= {a, b}
    if not twins:
        return None
    return Finding(
        "identical-shards",
        f"{name_ranks(sharded.grid, twins)} hold pieces with the same values, where the oracle's "
        "differ. Do they share a random seed, or take the same slice?",
    )
