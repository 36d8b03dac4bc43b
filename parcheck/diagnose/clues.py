"""Gathers what a failed step shows about one of its tensors, besides that tensor's values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from parcheck.diagnose.search import FailedStep
from parcheck.diagnose.wrong_tensor import Clues
from parcheck.judge.case import Subject
from parcheck.results import Comparison, Kind

_BLUNT_LOSS = 1e-4  # a loss that hides more than this says little about the forward pass


def clues_of(subject: Subject, records: Sequence[Comparison], failed: FailedStep) -> Clues:
    seen, expected, name = failed.reference.history[-1], failed.expectation, subject.of
    forward = [each for each in records if each.kind in (Kind.OUTPUT, Kind.LOSS)]
    detects = max((each.detects for each in forward if each.verdict == "pass"), default=None)
    only_loss = all(math.prod(each.shape) == 1 for each in forward)
    is_blunt = only_loss and (detects or 0) > _BLUNT_LOSS
    if is_blunt or any(each.verdict == "fail" for each in forward):
        detects = None
    parameter = seen.pairing.oracle.get(name)
    cut_lengths = {
        whole
        for each, (own, *_) in seen.placements.items()
        for whole, part in zip(own.full_shape, own.shape, strict=False)
        if each.kind == Kind.INPUT and part != whole and parameter is None
    }
    clues = Clues(
        detects, only_loss, cut_lengths=cut_lengths, can_declare=seen.is_check, resumed=seen.resumed
    )
    inputs = {seen.inputs.name(at): each.detach() for at, each in seen.inputs.tensors.items()}
    is_pass = seen.step is None
    if subject.kind == Kind.BUFFER:
        return replace(clues, start=expected.earlier.get(subject))
    if subject.kind == Kind.INPUT:
        return replace(clues, start=inputs.get(name))
    if subject.kind == Kind.UPDATE and parameter:
        return replace(clues, settings=(seen.settings.get(name, {}), expected.settings(name)))
    if subject.kind != Kind.GRADIENT:
        weights = {name: each.detach() for name, each in expected.weights.items()}
        return replace(clues, known=inputs | weights) if is_pass else clues
    if parameter:
        clues = replace(
            clues,
            averaged=seen.averaged if is_pass else None,
            frozen_in_oracle=parameter.is_frozen,
            frozen_on=seen.pairing.frozen_on(name),
            tied=seen.pairing.tied_with(name),
        )
    grad_outputs = {
        f"the gradient of {output.name}": seen.grad_outputs[path].total(exact=True)
        for output, path in seen.outputs.items()
        if path in seen.grad_outputs and is_pass
    }
    return replace(clues, microbatches=seen.microbatches, known=grad_outputs)
