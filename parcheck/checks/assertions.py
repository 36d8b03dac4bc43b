"""Checks of one tensor."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.checks.overrides import Overrides
from parcheck.checks.references import coarsest
from parcheck.checks.team import Team
from parcheck.checks.transfer import Held, collect, digest
from parcheck.errors import UsageError
from parcheck.judge import Standard
from parcheck.judge.case import Case, Spread, Subject, dtype_name
from parcheck.layouts import Grid, Replicate, Seat, as_layout, dtensor
from parcheck.layouts.grid import Axis
from parcheck.results import Comparison

_TENSOR = Subject("tensor", "tensor")


def few_roundings(full: Tensor, dtype: torch.dtype | None, terms: int) -> Standard:
    """The standard where no oracle can be run. Wide dtypes also round inside their long sums."""
    if dtype is None:
        return Standard(full, None)
    least = torch.finfo(dtype).eps * (4 if dtype.itemsize > 2 else 0.5)
    return Standard(full, dtype, terms, least=least)


def require_tensor(value: Any, function: str) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"{function} takes a tensor, not {type(value).__name__}")


def assert_close(
    local: Tensor | None, full: Any, layout: Any = None, *, mesh: Any = None, tolerance: Any = None
) -> Tensor | None:
    """The ranks' `local` pieces make up `full`, a tensor or a nested list, within a few roundings.

    The allowance is relative to the tensor's own scale. Returns `local`.
    """
    __tracebackhide__ = True
    team = Team.of(mesh)
    exam = Exam(team, Overrides(tolerance))
    exam.overrides.require_matches([_TENSOR])
    expected = _expected(full)
    if local is not None:
        require_tensor(local, "assert_close")
    tensors = [
        Held.of(_TENSOR, local, as_layout(layout), expected.shape, team),
        Held.of(_TENSOR, expected, Replicate(), expected.shape, team),
    ]
    spreads = collect(team, tensors)

    def judge() -> None:
        actual, wanted = spreads
        truth = expected
        if coarsest(actual.dtype) and not coarsest(truth.dtype) and not isinstance(full, Tensor):
            truth = truth.double()  # [1, 2] written for floats
        dtype = coarsest(actual.dtype) and coarsest(actual.dtype, truth.dtype)
        standard = few_roundings(truth, dtype, len(team.grid))
        copies = {id(piece): piece for piece in wanted.pieces if piece is not None}
        if len(copies) > 1 and not all(map(standard.accepts, copies.values())):
            raise UsageError(
                "`full` differs between ranks. Pass the whole expected tensor on every rank, and a "
                "layout that says which piece each holds (PerRank() for a row each)"
            )
        exam.compare(actual, standard)

    exam.settle(judge)
    exam.conclude()
    return local


def _expected(full: Any) -> Tensor:
    if dtensor.is_dtensor(full):
        full = full.full_tensor()
    if isinstance(full, Tensor):
        return dtensor.local(full).detach()
    try:
        guess = torch.as_tensor(full)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"`full` must be a tensor or a nested list of numbers: {error}") from None
    is_literal = guess.is_floating_point() and not hasattr(full, "dtype")
    return torch.as_tensor(full, dtype=torch.float64) if is_literal else guess


def assert_replicated(tensor: Tensor, axis: Axis = None, *, mesh: Any = None) -> Tensor:
    """Ranks along `axis` (default: all ranks) hold exactly the same values. Returns `tensor`."""
    __tracebackhide__ = True
    exam, groups, piece = _start("assert_replicated", tensor, axis, mesh)
    said = exam.team.on_each(lambda: [digest(piece), bool(piece.isnan().any()), piece.shape])
    subject = Subject("replicas", "tensor")
    if all(said[m] == said[group[0]] and not said[m][1] for group in groups for m in group):
        exam.settle(lambda: exam.add(_passed(subject, piece)))
        return tensor
    spreads = collect(exam.team, [Held(subject, piece, Seat(tuple(piece.shape)), "Replicate()")])

    def judge() -> None:
        for group in groups:
            ranks = tuple(exam.team.grid.ranks[member] for member in group)
            pieces = [spreads[0].pieces[member] for member in group]
            assert pieces[0] is not None
            seats = [Seat(tuple(pieces[0].shape))] * len(group)
            spread = Spread(
                subject, "Replicate()", Grid(("",), (len(group),), ranks), seats, pieces
            )
            case = Case.judged(spread, Standard(pieces[0], None))
            if not case.measure.passes:
                failure = exam.add(case.record(), case)
                odd = [r for r, m in zip(ranks, group, strict=True) if said[m] != said[group[0]]]
                if any(said[member][1] for member in group):
                    failure.blame("non-finite", "it holds NaN, which equals nothing.")
                elif not spread.misfit():
                    failure.blame("replicas-differ", f"ranks {odd} differ from rank {ranks[0]}.")
                return
        exam.add(_passed(subject, piece))  # the same values in other bits, such as -0.0

    exam.settle(judge)
    return tensor


def assert_distinct(tensor: Tensor, axis: Axis = None, *, mesh: Any = None) -> Tensor:
    """No two ranks along `axis` (default: all ranks) hold the same values. Returns `tensor`."""
    __tracebackhide__ = True
    exam, groups, piece = _start("assert_distinct", tensor, axis, mesh)
    values = piece + 0 if piece.is_floating_point() else piece  # -0.0 becomes 0.0
    said = exam.team.on_each(lambda: [piece.numel() and digest(values), bool(piece.isnan().any())])
    subject, ranks = Subject("distinct", "tensor"), exam.team.grid.ranks

    def judge() -> None:
        pairs = [pair for group in groups for pair in combinations(group, 2)]
        twins = [(ranks[a], ranks[b]) for a, b in pairs if said[a][0] and said[a][0] == said[b][0]]
        if with_nan := [rank for rank, (_, nan) in zip(ranks, said, strict=True) if nan]:
            exam.fail(subject, "non-finite", f"it holds NaN on ranks {with_nan}.")
        elif twins:
            words = "ranks {} and {} hold the same values".format(*twins[0])
            exam.fail(subject, "identical-shards", f"{words}. Do they share a random seed?")
        else:
            exam.add(_passed(subject, piece))

    exam.settle(judge)
    return tensor


def _start(
    function: str, tensor: Tensor, axis: Axis, mesh: Any
) -> tuple[Exam, list[list[int]], Tensor]:
    require_tensor(tensor, function)
    team = Team.of(mesh)
    axes = team.grid.names if axis is None else team.grid.axes(axis, function)
    return Exam(team), team.grid.groups(axes), dtensor.local(tensor).detach()


def _passed(subject: Subject, piece: Tensor) -> Comparison:
    shape, dtype = list(piece.shape), dtype_name(piece.dtype)
    return Comparison(subject.name, subject.kind, "pass", shape=shape, dtype=dtype)
