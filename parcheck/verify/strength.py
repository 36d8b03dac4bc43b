"""How much a comparison that has not failed proves. These functions are pure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.results import Cause, Comparison, Kind

# The largest relative error that a plain pass may miss. A missing term or a wrong factor is
# rarely below the first. Noise in float32 that hides the second is no mere rounding.
CEILING, FLOAT32_CEILING = 0.25, 0.01
_FORWARD = (Kind.OUTPUT, Kind.TENSOR, Kind.GOLDEN)
NO_OUTPUT = (
    "there is nothing to compare but state, and no gradient: every output is None or ignored. "
    "Does call= return the result? To compare the state alone, pass backward=False"
)
_ZERO_GRADIENTS = (
    "with these grad_outputs every gradient is zero, whatever the backward does. Leave them out, "
    "and parcheck draws random ones."
)
_NO_GRADIENTS = (
    "under torch.inference_mode() neither side has gradients. Call check outside it, or pass "
    "backward=False."
)


def with_ceiling(
    outcomes: Sequence[Outcome], coarsest: Callable[[], torch.dtype | None] = lambda: None
) -> list[Outcome]:
    """Marks as weak an output whose noise passes the ceiling, and gradients if all of theirs do.

    A single gradient is often a sum that nearly cancels, and the others still cover the backward.
    """

    def is_over(outcome: Outcome) -> bool:
        detects = outcome.record.detects
        if not FLOAT32_CEILING < detects <= CEILING:
            return detects > CEILING
        return _is_fine(outcome.dtype) and _is_fine(coarsest())

    gradients = [
        each for each in outcomes if each.record.kind == Kind.GRADIENT and each.is_evidence
    ]
    kinds = (*_FORWARD, Kind.GRADIENT) if all(map(is_over, gradients)) else _FORWARD

    def marked(outcome: Outcome) -> Outcome:
        record = outcome.record
        if record.verdict == "blind":
            return outcome.with_verdict(
                "blind", f"zeros would pass for each such {record.kind}: {_blind(record)}"
            )
        is_widened_state = record.kind in (Kind.BUFFER, Kind.INPUT) and record.tolerance
        counts = record.kind in kinds or is_widened_state
        if record.verdict != "pass" or not counts or not is_over(outcome):
            return outcome
        why = (
            "tolerance= is that wide"
            if record.tolerance
            else "the oracle's own rounding is that large"
        )
        return outcome.with_verdict(
            "weak", f"an error of {record.detects:.0%} in {record.name} would pass: {why}."
        )

    return list(map(marked, outcomes))


def _blind(record: Comparison) -> str:
    if record.tolerance:
        return "the error allowed is as large as the values. Tighten tolerance=."
    return (
        "the error allowed is as large as the values. Use inputs, weights and learning rates that "
        "keep the result well above the dtype's rounding."
    )


def _is_fine(dtype: torch.dtype | None) -> bool:
    return dtype is None or torch.finfo(dtype).eps <= torch.finfo(torch.float32).eps


def untested_backward(outcomes: Sequence[Outcome], has_grad_outputs: bool) -> Iterator[Outcome]:
    """Call a check weak if it was to compare gradients, and could not."""
    gradients = [each.record for each in outcomes if each.record.kind == Kind.GRADIENT]
    subject = Subject(Kind.BACKWARD, "the backward pass")
    if torch.is_inference_mode_enabled():
        yield Outcome.noted(subject, "weak", _NO_GRADIENTS)
    elif has_grad_outputs and gradients and not any(each.detects for each in gradients):
        yield Outcome.noted(subject, "weak", _ZERO_GRADIENTS)


def shortfalls(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Refuses a check that has no evidence, and fails one that could not have failed."""
    made = [
        each
        for each in outcomes
        if each.record.kind not in (Kind.WEIGHT, Kind.RESUMED) and each.record.verdict != "ignored"
    ]
    evidence = [each for each in made if each.is_evidence]
    if not made:
        raise UsageError(
            "there is nothing to compare: every result is None or ignored. "
            "Does the oracle return its result?"
        )
    if not evidence:
        raise UsageError(
            "there is nothing to compare: the oracle's results are all empty, zero or infinite, as "
            "those of almost any code would be. Use inputs and weights that give other values "
            "(parcheck.randomize redraws constant weights)"
        )
    if all(each.record.verdict == "blind" for each in evidence):
        names = list(dict.fromkeys(each.record.name for each in evidence[:4]))
        finding = Finding(
            Cause.BLIND, [Claim.CANNOT_FAIL(names=names, why=_blind(evidence[0].record))]
        )
        yield Outcome(replace(evidence[0].record, verdict="fail", note="", step=None)).because(
            finding
        )
    for kind in (Kind.GRADIENT, Kind.UPDATE):
        of_kind = [each for each in made if each.record.kind == kind and each.record.step]
        if of_kind and not any(each.is_evidence for each in of_kind):
            words = f"every {kind} of the oracle is zero, so none was tested."
            if kind == Kind.UPDATE:
                words += " Is the learning rate 0 in every step?"
            yield Outcome.noted(Subject(kind, "the weights"), "weak", words)
    updates = [each.record for each in evidence if each.record.kind == Kind.UPDATE]
    sharpest = min(updates, key=lambda record: record.detects, default=None)
    if sharpest and sharpest.detects > CEILING:
        words = f"an error of {min(sharpest.detects, 1):.0%} in every update would pass. "
        if sharpest.tolerance:
            words += "Tighten tolerance=."
        else:
            words += "Raise the learning rate until a step is well above the weights' rounding."
        yield Outcome.noted(Subject(Kind.UPDATE, "the weights"), "weak", words)
