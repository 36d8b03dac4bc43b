"""Causes proven by changing one thing in a rerun, and seeing the failure go."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice, product
from typing import Any

import torch

from parcheck.diagnose.claims import Claim
from parcheck.diagnose.findings import Cause, Finding
from parcheck.diagnose.from_reruns.requests import Change, Rerun
from parcheck.diagnose.from_values.places import confined
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.judge import Baseline
from parcheck.judge.case import Case, dtype_name

_GONE = 0.05  # of a 16-bit limit: what float32 may leave of an error that was only rounding
_FLOAT32 = 1e-5  # a generous relative noise, as no float32 oracle has been run
_MOST_SUMS = 6  # reruns


def rerun(search: Search, **changes: Any) -> Rerun | None:
    names = [wrong.subject.name for wrong in search.failures]
    return search.reruns(Change(names, **changes)) if search.reruns else None


def used(again: Rerun, wrong: WrongTensor) -> float:
    """The share of its allowance that a wrong tensor took this time."""
    return Case.judged(again.results[wrong.subject], wrong.given.baseline).measure.used


def control(search: Search, **changes: Any) -> Rerun | None:
    """A rerun that only looks. It counts if the failure comes back."""
    again = rerun(search, **changes)
    return again if again and used(again, search.wrong) > 1 else None


def _wide(search: Search) -> Rerun | None:
    return search.recall(control) and rerun(search, wide=True)


def _narrow_dtype(wrong: WrongTensor) -> torch.dtype | None:
    dtype = wrong.baseline.dtype
    return dtype if dtype is not None and dtype.itemsize < torch.float32.itemsize else None


def in_float32(search: Search) -> Finding | None:
    wrong, narrow = search.wrong, _narrow_dtype(search.wrong)
    same, wide = search.recall(control), search.recall(_wide)
    allowed = _GONE if narrow else 1
    if not same or not wide or not all(used(wide, each) <= allowed for each in search.failures):
        return None
    covers = [each.subject for each in search.failures]
    # An error as large as the values is no rounding, but another branch.
    is_gross = float((wrong.actual - wrong.truth).abs().max()) > wrong.baseline.size / 2
    in_rows = (where := wrong.recall(confined)) and where.cause == Cause.SOME_ROWS
    if same.choices != wide.choices or (in_rows and is_gross):
        return Finding(Cause.DISCRETE_FLIP, [Claim.FLIP()], covers)
    fact = Claim.LOSES_MORE(dtype=dtype_name(narrow)) if narrow else Claim.CASTS()
    return Finding(Cause.PRECISION, [fact], covers)


def pattern_in_float32(search: Search) -> Finding | None:
    """It is wrong in float32 too, where the noise hides less of the pattern."""
    wrong, wide = search.wrong, search.recall(_wide)
    if not _narrow_dtype(wrong) or not wide or used(wide, wrong) <= 1:
        return None
    sharp = Baseline(wrong.given.baseline.truth, torch.float32, len(wrong.grid), least=_FLOAT32)
    case = Case.judged(wide.results[wrong.subject], sharp)
    found = search.from_values(WrongTensor(case, wrong.clues))
    facts = [*found.facts, Claim.WRONG_IN_FLOAT32()]
    return None if found.cause == Cause.PRECISION else replace(found, facts=facts)


def sum_in_backward(search: Search) -> Finding | None:
    """Add the all-reduce that a hand-written gather or copy may have left out of its backward."""
    same = search.recall(control)
    functions = sorted(set.intersection(*map(set, same.functions))) if same else []
    for axes, function in islice(product(axis_sets(search.wrong.grid), functions), _MOST_SUMS):
        again = rerun(search, sum_before=function, sum_over=axes)
        if again and all(used(again, wrong) <= 1 for wrong in search.failures):
            fact = Claim.SUM_IN_BACKWARD(function=function, axes=axes)
            return Finding(Cause.MISSING_REDUCTION, [fact], [w.subject for w in search.failures])
    return None
