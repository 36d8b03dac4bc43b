"""Causes proven by changing one thing and seeing the failure go. Every rank takes part."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from parcheck.checks.exam import Exam, at_best
from parcheck.checks.investigation.lockstep import Lockstep
from parcheck.checks.investigation.reruns import Rerun, Reruns, graph_nodes
from parcheck.diagnose.values import diagnose
from parcheck.diagnose.values.finding import axis_sets, name_axes
from parcheck.judge import Baseline
from parcheck.judge.case import Case, dtype_name

_GONE = 0.05  # of a 16-bit limit: what float32 may leave of an error that was only rounding
_FLOAT32 = 1e-5  # a generous relative noise, as no float32 oracle has been run
_MOST_SUMS = 6  # reruns


def try_float32(reruns: Reruns, control: Rerun) -> None:
    """`control` is a rerun with nothing changed, in which the failure came back."""
    exam = reruns.exam
    if (wide := reruns.run(wide=True)) is None:
        return
    pairs = zip(control.choices, wide.choices, strict=False)
    flips = exam.group.channel.gather(any(not ours.equal(theirs) for ours, theirs in pairs))
    if exam.group.is_root:
        with at_best():
            _blame_precision(exam, wide, any(flips))


def _blame_precision(exam: Exam, wide: Rerun, flipped: bool) -> None:
    case = exam.leading.case
    assert case is not None
    dtype = case.baseline.dtype or case.sharded.dtype
    narrow = dtype is not None and dtype.is_floating_point and dtype.itemsize < 4
    if not all(wide.used(each) <= (_GONE if narrow else 1) for each in exam.failures if each.case):
        return _look_closer(exam, wide) if narrow else None
    if flipped or (exam.leading.record.cause == "some-rows" and _is_gross(case)):
        cause = "discrete-flip"
        words = (
            "in float32 the same code is right. In 16 bits a rounding tips a discrete choice "
            "(top-k, argmax, a threshold) the other way, so this need not be a bug: make the "
            "choice in float32, or test with inputs that are far from a tie."
        )
    elif narrow:
        cause = "precision"
        words = (
            f"in float32 the same code is right, but in {dtype_name(dtype)} it loses far more "
            "than the oracle does. Accumulate and merge in float32, and round once at the end."
        )
    else:
        cause = "precision"
        words = (
            "with its casts to 16 bits taken out, the same code is right. Keep that step in "
            "float32, or say compute_dtype= if 16 bits are meant."
        )
    for failure in exam.failures:
        if not failure.firm:
            failure.blame(cause, words)


def _look_closer(exam: Exam, wide: Rerun) -> None:
    """It is wrong in float32 too, where the noise hides less of the pattern."""
    lead = exam.leading
    assert lead.case is not None
    blunt = wide.cases[lead.case.sharded.subject]
    if lead.record.cause != "unexplained" or blunt.measure.passes:
        return
    baseline = Baseline(blunt.baseline.truth, torch.float32, blunt.baseline.terms, least=_FLOAT32)
    found = diagnose(Case.judged(blunt.sharded, baseline), exam.clues(blunt.sharded.subject))
    if found.cause != "precision":
        lead.adopt(replace(found, words=f"{found.words} It is wrong in float32 too."))


def _is_gross(case: Case) -> bool:
    """Whether the worst error is as large as the values: no rounding, but another branch."""
    assert case.actual is not None
    return float((case.actual - case.baseline.truth).abs().max()) > case.baseline.size / 2


def try_sums_in_backward(reruns: Reruns) -> None:
    """Add the all-reduce that a hand-written gather or copy may have left out of its backward."""
    exam, names = reruns.exam, set[str]()
    reruns.run(before_backward=lambda roots, _: names.update(map(_name, graph_nodes(roots))))
    everywhere = set.intersection(*map(set, exam.group.channel.all_gather(sorted(names)))) - {""}
    attempts = [(name, axes) for axes in axis_sets(exam.group.grid) for name in sorted(everywhere)]
    for name, axes in attempts[:_MOST_SUMS]:
        rerun = reruns.run(before_backward=partial(_sum_before, name, axes))
        cured = rerun is not None and all(rerun.used(failure) <= 1 for failure in exam.failures)
        if exam.group.channel.broadcast(cured):
            words = (
                f"the backward of {name} uses only this rank's gradient: with the ranks' gradients "
                f"summed over {name_axes(exam.group.grid, axes)} there, all match the oracle. When "
                "the loss differs by rank, a gather's backward is a reduce-scatter, and a copy's "
                "an all-reduce."
            )
            for failure in exam.failures:
                failure.blame("missing-reduction", words)
            return


def _name(node: Any) -> str:
    """Of a custom function, or of a cat that joins this rank's tensor to others without a graph."""
    if isinstance(node, BackwardCFunction):
        return type(node).__name__.removesuffix("Backward")
    inputs = [earlier is not None for earlier, _ in node.next_functions]
    joins = node.name().startswith(("CatBackward", "StackBackward")) and sum(inputs) == 1
    return "the torch.cat of the gathered pieces" if joins and len(inputs) > 1 else ""


def _sum_before(name: str, axes: tuple[str, ...], roots: list[Tensor], lockstep: Lockstep) -> None:
    def summed(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else lockstep.summed(each, axes) for each in gradients)

    for node in graph_nodes(roots):
        if _name(node) == name:
            node.register_prehook(summed)
