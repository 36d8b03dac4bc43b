"""Causes proven by changing one thing in a rerun, and seeing the failure go."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import torch

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.from_reruns.requests import Change, Rerun
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import PASS, WrongTensor, axis_sets
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Subject, dtype_name
from parcheck.results import Cause, Kind

_GONE = 0.05  # of a 16-bit limit: what float32 may leave of an error that was only rounding
_FLOAT32 = 1e-5  # a generous relative noise, as no float32 oracle has been run
_FUTILE = {Claim.RERUN_FAILED, Claim.RERUN_DIFFERS}  # no rerun on stand-ins follows these
_MOST_RERUNS = 6  # for one hypothesis


def rerun(search: Search, also: Sequence[Subject] = (), **changes: Any) -> Rerun | None:
    """Run the ranks' pass again, and bring back the wrong results and `also` these."""
    names = [wrong.subject.name for wrong in search.failures if wrong.kind in PASS]
    names += [each.name for each in also]
    is_futile = search.setbacks.keys() & _FUTILE
    if search.reruns is None or search.reruns.only_in_place or is_futile or not search.has_time():
        return None
    again = search.reruns.ask(Change(names, **changes))
    if again is None and not changes.keys() - {"spots", "backward", "record"}:
        search.setbacks[Claim.RERUN_FAILED] = None  # with nothing changed, so it would fail again
    return again


def in_place(search: Search, record: str) -> Rerun | None:
    """Rerun on the real tensors, where stand-ins fail or leave out a hook or the micro-batches."""
    if search.reruns is None or not search.reruns.may_be_in_place or not search.has_time():
        return None
    results = [record] if search.wrong.kind in PASS else []
    again = search.reruns.ask(Change(results, record=record, in_place=True))
    if again is None:
        search.setbacks[Claim.IN_PLACE_FAILED] = None
    if again is None or not _is_same(again, search.wrong):
        return None
    for setback in _FUTILE:
        search.setbacks.pop(setback, None)
    return again


def used(again: Rerun, wrong: WrongTensor) -> float:
    """The share of its allowance that a wrong tensor took this time."""
    return Case.judged(again.results[wrong.subject], wrong.given.baseline).measure.used


def control(search: Search, **changes: Any) -> Rerun | None:
    """A rerun that only looks. It counts if the same wrong values come back."""
    again = rerun(search, **changes)
    if again is None or _is_same(again, search.wrong):
        return again
    search.setbacks[Claim.RERUN_DIFFERS] = None
    return None


def _is_same(again: Rerun, wrong: WrongTensor) -> bool:
    if wrong.subject not in again.results:
        return True
    case = Case.judged(again.results[wrong.subject], wrong.given.baseline)
    if not math.isfinite(wrong.given.measure.error + case.measure.error):
        return not case.measure.passes
    return case.actual is not None and wrong.fits(
        wrong.minus(case.sharded.full(wrong.case.members))
    )


def _wide(search: Search) -> Rerun | None:
    return search.recall(control) and rerun(search, wide=True)


def narrow_dtype(wrong: WrongTensor) -> torch.dtype | None:
    dtype = wrong.baseline.dtype
    return dtype if dtype is not None and dtype.itemsize < torch.float32.itemsize else None


def _is_cured(search: Search, again: Rerun | None, allowed: float = 1) -> bool:
    return again is not None and all(
        used(again, each) <= allowed for each in search.failures if each.kind in PASS
    )


def in_float32(search: Search) -> Finding | None:
    """Test whether the code is right without 16 bits, and then whether one line is to blame."""
    narrow, same = narrow_dtype(search.wrong), search.recall(control)
    reports = same.ranks if same else []
    casts = dict.fromkeys(line for rank in reports for line in rank.casts if line)
    if not same or not (narrow or casts):
        return None
    if not _is_cured(search, search.recall(_wide), _GONE if narrow else 1):
        return None
    covers = [each.subject for each in search.failures if each.kind in PASS]
    for line in islice(casts, _MOST_RERUNS):
        if _is_cured(search, rerun(search, wide_at=line)):
            return Finding(Cause.PRECISION, [Claim.ONE_CAST(site=line)], covers, line=line)
    fact = Claim.LOSES_MORE(dtype=dtype_name(narrow)) if narrow else Claim.CASTS()
    return Finding(Cause.PRECISION, [fact], covers)


def pattern_in_float32(search: Search) -> Finding | None:
    """Diagnose a 16-bit failure in float32, where the noise hides less of the pattern."""
    wrong, wide = search.wrong, search.recall(_wide)
    if not narrow_dtype(wrong) or not wide or used(wide, wrong) <= 1:
        return None
    sharp = Baseline(wrong.given.baseline.truth, torch.float32, len(wrong.grid), least=_FLOAT32)
    case = Case.judged(wide.results[wrong.subject], sharp)
    found = search.from_values(WrongTensor(case, wrong.clues))
    facts = [*found.facts, Claim.WRONG_IN_FLOAT32()]
    return None if found.cause == Cause.PRECISION else replace(found, facts=facts)


def sum_in_backward(search: Search) -> Finding | None:
    """Add the all-reduce that a hand-written gather or copy may have left out of its backward."""
    same = search.recall(control)
    if same is None:
        return None
    functions = sorted(set.intersection(*(set(rank.functions) for rank in same.ranks)))
    for axes, function in islice(product(axis_sets(search.wrong.grid), functions), _MOST_RERUNS):
        if _is_cured(search, rerun(search, sum_before=function, sum_over=axes)):
            fact = Claim.SUM_IN_BACKWARD(function=function, axes=axes)
            return Finding(
                Cause.MISSING_REDUCTION, [fact], [w.subject for w in search.of_kind(Kind.GRADIENT)]
            )
    return None


def ignored_grad_output(search: Search) -> Finding | None:
    """Give a hand-written backward zeros, and see whether the wrong gradient stays as it is."""
    wrong, same = search.wrong, search.recall(control)
    if same is None or not wrong.actual.any() or search.of_kind(Kind.OUTPUT, Kind.LOSS):
        return None
    given = dict.fromkeys(g for r in same.ranks for g in r.grad_outputs.get(wrong.subject.of, ()))
    gradients = [each for each in search.seen.results if each.kind == Kind.GRADIENT]
    for zeroed in islice(given, _MOST_RERUNS):
        # Of several outputs, this one may rightly matter to other gradients alone.
        is_one_of_several = any(g.function == zeroed.function and g != zeroed for g in given)
        watched = gradients if is_one_of_several else [wrong.subject]
        again = rerun(search, watched, zeroed=zeroed)
        # Bit for bit: a share that is lost in the noise is not ignored.
        if again is None or not all(
            again.results[each].full().equal(search.seen.results[each].full()) for each in watched
        ):
            continue
        which = Claim.FOR_OUTPUT(index=zeroed.output) if is_one_of_several else None
        fact = Claim.IGNORES_GRAD_OUTPUT(function=zeroed.function, which=which)
        return Finding(Cause.WRONG_BACKWARD, [fact])
    return None


def plain_collective(search: Search) -> list[Fact]:
    """Mention a collective that autograd does not record. It is no cause: some need no backward."""
    if search.wrong.kind != Kind.GRADIENT or search.of_kind(Kind.OUTPUT, Kind.LOSS):
        return []
    name, same = search.wrong.subject.of, search.recall(control)
    for rank in same.ranks if same else ():
        if name in rank.plain_collectives:
            op, site = rank.plain_collectives[name]
            return [Claim.PLAIN_COLLECTIVE(name=name, op=op, site=site)]
    return []
