"""Checks of one tensor."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from parcheck.checks import health
from parcheck.checks.group import Mesh
from parcheck.checks.pipeline import Check
from parcheck.checks.transfer import LocalShard, gather
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import HiddenBugWarning, UsageError
from parcheck.hashing import digest
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, coarsest, dtype_name
from parcheck.judge.limits import least_without_oracle
from parcheck.layouts import Grid, Placement, Replicate, as_layout, dtensor
from parcheck.layouts.grid import Axis
from parcheck.layouts.trees import Layouts
from parcheck.results import Cause, Comparison, Kind
from parcheck.verify.compare import compare_tensor
from parcheck.verify.overrides import Tolerances
from parcheck.verify.strength import with_ceiling

_TENSOR = Subject(Kind.TENSOR, "tensor")
_EMPTY = "the tensor is empty on every rank, so any code would pass."
_SEEDED_ALIKE = (
    "every rank has drawn the same random numbers, which hides a missing broadcast. Say "
    'rng="per_rank" in the marker.'
)


def few_roundings(full: Tensor, dtype: torch.dtype | None, terms: int) -> Baseline:
    """Make the baseline of a tensor for which no oracle can be run."""
    if dtype is None:
        return Baseline(full, None)
    return Baseline(full, dtype, terms, least=least_without_oracle(torch.finfo(dtype).eps))


def require_tensor(value: Any, function: str) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"{function} takes a tensor, not {type(value).__name__}")


def assert_close(
    local: Tensor | None,
    full: Tensor | ArrayLike,
    layout: Layouts = None,
    *,
    mesh: Mesh = None,
    tolerance: Tolerances = None,
) -> Tensor | None:
    """The ranks' `local` shards make up `full`, a tensor or a nested list, within a few roundings.

    The allowance is relative to the tensor's own scale. Returns `local`.
    """
    __tracebackhide__ = True
    this = Check("assert_close", mesh, tolerance)
    group = this.group
    this.overrides.require_matches([_TENSOR])
    expected = _expected(full)
    if local is not None:
        require_tensor(local, "assert_close")
    tensors = [
        LocalShard.of(_TENSOR, local, as_layout(layout), expected.shape, group),
        LocalShard.of(Subject(Kind.TENSOR, "full"), expected, Replicate(), expected.shape, group),
    ]
    gathered = gather(group, tensors)

    def compare() -> list[Outcome]:
        actual, wanted = gathered.values()
        truth = expected
        if coarsest(actual.dtype) and not coarsest(truth.dtype) and not isinstance(full, Tensor):
            truth = truth.double()  # [1, 2] written for floats
        dtype = coarsest(actual.dtype) and coarsest(actual.dtype, truth.dtype)
        baseline = few_roundings(truth, dtype, len(group.grid))
        copies = {id(shard): shard for shard in wanted.shards if shard is not None}
        if len(copies) > 1 and not all(map(baseline.accepts, copies.values())):
            raise UsageError(
                "`full` differs between ranks. Pass the whole expected tensor on every rank, and a "
                "layout that says which piece each holds (PerRank() for a row each)"
            )
        # Zeros that the user wrote down are a claim, unlike those that an oracle happens to give.
        outcome = compare_tensor(actual, baseline, this.overrides)
        return with_ceiling([replace(outcome, is_evidence=bool(truth.numel()))])

    this.settle(compare)
    this.conclude(
        lambda: health.of_dtensors(group.grid, {"the tensor": (local, as_layout(layout))})
    )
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


def assert_replicated(tensor: Tensor, axis: Axis = None, *, mesh: Mesh = None) -> Tensor:
    """Ranks along `axis` (default: all ranks) hold exactly the same values. Returns `tensor`."""
    __tracebackhide__ = True
    this, groups, local = _start("assert_replicated", tensor, axis, mesh)
    said = this.group.on_each(
        lambda: (digest(local), bool(local.isnan().any()), local.shape, local.is_floating_point()),
        tuple[str, bool, list[int], bool],
    )
    subject = Subject(Kind.REPLICAS, "tensor")
    shard = LocalShard(subject, local, Placement(tuple(local.shape)), "Replicate()")
    alike = all(said[m] == said[peers[0]] and not said[m][1] for peers in groups for m in peers)
    gathered = {} if alike else gather(this.group, [shard])

    def compare() -> list[Outcome]:
        for peers in groups if gathered else ():
            ranks = tuple(this.group.grid.ranks[member] for member in peers)
            shards = [gathered[subject].shards[member] for member in peers]
            assert shards[0] is not None
            placements = [Placement(tuple(shards[0].shape))] * len(peers)
            grid = Grid(("",), (len(peers),), ranks)
            sharded = Sharded(subject, "Replicate()", grid, placements, shards)
            outcome = Outcome.of(Case.judged(sharded, Baseline(shards[0], None)))
            if any(said[member][1] for member in peers):
                outcome = outcome.because(Finding(Cause.NON_FINITE, [Claim.HOLDS_NAN()]))
            elif not sharded.misfit():
                odd = [r for r, m in zip(ranks, peers, strict=True) if said[m] != said[peers[0]]]
                fact = Claim.DIFFER_FROM(ranks=odd, first=ranks[0])
                outcome = outcome.because(Finding(Cause.REPLICAS_DIFFER, [fact]))
            if outcome.failed:
                return [outcome]
        if not any(math.prod(shape) for _, _, shape, _ in said):
            return [Outcome.noted(subject, "weak", _EMPTY)]
        return [_passed(subject, local)]  # perhaps the same values in other bits, such as -0.0

    this.settle(compare)
    may_be_drawn = this.number == 0 and any(is_float for *_, is_float in said)
    if may_be_drawn and health.are_seeded_alike(this.group, local.device):
        warnings.warn(HiddenBugWarning(_SEEDED_ALIKE), stacklevel=2)
    return tensor


def assert_distinct(tensor: Tensor, axis: Axis = None, *, mesh: Mesh = None) -> Tensor:
    """No two ranks along `axis` (default: all ranks) hold the same values. Returns `tensor`."""
    __tracebackhide__ = True
    this, groups, shard = _start("assert_distinct", tensor, axis, mesh)
    values = shard + 0 if shard.is_floating_point() else shard  # -0.0 becomes 0.0
    said = this.group.on_each(lambda: [shard.numel() and digest(values), bool(shard.isnan().any())])
    subject, ranks = Subject(Kind.DISTINCT, "tensor"), this.group.grid.ranks

    def compare() -> list[Outcome]:
        pairs = [pair for peers in groups for pair in combinations(peers, 2)]
        twins = [(ranks[a], ranks[b]) for a, b in pairs if said[a][0] and said[a][0] == said[b][0]]
        if with_nan := [rank for rank, (_, nan) in zip(ranks, said, strict=True) if nan]:
            fact = Claim.NAN_ON(ranks=with_nan)
            return [Outcome.failure(subject, Finding(Cause.NON_FINITE, [fact]))]
        if twins:
            fact = Claim.SAME_VALUES(one=twins[0][0], other=twins[0][1])
            return [Outcome.failure(subject, Finding(Cause.IDENTICAL_SHARDS, [fact]))]
        if not any(values for values, _ in said):
            return [Outcome.noted(subject, "weak", _EMPTY)]
        return [_passed(subject, shard)]

    this.settle(compare)
    return tensor


def _start(
    function: str, tensor: Tensor, axis: Axis, mesh: Mesh
) -> tuple[Check, list[list[int]], Tensor]:
    require_tensor(tensor, function)
    this = Check(function, mesh, axis=axis)
    grid = this.group.grid
    axes = grid.names if axis is None else grid.axes(axis, function)
    return this, grid.groups(axes), dtensor.local(tensor).detach()


def _passed(subject: Subject, shard: Tensor) -> Outcome:
    shape, dtype = list(shard.shape), dtype_name(shard.dtype)
    return Outcome(Comparison(subject.name, subject.kind, "pass", shape=shape, dtype=dtype))
