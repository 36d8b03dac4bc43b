"""Golden tensors: values kept on disk, so that a change to kernel and oracle alike is caught."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.assertions import few_roundings, require_tensor
from parcheck.checks.dump import storable
from parcheck.checks.exam import Exam
from parcheck.checks.golden_store import GoldenStore, sketch
from parcheck.checks.group import Group
from parcheck.checks.overrides import Overrides
from parcheck.checks.transfer import LocalShard, collect
from parcheck.checks.trial import Trial
from parcheck.errors import UsageError
from parcheck.goldens.file import Golden
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, coarsest
from parcheck.layouts import Grid, Layout, Placement, as_layout, dtensor, trees
from parcheck.layouts.kinds import full_shape


def golden(
    name: str,
    tensor: Tensor | None,
    layout: Any = None,
    *,
    mesh: Any = None,
    shape: Sequence[int] | None = None,
    tolerance: Any = None,
) -> Tensor | None:
    """The ranks' pieces make up the tensor stored as `name`, within a few roundings.

    `--update-golden` records it. Flat and Select need the full `shape`. Returns `tensor`.
    """
    __tracebackhide__ = True
    group = Group.of(mesh)
    exam = Exam(group, Overrides(tolerance))
    if tensor is not None:
        require_tensor(tensor, "golden")
    subject, layout = GoldenStore(exam, name, None).subject, as_layout(layout)
    shape = _full_shape(group, tensor, layout) if shape is None else shape
    gathered = collect(group, [LocalShard.of(subject, tensor, layout, shape, group)])

    def judge() -> None:
        sharded = gathered[0]
        if misfit := sharded.misfit():
            return exam.fail(subject, *misfit)
        own = coarsest(sharded.dtype)
        dtype = own and coarsest(own, getattr(torch, exam.scope.dtype or "float64"))
        full = sharded.full()
        # What is recorded must at least agree with itself: no NaN, and replicas alike.
        case = Case.judged(sharded, few_roundings(full, dtype, len(group.grid)))
        if not case.measure.passes:
            if not full.isnan().any() and len(case.versions) > 1:
                return exam.add(case.record(), case).blame(
                    "replicas-differ", "the ranks' copies differ."
                )
            return exam.fail(subject, "non-finite", "it holds NaN, or has overflowed.")
        store = GoldenStore(exam, name, own)
        device = full.device if tensor is None else tensor.device
        new = Golden(store.provenance(device, oracle=False), {"tensor": _kept(full, sharded.dtype)})

        def compare(old: Golden) -> None:
            stored = old.tensors["tensor"]
            stored = torch.view_as_complex(stored) if full.is_complex() else stored
            exam.compare(sharded, few_roundings(stored, dtype, len(group.grid)))

        store.hold(new, compare)

    exam.settle(judge)
    exam.conclude()
    return tensor


def _full_shape(group: Group, tensor: Tensor | None, layout: Layout) -> Sequence[int]:
    """A DTensor's shape already spans its own mesh."""
    if dtensor.is_dtensor(tensor):
        layout = dtensor.declared_outside(tensor, layout, group.grid, group.me)
    shapes = group.on_each(lambda: None if tensor is None else tensor.shape)
    if all(shape is None for shape in shapes):
        raise UsageError("golden was given None on every rank")
    return full_shape(layout, group.grid, [tuple(shape or ()) for shape in shapes])


def _kept(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """float32 holds a truth well enough for every dtype but float64."""
    tensor = storable(tensor)
    is_wide = dtype in (torch.float64, torch.complex128)
    return tensor.float() if tensor.dtype == torch.float64 and not is_wide else tensor


def hold_oracle(store: GoldenStore, trial: Trial) -> None:
    """On the root, after a check has passed: its truth must still be the stored one.

    Truths are compared, not the parallel results, as they are the same on every device and world.
    """
    baselines = {subject.name: each for subject, each in trial.references.baselines.items()}
    truths = {name: baseline.truth for name, baseline in baselines.items()}
    if trial.has_split_values:
        run = trial.oracle.exact(trial.inputs.values, {}).backward(trial.upstream)
        truths = {subject.name: truth for subject, truth in trial.results(run).items()}
    inputs = trees.leaves(trial.inputs.values).items()
    given: dict[str, Any] = {trial.inputs.name(path): value for path, value in inputs}
    given |= {f"weight {name}": weight for name, weight in trial.parameters.oracle.items()}
    given |= {f"upstream gradient {'.'.join(at)}".strip(): t for at, t in trial.upstream.items()}
    new = Golden(
        store.provenance(next(iter(truths.values())).device, oracle=True),
        {name: _kept(truth, baselines[name].dtype) for name, truth in truths.items()},
        {name: baseline.noise for name, baseline in baselines.items()},
        {
            name: sketch(value) if isinstance(value, Tensor) else repr(value)
            for name, value in given.items()
            if isinstance(value, Tensor | int | float | str)
        },
    )

    def compare(old: Golden) -> None:
        for name, truth in truths.items():
            truth = storable(truth)
            baseline = Baseline(old.tensors[name], baselines[name].dtype)
            baseline.observe(old.tensors[name].double() + old.noise[name])
            subject = Subject("golden", f"{store.subject.name}: {name}")
            whole = Sharded(
                subject, "oracle", Grid.of(world=1), [Placement(tuple(truth.shape))], [truth]
            )
            store.exam.compare(replace(whole, stored=baselines[name].dtype), baseline)

    store.hold(new, compare)
