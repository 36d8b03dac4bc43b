"""The order in which reruns are tried. Every rank goes through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from parcheck.checks.exam import Exam, at_best
from parcheck.checks.investigation import experiments
from parcheck.checks.investigation.first_module import Search
from parcheck.checks.investigation.reruns import Rerun, Reruns
from parcheck.checks.investigation.tracing import Spot, Trace
from parcheck.checks.names import Names, oracle_name, unwrapped
from parcheck.checks.transfer import LocalShard, collect
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Placement
from parcheck.oracle import Oracle
from parcheck.oracle.runs import parameters

RunOracle = Callable[[Oracle, bool], Any]  # forward and backward; exact or rounded


def is_worth_it(exam: Exam) -> bool:
    """Whether the numbers of a forward or backward pass are wrong, and more can be learnt."""

    def decide() -> bool:
        lead = exam.leading
        compared = lead.case is not None and lead.case.actual is not None
        passes = lead.record.kind in ("output", "loss", "gradient")
        return compared and passes and lead.record.cause not in ("untied-weights", "accumulation")

    return bool(exam.group.on_root(decide))


def inquire(
    reruns: Reruns, oracle: Oracle, run_oracle: RunOracle, names: Names, scale: float = 1.0
) -> None:
    """`scale` times the ranks' gradients of activations are the oracle's."""
    exam, group = reruns.exam, reruns.exam.group
    traces: list[Trace] = []
    if group.is_root and isinstance(oracle.target, nn.Module) and any(oracle.target.children()):
        with at_best():
            traces = [_trace_oracle(oracle, run_oracle, exact) for exact in (True, False)]
    spots = [
        Spot(*spot) for spot in group.channel.broadcast(list(traces[0].values) if traces else [])
    ]
    backward, firm = group.on_root(
        lambda: [exam.leading.record.kind == "gradient", exam.leading.firm]
    )

    own, control = Trace(set(spots)), None
    if spots or not firm:
        modules = _paired(reruns.parallel, oracle.target, names)
        control = reruns.run(around_forward=lambda: own.following(modules))
        if not group.on_root(lambda: _reproduces(control, exam)):
            control = None
    gathered = _collect(exam, own, spots if control else [], traces, backward, scale)
    if traces:
        with at_best():
            Search(exam, traces[0], traces[1], gathered, backward).run()

    if control and not group.on_root(lambda: exam.leading.firm):
        experiments.try_float32(reruns, control)
    if control and backward and not group.on_root(lambda: exam.leading.firm):
        experiments.try_sums_in_backward(reruns)


def _reproduces(control: Rerun | None, exam: Exam) -> bool:
    return control is not None and control.used(exam.leading) > 1


def _trace_oracle(oracle: Oracle, run: RunOracle, exact: bool) -> Trace:
    trace, call = Trace(), oracle.call

    def traced(module: Any, *args: Any, **kwargs: Any) -> Any:
        with trace.following(_submodules(module)):
            return module(*args, **kwargs) if call is None else call(module, *args, **kwargs)

    run(replace(oracle, call=traced), exact)
    return trace


def _submodules(
    root: Any, rename: Callable[[str, nn.Module], str] = lambda name, _: unwrapped(name)
) -> dict[str, nn.Module]:
    """A wrapper and what it wraps have one name, which goes to the outer."""
    found: dict[str, nn.Module] = {}
    for name, module in root.named_modules() if isinstance(root, nn.Module) else ():
        found.setdefault(rename(name, module), module)
    found.pop("", None)
    return found


def _paired(parallel: Any, oracle: Any, names: Names) -> dict[str, nn.Module]:
    """The parallel side's submodules under the oracle's names, which their parameters tell."""
    known, weights = _submodules(oracle), set(map(unwrapped, parameters(oracle)))

    def rename(name: str, module: nn.Module) -> str:
        for inner, _ in module.named_parameters() if name else ():
            theirs = oracle_name(f"{name}.{inner}", weights, names) or ""
            if theirs.endswith(suffix := f".{unwrapped(inner)}"):
                return theirs.removesuffix(suffix)
        return oracle_name(name, known, None) or ""

    paired = {}
    with at_best():
        paired = {
            name: each for name, each in _submodules(parallel, rename).items() if name in known
        }
    return paired


def _collect(
    exam: Exam, own: Trace, spots: list[Spot], traces: list[Trace], backward: bool, scale: float
) -> dict[Spot, Sharded]:
    pieces = (
        {spot: each * scale for spot, each in own.gradients.items()} if backward else own.values
    )
    kind = "gradient" if backward else "output"
    held = [
        LocalShard(Subject(kind, spot.module), pieces.get(spot), Placement(()), "")
        for spot in spots
    ]
    calls = exam.group.channel.gather(own.calls)
    return {
        spot: replace(
            sharded, placements=[Placement(tuple(traces[0].values[spot].shape))] * len(calls)
        )
        for spot, sharded in zip(spots, collect(exam.group, held), strict=False)
        # A module that the ranks call more often, as on chunks, has no one tensor to compare.
        if all(each.get(spot.module, 0) in (0, traces[0].calls[spot.module]) for each in calls)
    }
