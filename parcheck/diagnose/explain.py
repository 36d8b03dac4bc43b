"""The order in which causes are looked for: in the values, with the oracle, and by reruns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from parcheck.diagnose import experiments
from parcheck.diagnose.diagnosis import Context, Diagnosis, best_effort
from parcheck.diagnose.first_module import Search
from parcheck.diagnose.of_gradients import WrongGradients
from parcheck.diagnose.of_updates import WrongUpdates
from parcheck.diagnose.reruns import Change, Reruns
from parcheck.diagnose.tracing import Trace, submodules
from parcheck.diagnose.what_if import WhatIf
from parcheck.judge.outcome import Outcome
from parcheck.layouts import Placement
from parcheck.oracle.reference import run, weights_of


def explain(
    outcomes: Sequence[Outcome], context: Context | None, reruns: Reruns | None
) -> Diagnosis:
    """`outcomes` are all of one pass or step, and at least one has failed."""
    diagnosis = Diagnosis(outcomes, context)
    diagnosis.from_values()
    if context is None:
        return diagnosis
    lead = diagnosis.leading
    compared = lead.case is not None and lead.case.actual is not None
    of_a_pass = compared and lead.record.kind in ("output", "loss", "gradient")
    if not of_a_pass or lead.record.cause in ("untied-weights", "accumulation"):
        if context.updates is not None:
            WrongUpdates(diagnosis, context.updates, context.history).try_all()
    elif context.updates is None:
        WhatIf(diagnosis, context.oracle, context.observation).try_all()
        _rerun(diagnosis, context, reruns)
    else:
        WrongGradients(diagnosis, context.oracle, context.history).try_all()
        if diagnosis.leading.record.cause not in (
            "accumulation",
            "wrong-update",
            "local-statistic",
        ):
            _rerun(diagnosis, context, reruns)
    return diagnosis


def _rerun(diagnosis: Diagnosis, context: Context, reruns: Reruns | None) -> None:
    target, traces = context.oracle.target, []
    if isinstance(target, nn.Module) and any(target.children()):
        with best_effort():
            traces = [_trace_oracle(context, exact) for exact in (True, False)]
    backward = diagnosis.leading.record.kind == "gradient"
    same = Change([failure.record.name for failure in diagnosis.failures if failure.case])
    spots, control = list(traces[0].values) if traces else [], None
    if reruns is not None and (spots or not diagnosis.leading.firm):
        control = reruns(replace(same, spots=spots, backward=backward))
        if control is not None and not experiments.used(control, diagnosis.leading) > 1:
            control = None  # the failure did not come back
    if traces:
        activations = {
            spot: replace(
                each, placements=[Placement(tuple(traces[0].values[spot].shape))] * len(each.grid)
            )
            for spot, each in (control.activations if control else {}).items()
            # A module that the ranks call more often, as on chunks, has no one tensor to compare.
            if control
            and all(
                n.get(spot.module, 0) in (0, traces[0].calls[spot.module]) for n in control.calls
            )
        }
        with best_effort():
            Search(diagnosis, traces[0], traces[1], activations, backward).run()
    if reruns and control and not diagnosis.leading.firm:
        experiments.try_float32(diagnosis, reruns(replace(same, wide=True)), control)
    if reruns and control and backward and not diagnosis.leading.firm:
        experiments.try_sums_in_backward(diagnosis, reruns, same, control)


def _trace_oracle(context: Context, exact: bool) -> Trace:
    trace, oracle, seen = Trace(), context.oracle, context.observation

    def traced(module: Any, *args: Any, **kwargs: Any) -> Any:
        with trace.following(submodules(module)):
            if oracle.call is None:
                return module(*args, **kwargs)
            return oracle.call(module, *args, **kwargs)

    run(replace(oracle, call=traced), seen, exact, {}, weights_of(oracle, seen))
    return trace
