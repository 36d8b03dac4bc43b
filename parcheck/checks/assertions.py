"""Checks of one tensor."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.checks.group import Group
from parcheck.checks.overrides import Overrides
from parcheck.checks.transfer import LocalShard, collect, digest
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, coarsest, dtype_name
from parcheck.layouts import Grid, Placement, Replicate, as_layout, dtensor
from parcheck.layouts.grid import Axis
from parcheck.results import Comparison

_TENSOR = Subject("tensor", "tensor")


def few_roundings(full: Tensor, dtype: torch.dtype | None, terms: int) -> Baseline:
    """The baseline where no oracle can be run. Wide dtypes also round inside their long sums."""
    if dtype is None:
        return Baseline(full, None)
    least = torch.finfo(dtype).eps * (4 if dtype.itemsize > 2 else 0.5)
    return Baseline(full, dtype, terms, least=least)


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
    group = Group.of(mesh)
    exam = Exam(group, Overrides(tolerance))
    exam.overrides.require_matches([_TENSOR])
    expected = _expected(full)
    if local is not None:
        require_tensor(local, "assert_close")
    tensors = [
        LocalShard.of(_TENSOR, local, as_layout(layout), expected.shape, group),
        LocalShard.of(_TENSOR, expected, Replicate(), expected.shape, group),
    ]
    gathered = collect(group, tensors)

    def judge() -> None:
        actual, wanted = gathered
        truth = expected
        if coarsest(actual.dtype) and not coarsest(truth.dtype) and not isinstance(full, Tensor):
            truth = truth.double()  # [1, 2] written for floats
        dtype = coarsest(actual.dtype) and coarsest(actual.dtype, truth.dtype)
        baseline = few_roundings(truth, dtype, len(group.grid))
        copies = {id(piece): piece for piece in wanted.pieces if piece is not None}
        if len(copies) > 1 and not all(map(baseline.accepts, copies.values())):
            raise UsageError(
                "`full` differs between ranks. Pass the whole expected tensor on every rank, and a "
                "layout that says which piece each holds (PerRank() for a row each)"
            )
        exam.compare(actual, baseline)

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
    said = exam.group.on_each(lambda: [digest(piece), bool(piece.isnan().any()), piece.shape])
    subject = Subject("replicas", "tensor")
    if all(said[m] == said[peers[0]] and not said[m][1] for peers in groups for m in peers):
        exam.settle(lambda: exam.add(_passed(subject, piece)))
        return tensor
    gathered = collect(
        exam.group, [LocalShard(subject, piece, Placement(tuple(piece.shape)), "Replicate()")]
    )

    def judge() -> None:
        for peers in groups:
            ranks = tuple(exam.group.grid.ranks[member] for member in peers)
            pieces = [gathered[0].pieces[member] for member in peers]
            assert pieces[0] is not None
            placements = [Placement(tuple(pieces[0].shape))] * len(peers)
            sharded = Sharded(
                subject, "Replicate()", Grid(("",), (len(peers),), ranks), placements, pieces
            )
            case = Case.judged(sharded, Baseline(pieces[0], None))
            if not case.measure.passes:
                failure = exam.add(case.record(), case)
                odd = [r for r, m in zip(ranks, peers, strict=True) if said[m] != said[peers[0]]]
                if any(said[member][1] for member in peers):
                    failure.blame("non-finite", "it holds NaN, which equals nothing.")
                elif not sharded.misfit():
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
    said = exam.group.on_each(lambda: [piece.numel() and digest(values), bool(piece.isnan().any())])
    subject, ranks = Subject("distinct", "tensor"), exam.group.grid.ranks

    def judge() -> None:
        pairs = [pair for peers in groups for pair in combinations(peers, 2)]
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
    group = Group.of(mesh)
    axes = group.grid.names if axis is None else group.grid.axes(axis, function)
    return Exam(group), group.grid.groups(axes), dtensor.local(tensor).detach()


def _passed(subject: Subject, piece: Tensor) -> Comparison:
    shape, dtype = list(piece.shape), dtype_name(piece.dtype)
    return Comparison(subject.name, subject.kind, "pass", shape=shape, dtype=dtype)
