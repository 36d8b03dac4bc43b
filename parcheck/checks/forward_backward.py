"""check: weights, outputs and gradients of a parallel function or module, against its oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parcheck.checks import health
from parcheck.checks.golden import hold_oracle
from parcheck.checks.group import Mesh
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.outputs import Outputs, subject_at
from parcheck.checks.parameters import ParameterOptions
from parcheck.checks.passes import Pass, observe, overwritten
from parcheck.checks.pipeline import Check, CheckStep
from parcheck.checks.reruns.server import RerunServer
from parcheck.checks.start import Start
from parcheck.core.observation import Observation
from parcheck.engines import settled_parameters
from parcheck.engines.names import Names
from parcheck.errors import UsageError
from parcheck.explore.inputs import cut
from parcheck.goldens.store import GoldenStore
from parcheck.judge.case import Subject, coarsest
from parcheck.layouts import trees
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.baselines import runs_without_autograd
from parcheck.oracle.runs import ComputeDtype, Truth
from parcheck.results import Kind
from parcheck.verify.overrides import Globs, Tolerances
from parcheck.verify.strength import NO_OUTPUT, untested_backward
from parcheck.watch import recorder


def check(
    parallel: Callable[..., Any],
    oracle: Callable[..., Any],
    inputs: Tensor | Sequence[object] | Mapping[str, object] = (),
    *,
    input_layouts: Layouts = None,
    output_layouts: Layouts = None,
    param_layouts: Layouts = None,
    mesh: Mesh = None,
    load: bool = False,
    call: Callable[..., Any] | None = None,
    parallel_call: Callable[..., Any] | None = None,
    names: Names = None,
    backward: bool = True,
    grad_outputs: Tensor | float | Sequence[object] | Mapping[str, object] | None = None,
    grad_average: bool | str | Sequence[str] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    truth: Truth = None,
    compute_dtype: ComputeDtype = None,
    tolerance: Tolerances = None,
    ignore: Globs = None,
    golden: str | None = None,
) -> Any:
    """Run `parallel` on each rank's shards of `inputs`, and hold it to `oracle` on the full ones.

    `inputs` is a tuple or a dict of full values, the same on every rank. Layouts say which shard
    of each input, output and parameter a rank holds. Weights, outputs and all gradients are
    compared, each within a small multiple of the oracle's own rounding error.

    Every rank calls this. It returns what `parallel` returned, or raises Mismatch or UsageError on
    every rank. docs/reference/checks.md describes the options.
    """
    __tracebackhide__ = True
    this = Check(
        "check",
        mesh,
        tolerance,
        ignore,
        input_layouts=input_layouts,
        output_layouts=output_layouts,
        param_layouts=param_layouts,
        load=load,
        backward=backward,
        grad_average=grad_average,
        compute_dtype=compute_dtype,
        golden=golden,
        inference_mode=torch.is_inference_mode_enabled(),
    )
    if not callable(parallel):
        raise UsageError(f"the parallel side must be a function or a module, not {parallel!r}")
    group, overrides = this.group, this.overrides
    if this.scope.variation and this.scope.is_varied:
        golden, grad_outputs = None, cut(grad_outputs, this.scope.variation)
    seed = this.scope.seed if golden is None else golden  # a golden holds under any --seed
    single = Oracle(oracle, call, truth, compute_dtype, recorder.forbidden)
    values = inputs if isinstance(inputs, tuple | list | Mapping) else (inputs,)
    given = LocalInputs(group, this.varied(values, input_layouts), input_layouts, seed)
    upstream = LocalInputs(group, {"grad_outputs": grad_outputs}, None, seed)
    axes = group.grid.axes(
        None if grad_average is True else grad_average or (), "grad_average=True"
    )
    dtypes = [t.dtype for t in [*given.full.tensors.values(), *single.parameters.values()]]
    dtype = coarsest(single.compute_dtype, *dtypes)
    store = None if golden is None else GoldenStore(this.scope, golden, dtype)

    if not backward:
        single.needs_autograd = not group.on_root(lambda: runs_without_autograd(single, given.full))
    start = Start(this, parallel, given.full, given.digests() | upstream.digests())
    options = ParameterOptions(param_layouts, names, load)
    start.pair(single, partial(settled_parameters, parallel), options)
    weights, reference, before = start.weights, start.reference, start.buffers.gather(parallel)
    outputs = Outputs(group, overrides, partial(start.probe, before, backward), output_layouts)
    this.replaying.begin(group, reference.replay.is_needed)
    run = Pass(
        group, parallel, parallel_call or call, given, weights, outputs.shards, after_backward, axes
    )

    def take() -> Observation:
        __tracebackhide__ = True
        # A pass that is repeated without dropout starts from the buffers that the first left.
        state = before if this.replaying.has_dropout else start.buffers.gather(parallel)
        seen = observe(
            run, outputs, this.replaying, start.buffers, state, backward, grad_outputs, seed
        )
        known = [*outputs.subjects, *map(subject_at, trees.leaves(run.returned))]
        known += [*seen.results, *seen.after, *weights.subjects(Kind.WEIGHT)]
        known += [Subject(Kind.INPUT, given.full.name((key,))) for key in trees.outline(values)]
        group.on_root(lambda: overrides.require_matches(known))
        return seen

    step = CheckStep(take, lambda seen: RerunServer(run, seen.before))
    observation = this.verify(step, reference)
    if run.grad_outputs:
        this.settle(lambda: overwritten(observation, reference.oracle, overrides.ignores))
    start.leave()
    trains = any(weight.requires_grad for weight in weights.oracle.parameters.values())
    if backward and (run.differentiable or trains):
        if weights.layouts and not outputs.compared:
            raise UsageError(NO_OUTPUT)
        this.record(list(untested_backward(this.outcomes, grad_outputs is not None)))
    this.conclude(
        lambda: [
            *health.of_pass(run, outputs, observation, this.outcomes),
            *reference.replay.warnings,
        ]
    )
    if store is not None:
        this.settle(lambda: hold_oracle(store, reference, overrides))
    return run.returned
