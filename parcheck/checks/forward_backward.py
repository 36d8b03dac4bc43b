"""check: weights, outputs and gradients of a parallel function or module, against its oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from parcheck.checks import hiding
from parcheck.checks.exam import Exam
from parcheck.checks.golden import hold_oracle
from parcheck.checks.golden_store import GoldenStore
from parcheck.checks.group import Group
from parcheck.checks.inputs import Inputs
from parcheck.checks.investigation.of_check import investigate
from parcheck.checks.names import Names
from parcheck.checks.outputs import subject_at
from parcheck.checks.overrides import Overrides
from parcheck.checks.parameters import Parameters, settled_parameters
from parcheck.checks.trial import Trial
from parcheck.diagnose.values import Clues
from parcheck.errors import UsageError
from parcheck.judge.case import Subject, coarsest
from parcheck.layouts import trees
from parcheck.oracle import Oracle
from parcheck.watch import recorder


def check(
    parallel: Callable[..., Any],
    oracle: Callable[..., Any],
    inputs: Any = (),
    *,
    input_layouts: Any = None,
    output_layouts: Any = None,
    param_layouts: Any = None,
    mesh: Any = None,
    load: bool = False,
    call: Callable[..., Any] | None = None,
    parallel_call: Callable[..., Any] | None = None,
    names: Names = None,
    backward: bool = True,
    grad_outputs: Any = None,
    grad_average: bool | str | Sequence[str] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    truth: Any = None,
    compute_dtype: torch.dtype | None = None,
    tolerance: Any = None,
    ignore: str | Iterable[str] | None = None,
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
    group = Group.of(mesh)
    exam = Exam(group, Overrides(tolerance, ignore))
    seed = exam.scope.seed if golden is None else golden  # a golden holds under any --seed
    reference = Oracle(oracle, call, truth, compute_dtype, recorder.forbidden)
    if not isinstance(inputs, tuple | list | Mapping):
        inputs = (inputs,)
    given = Inputs(group, inputs, input_layouts, seed)
    axes = group.grid.axes(
        None if grad_average is True else grad_average or (), "grad_average=True"
    )

    weights = Parameters(exam, oracle, names)
    upstream = Inputs(group, {"grad_outputs": grad_outputs}, None, seed)
    dtypes = [t.dtype for t in [*given.tensors.values(), *weights.oracle.values()]]
    store = None if golden is None else GoldenStore(exam, golden, coarsest(compute_dtype, *dtypes))
    own = settled_parameters(parallel)
    weights.pair(own, param_layouts, given.digests() | upstream.digests(), load)
    if load:
        weights.load(parallel, oracle)
    weights.compare_weights(own, compute_dtype)

    trial = Trial(
        exam=exam,
        parallel=parallel,
        call=parallel_call or call,
        oracle=reference,
        inputs=given,
        parameters=weights,
        output_layouts=output_layouts,
        with_backward=backward,
        grad_outputs=grad_outputs,
        averaged_over=group.grid.size(axes),
        after_backward=after_backward,
        seed=seed,
    )
    returned = trial.forward()
    paths = [*trial.outputs.paths, *trees.leaves(returned)]
    subjects = [*map(subject_at, paths), *trial.gradient_subjects(), *weights.subjects("weight")]
    group.on_root(lambda: exam.overrides.require_matches(subjects))
    trial.backward()
    exam.clues = partial(_clues, trial, axes)
    exam.settle(trial.judge, lambda: investigate(trial, names))
    exam.conclude(lambda: hiding.in_check(trial, axes))
    if store is not None:
        exam.settle(lambda: hold_oracle(store, trial))
    return returned


def _clues(trial: Trial, averaged: tuple[str, ...], subject: Subject) -> Clues:
    inputs, weights = trial.inputs, trial.parameters
    known = {inputs.name(path): tensor for path, tensor in inputs.tensors.items()} | weights.oracle
    if subject.kind == "gradient":
        known = {f"the gradient of {subject_at(at).name}": t for at, t in trial.upstream.items()}
    of_weight = subject.kind == "gradient" and subject.of in weights.layouts
    known = {name: tensor.detach() for name, tensor in known.items()}
    return Clues(averaged=averaged if of_weight else None, known=known)
