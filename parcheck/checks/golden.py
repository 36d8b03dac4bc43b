"""Golden tensors: values kept on disk, so that a change to kernel and oracle alike is caught."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.assertions import few_roundings, require_tensor
from parcheck.checks.group import Group, Mesh
from parcheck.checks.pipeline import Check
from parcheck.checks.transfer import LocalShard, gather
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import UsageError
from parcheck.goldens.file import Golden, storable
from parcheck.goldens.store import GoldenStore, sketch
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, coarsest
from parcheck.layouts import Grid, Layout, Placement, as_layout, dtensor, trees
from parcheck.layouts.kinds import full_shape
from parcheck.layouts.trees import Layouts
from parcheck.oracle.baselines import results_of
from parcheck.oracle.reference import OracleReference
from parcheck.results import Cause, Kind
from parcheck.verify.compare import compare_tensor
from parcheck.verify.overrides import Overrides, Tolerances
from parcheck.verify.strength import with_ceiling


def golden(
    name: str,
    tensor: Tensor | None,
    layout: Layouts = None,
    *,
    mesh: Mesh = None,
    shape: Sequence[int] | None = None,
    tolerance: Tolerances = None,
) -> Tensor | None:
    """The ranks' shards make up the tensor stored as `name`, within a few roundings.

    `--update-golden` records it. Flat and Select need the full `shape`. Returns `tensor`.
    """
    __tracebackhide__ = True
    this = Check("golden", mesh, tolerance, name=name)
    group, declared = this.group, as_layout(layout)
    if tensor is not None:
        require_tensor(tensor, "golden")
    if this.scope.is_varied:  # the file was made from other inputs
        return tensor
    subject = GoldenStore(this.scope, name, None).subject
    shape = _full_shape(group, tensor, declared) if shape is None else shape
    gathered = gather(group, [LocalShard.of(subject, tensor, declared, shape, group)])

    def hold() -> list[Outcome]:
        sharded = gathered[subject]
        if misfit := sharded.misfit():
            cause, words = misfit
            return [Outcome.failure(subject, Finding(cause, [Claim.QUOTED(text=words)]))]
        own = coarsest(sharded.dtype)
        dtype = own and coarsest(own, getattr(torch, this.scope.dtype or "float64"))
        full = sharded.full()
        # What is recorded must at least agree with itself: no NaN, and replicas alike.
        case = Case.judged(sharded, few_roundings(full, dtype, len(group.grid)))
        if not case.measure.passes:
            if not full.isnan().any() and len(case.versions) > 1:
                finding = Finding(Cause.REPLICAS_DIFFER, [Claim.COPIES_DIFFER()])
                return [Outcome.of(case).because(finding)]
            return [Outcome.failure(subject, Finding(Cause.NON_FINITE, [Claim.NAN_OR_OVERFLOW()]))]
        store = GoldenStore(this.scope, name, own)
        device = full.device if tensor is None else tensor.device
        new = Golden(store.provenance(device, oracle=False), {"tensor": _kept(full, sharded.dtype)})

        def compare(old: Golden) -> Iterator[Outcome]:
            stored = old.tensors["tensor"]
            stored = torch.view_as_complex(stored) if full.is_complex() else stored
            baseline = few_roundings(stored, dtype, len(group.grid))
            yield compare_tensor(sharded, baseline, this.overrides)

        held = with_ceiling(store.hold(new, compare))
        return [replace(outcome, is_evidence=bool(full.numel())) for outcome in held]

    this.settle(hold)
    this.conclude()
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


def hold_oracle(
    store: GoldenStore, reference: OracleReference, overrides: Overrides
) -> list[Outcome]:
    """Require the truth of a check that has passed to be the stored one still.

    Truths are compared, not the parallel results, as they are the same on every device and world.
    """
    oracle, seen = reference.given, reference.history[-1]
    # State is left out: golden files of format 1 have none.
    baselines = {
        s.name: reference.last.baselines[s] for s in seen.results if not overrides.ignores(s)
    }
    truths = {name: baseline.truth for name, baseline in baselines.items()}
    grad_outputs = {path: partials.full for path, partials in seen.grad_outputs.items()}
    # Rounded terms depend on the world, so the stored truth starts from the values as given.
    # It takes nothing from the ranks either: it makes its own choices, and no draws.
    given_terms = [*seen.inputs.partials.values(), *seen.grad_outputs.values()]
    if seen.recordings or any(partials.is_split for partials in given_terms):
        again = results_of(oracle.exact(seen.inputs.values, {}).backward(grad_outputs), seen)
        truths = {subject.name: truth for subject, truth in again.items() if subject.name in truths}
    inputs = trees.leaves(seen.inputs.values).items()
    given: dict[str, Any] = {seen.inputs.name(path): value for path, value in inputs}
    given |= {f"weight {name}": weight for name, weight in oracle.parameters.items()}
    given |= {f"upstream gradient {'.'.join(at)}".strip(): t for at, t in grad_outputs.items()}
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

    def compare(old: Golden) -> Iterator[Outcome]:
        for name, truth in truths.items():
            truth = storable(truth)
            baseline = Baseline(old.tensors[name], baselines[name].dtype)
            # Spread in proportion to the values, so that a quiet row keeps a limit of its own.
            stored, size = old.tensors[name].double(), baselines[name].size
            noise = min(old.noise[name], baselines[name].noise)
            baseline.observe(stored * (1 + noise / size) if size > noise else stored + noise)
            subject = Subject(Kind.GOLDEN, f"{store.subject.name}: {name}")
            whole = Sharded(
                subject, "oracle", Grid.of(world=1), [Placement(tuple(truth.shape))], [truth]
            )
            yield compare_tensor(replace(whole, stored=baselines[name].dtype), baseline, overrides)

    return store.hold(new, compare)
