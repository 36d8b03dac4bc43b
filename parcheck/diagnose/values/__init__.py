"""Name the cause of a failure, after testing it on the numbers.

A hypothesis undoes a supposed fault and asks the tensor's own baseline whether what is left is
rounding. They are tried from the most specific on, and the first that fits is the answer.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from parcheck.diagnose.values import factors, order, places, replicas, shapes, values
from parcheck.diagnose.values.finding import UNEXPLAINED, Clues, Finding, truth
from parcheck.judge.baseline import Baseline
from parcheck.judge.case import Case
from parcheck.layouts.pieces import is_inexact

__all__ = ["UNEXPLAINED", "Clues", "Finding", "diagnose"]

_REPAIRS = (factors.scaled, order.permuted, replicas.identical_shards, factors.bias)
_NARROW = (1e-4, 1e-2)
_CLEARLY = 2.0  # times what the forward pass would have shown


def diagnose(case: Case, clues: Clues | None = None) -> Finding:
    clues = clues or Clues()
    if found := shapes.misfit(case) or values.non_finite(case, clues):
        return found
    assert case.actual is not None
    if case.actual.is_complex() != case.baseline.truth.is_complex():
        return replace(UNEXPLAINED, words="one side is complex, and the other real.")
    if (workable := _workable(case)).measure.passes:
        return _last_bits(case)
    case = workable
    if found := values.all_zeros(case, clues) or replicas.missing_reduction(case, clues):
        return found
    if apart := replicas.replicas_differ(case, clues):
        return apart if apart.firm else _by_stage(case, clues, apart)
    for hypothesis in (*_REPAIRS, values.narrow_bits):
        if found := hypothesis(case, clues):
            return found
    where = places.confined(case, clues)
    return (not where and factors.any_offset(case, clues)) or _by_stage(case, clues, where)


def _workable(case: Case) -> Case:
    """In floats with some noise to allow, since undoing a fault rounds, and with no mask fills."""
    baseline, sharded, full = case.baseline, case.sharded, case.baseline.truth
    if baseline.exact or not is_inexact(case.actual):  # type: ignore[arg-type]
        dtype = full.dtype if is_inexact(full) else torch.float64
        if not is_inexact(case.actual):  # type: ignore[arg-type]
            made = {id(piece): piece.double() for piece in sharded.pieces if piece is not None}
            sharded = replace(sharded, pieces=[made.get(id(piece)) for piece in sharded.pieces])
        case = Case.judged(sharded, Baseline(full if is_inexact(full) else full.double(), dtype))
    if not (fills := truth(case).abs() > 1e38).any():
        return case
    unfilled = {
        id(piece): piece.masked_fill(piece.abs() >= torch.finfo(piece.dtype).max, 0)
        for piece in case.sharded.pieces
        if piece is not None
    }
    sharded = replace(
        case.sharded, pieces=[unfilled.get(id(piece)) for piece in case.sharded.pieces]
    )
    return Case.judged(sharded, replace(case.baseline, truth=truth(case).masked_fill(fills, 0)))


def _last_bits(case: Case) -> Finding:
    if any(version.passes for version in case.versions):
        return Finding("replicas-differ", "the ranks' copies differ in their last bits.")
    return Finding("precision", "it differs in the last bits only, but must be equal.")


def _by_stage(case: Case, clues: Clues, where: Finding | None) -> Finding:
    """With nothing to undo, what came before the tensor still tells which stage is at fault."""
    kind = case.sharded.subject.kind
    said = where.words.split(". ")[0].rstrip(".") if where else ""
    detail = f" {said[:1].upper()}{said[1:]}." * bool(said)
    if kind == "update":
        words = "the gradient is right, but the oracle's optimizer takes another step from it."
        return Finding("wrong-update", words + detail, firm=False)
    relative = case.measure.error / max(case.baseline.size, 1e-300)
    bound = clues.forward_detects
    if kind == "gradient" and bound is not None and relative > _CLEARLY * bound:
        words = "the forward pass is right, and no sum, factor or order makes the gradient so."
        advice = " Check what the backward reads and sends."
        return Finding("wrong-backward", words + detail + advice, firm=False)
    if where:
        return where
    hint = ""
    if kind == "weight":
        hint = " Build both sides from the same values, or pass load=True."
    elif (
        case.sharded.dtype in (torch.float32, torch.float64) and _NARROW[0] < relative < _NARROW[1]
    ):
        hint = f" Its relative error, {relative:.1e}, is what 16-bit floats or TF32 would leave."
    return replace(UNEXPLAINED, words=UNEXPLAINED.words + hint)
