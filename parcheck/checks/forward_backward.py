"""check: weights, outputs and gradients of a parallel function or module, against its oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from parcheck.checks import health
from parcheck.checks.golden import hold_oracle
from parcheck.checks.group import Mesh
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.outputs import Outputs, subject_at
from parcheck.checks.overrides import Globs, Tolerances
from parcheck.checks.parameters import Parameters, settled_parameters
from parcheck.checks.passes import Pass, observe
from parcheck.checks.pipeline import Check
from parcheck.checks.reruns.server import RerunServer
from parcheck.errors import UsageError
from parcheck.goldens.store import GoldenStore
from parcheck.judge.case import coarsest
from parcheck.layouts import trees
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.names import Names
from parcheck.oracle.reference import probe
from parcheck.oracle.runs import Truth
from parcheck.watch import recorder


def check(
    parallel: Callable[..., Any],
    oracle: Callable[..., Any],
    inputs: Any = (),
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
    grad_outputs: Any = None,
    grad_average: bool | str | Sequence[str] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    truth: Truth = None,
    compute_dtype: torch.dtype | None = None,
    tolerance: Tolerances = None,
    ignore: Globs = None,
    golden: str | None = None,
) -> Any:
    """Run `parallel` on each rank's pieces of `inputs`, and hold it to `oracle` on the full ones.

    `inputs` is a tuple or a dict of full values, the same on every rank. Layouts say which piece
    of each input, output and parameter a rank holds. Weights, outputs and all gradients are
    compared, each within a small multiple of the oracle's own rounding error.

    Every rank calls this. It returns what `parallel` returned, or raises Mismatch or UsageError on
    every rank. docs/checks.md describes the options.
    """
    __tracebackhide__ = True
    if not callable(parallel):
        raise UsageError(f"the parallel side must be a function or a module, not {parallel!r}")
    this = Check(mesh, tolerance, ignore)
    group, overrides = this.group, this.overrides
    seed = this.scope.seed if golden is None else golden  # a golden holds under any --seed
    single = Oracle(oracle, call, truth, compute_dtype, recorder.forbidden)
    values = inputs if isinstance(inputs, tuple | list | Mapping) else (inputs,)
    given = LocalInputs(group, values, input_layouts, seed)
    upstream = LocalInputs(group, {"grad_outputs": grad_outputs}, None, seed)
    axes = group.grid.axes(
        None if grad_average is True else grad_average or (), "grad_average=True"
    )
    dtypes = [t.dtype for t in [*given.full.tensors.values(), *single.parameters.values()]]
    dtype = coarsest(compute_dtype, *dtypes)
    store = None if golden is None else GoldenStore(this.scope, golden, dtype)

    weights = Parameters(group, overrides, single, names)
    digests = given.digests() | upstream.digests()
    weights.pair(settled_parameters(parallel), param_layouts, digests, load)
    if load:
        weights.load(parallel)
    start = weights.compare(weights.of(parallel))
    this.settle(lambda: start)

    outputs = Outputs(group, overrides, lambda: probe(single, given.full, backward), output_layouts)
    run = Pass(
        group, parallel, parallel_call or call, given, weights, outputs.shards, after_backward, axes
    )
    observation = observe(run, outputs, backward, grad_outputs, seed)
    returned = map(subject_at, trees.leaves(run.returned))
    subjects = [*outputs.subjects, *returned, *observation.results, *weights.subjects("weight")]
    group.on_root(lambda: overrides.require_matches(subjects))
    reference = this.verify(observation, single, RerunServer(run))
    this.conclude(lambda: health.of_pass(observation, single))
    if store is not None:
        this.settle(lambda: hold_oracle(store, single, observation, reference, overrides))
    return run.returned
