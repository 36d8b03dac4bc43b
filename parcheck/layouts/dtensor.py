"""A DTensor as a plain tensor and a placement."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from parcheck.layouts.grid import Grid
from parcheck.layouts.kinds import AxisLayout, Chain, Layout, Packed, Replicate, Shard, as_layout
from parcheck.layouts.placement import Placement


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then there is none
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The plain, dense tensor that this rank holds, still attached to its graph."""
    if is_dtensor(tensor):
        tensor = tensor.redistribute(placements=kept) if (kept := _summable(tensor)) else tensor
        tensor = tensor.to_local(grad_placements=_placements(tensor, lambda p: p.is_partial()))
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.clone() if tensor.requires_grad else tensor.wait()
    return tensor.to_dense() if tensor.is_sparse else tensor


def place(
    tensor: Any,
    layout: Layout,
    shape: Sequence[int],
    grid: Grid,
    member: int,
    upstream: bool = False,
) -> tuple[Placement, str]:
    """A tensor's placement, or that of its `upstream` gradient, and the layout's name for reports.

    A DTensor's placements follow the steps declared for the axes that its mesh does not span.
    """
    if not is_dtensor(tensor):
        return layout.placement(shape, grid, member), repr(layout)
    mesh = tensor.device_mesh
    steps = list(declared_outside(tensor, layout, grid, member).steps)
    placement = Chain(tuple(steps)).placement(shape, grid, member)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return replace(placement, held=False), repr(layout)
    placements = _summable(tensor) or tensor.placements
    for mesh_dim, step in _steps(placements):
        if upstream and placements[mesh_dim].is_partial():
            continue
        placement = step.apply(placement, coordinate[mesh_dim], mesh.size(mesh_dim))
        steps.append(replace(step, axis=mesh.mesh_dim_names and mesh.mesh_dim_names[mesh_dim]))
    return (
        placement,
        f"DTensor {Chain(tuple(step for step in steps if type(step) is not Replicate))}",
    )


def declared_outside(tensor: Any, layout: Layout, grid: Grid, member: int) -> Layout:
    """The steps along the axes that a DTensor's own mesh does not span."""
    spanned = set(tensor.device_mesh.mesh.flatten().tolist())

    def outside(step: AxisLayout) -> bool:
        if step.axis is None and spanned.issuperset(grid.ranks):
            return False
        peers = {grid.ranks[peer] for peer in grid.peers(member, step.axes(grid))}
        return not spanned.issuperset(peers)

    return Chain(tuple(filter(outside, layout.steps)))


def _steps(placements: Sequence[Any]) -> list[tuple[int, AxisLayout]]:
    """A strided shard (FSDP over tensor parallelism) cuts after the mesh dims that follow it."""
    first: list[tuple[int, AxisLayout]] = []
    last: list[tuple[int, AxisLayout]] = []
    for at, theirs in enumerate(placements):
        if not hasattr(theirs, "split_factor"):
            first.append((at, as_layout(theirs).steps[0]))
        elif any(getattr(later, "dim", None) == theirs.dim for later in placements[at + 1 :]):
            last.insert(0, (at, Shard(theirs.dim)))
        else:
            first.append((at, Packed(theirs.dim, int(theirs.split_factor))))
    return first + last


def _summable(tensor: Any) -> list[Any] | None:
    """Placements with the partial norms, maxima and masks reduced; None if it has none."""

    def exotic(theirs: Any) -> bool:
        plain = type(theirs).__name__ == "Partial" and theirs.reduce_op in ("sum", "avg")
        return bool(theirs.is_partial()) and not plain

    return _placements(tensor, exotic) if any(map(exotic, tensor.placements)) else None


def _placements(tensor: Any, replicate_if: Any) -> list[Any]:
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return [whole if replicate_if(theirs) else theirs for theirs in tensor.placements]
