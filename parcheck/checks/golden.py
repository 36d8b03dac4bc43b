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
from parcheck.checks.golden_file import Golden
from parcheck.checks.golden_store import GoldenStore, sketch
from parcheck.checks.overrides import Overrides
from parcheck.checks.references import coarsest
from parcheck.checks.team import Team
from parcheck.checks.transfer import Held, collect
from parcheck.checks.trial import Trial
from parcheck.errors import UsageError
from parcheck.judge import Standard
from parcheck.judge.case import Case, Spread, Subject
from parcheck.layouts import Grid, Layout, Seat, as_layout, dtensor, trees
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
    team = Team.of(mesh)
    exam = Exam(team, Overrides(tolerance))
    if tensor is not None:
        require_tensor(tensor, "golden")
    subject, layout = GoldenStore(exam, name, None).subject, as_layout(layout)
    shape = _full_shape(team, tensor, layout) if shape is None else shape
    spreads = collect(team, [Held.of(subject, tensor, layout, shape, team)])

    def judge() -> None:
        spread = spreads[0]
        if misfit := spread.misfit():
            return exam.fail(subject, *misfit)
        own = coarsest(spread.dtype)
        dtype = own and coarsest(own, getattr(torch, exam.scope.dtype or "float64"))
        full = spread.full()
        # What is recorded must at least agree with itself: no NaN, and replicas alike.
        case = Case.judged(spread, few_roundings(full, dtype, len(team.grid)))
        if not case.measure.passes:
            if not full.isnan().any() and len(case.versions) > 1:
                return exam.add(case.record(), case).blame(
                    "replicas-differ", "the ranks' copies differ."
                )
            return exam.fail(subject, "non-finite", "it holds NaN, or has overflowed.")
        store = GoldenStore(exam, name, own)
        device = full.device if tensor is None else tensor.device
        new = Golden(store.provenance(device, oracle=False), {"tensor": _kept(full, spread.dtype)})

        def compare(old: Golden) -> None:
            stored = old.tensors["tensor"]
            stored = torch.view_as_complex(stored) if full.is_complex() else stored
            exam.compare(spread, few_roundings(stored, dtype, len(team.grid)))

        store.hold(new, compare)

    exam.settle(judge)
    exam.conclude()
    return tensor


def _full_shape(team: Team, tensor: Tensor | None, layout: Layout) -> Sequence[int]:
    """A DTensor's shape already spans its own mesh."""
    if dtensor.is_dtensor(tensor):
        layout = dtensor.declared_outside(tensor, layout, team.grid, team.me)
    shapes = team.on_each(lambda: None if tensor is None else tensor.shape)
    if all(shape is None for shape in shapes):
        raise UsageError("golden was given None on every rank")
    return full_shape(layout, team.grid, [tuple(shape or ()) for shape in shapes])


def _kept(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """float32 holds a truth well enough for every dtype but float64."""
    tensor = storable(tensor)
    is_wide = dtype in (torch.float64, torch.complex128)
    return tensor.float() if tensor.dtype == torch.float64 and not is_wide else tensor


def hold_oracle(store: GoldenStore, trial: Trial) -> None:
    """On the root, after a check has passed: its truth must still be the stored one.

    Truths are compared, not the parallel results, as they are the same on every device and world.
    """
    standards = {subject.name: each for subject, each in trial.references.standards.items()}
    truths = {name: standard.truth for name, standard in standards.items()}
    if trial.has_split_values:
        run = trial.oracle.exact(trial.inputs.values, {}).backward(trial.upstream)
        truths = {subject.name: truth for subject, truth in trial.results(run).items()}
    inputs = trees.leaves(trial.inputs.values).items()
    given: dict[str, Any] = {trial.inputs.name(path): value for path, value in inputs}
    given |= {f"weight {name}": weight for name, weight in trial.parameters.oracle.items()}
    given |= {f"upstream gradient {'.'.join(at)}".strip(): t for at, t in trial.upstream.items()}
    new = Golden(
        store.provenance(next(iter(truths.values())).device, oracle=True),
        {name: _kept(truth, standards[name].dtype) for name, truth in truths.items()},
        {name: standard.noise for name, standard in standards.items()},
        {
            name: sketch(value) if isinstance(value, Tensor) else repr(value)
            for name, value in given.items()
            if isinstance(value, Tensor | int | float | str)
        },
    )

    def compare(old: Golden) -> None:
        for name, truth in truths.items():
            truth = storable(truth)
            standard = Standard(old.tensors[name], standards[name].dtype)
            standard.observe(old.tensors[name].double() + old.noise[name])
            subject = Subject("golden", f"{store.subject.name}: {name}")
            whole = Spread(subject, "oracle", Grid.of(world=1), [Seat(tuple(truth.shape))], [truth])
            store.exam.compare(replace(whole, stored=standards[name].dtype), standard)

    store.hold(new, compare)
