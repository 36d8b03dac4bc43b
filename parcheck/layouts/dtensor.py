"""A DTensor as a plain tensor and a placement."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parcheck.layouts import trees
from parcheck.layouts.cuts import chunk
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
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def summable(values: Any) -> Any:
    """Reduce the masked partials among these values. torch can do that only once for each."""

    def is_masked(value: Any) -> bool:
        return is_dtensor(value) and any(hasattr(each, "mask_buffer") for each in value.placements)

    if not any(map(is_masked, trees.leaves(values).values())):
        return values
    return trees.rebuild(
        values, lambda _, v: v.redistribute(placements=_summable(v)) if is_masked(v) else v
    )


def contradicts(tensor: Any, layout: Layout, grid: Grid, member: int) -> bool:
    """Whether a DTensor is placed otherwise than `layout` says of the axes that its mesh spans."""
    if not is_dtensor(tensor) or not layout.steps:
        return False
    outside = declared_outside(tensor, layout, grid, member).steps
    inside = [step for step in layout.steps if step not in outside]
    if all(isinstance(step, Replicate) and step.axis is None for step in inside):
        return bool(inside) and not all(each.is_replicate() for each in tensor.placements)

    def key(step: AxisLayout) -> tuple[Any, ...]:
        dim = getattr(step, "dim", None)
        return (
            type(step),
            None if dim is None else dim % max(1, tensor.dim()),
            getattr(step, "op", None),
        )

    names = tensor.device_mesh.mesh_dim_names or ()
    own = _steps(tensor, _summable(tensor) or tensor.placements)
    return not all(
        any(
            key(step) == key(theirs)
            for at, theirs in own
            if step.axis not in names or names[at] == step.axis
        )
        for step in inside
    )


def place(
    tensor: Any,
    layout: Layout,
    shape: Sequence[int],
    grid: Grid,
    member: int,
    is_grad_output: bool = False,
) -> tuple[Placement, str]:
    """A tensor's placement, or that of its gradient, and the layout's name for reports.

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
    for mesh_dim, step in _steps(tensor, placements):
        if is_grad_output and placements[mesh_dim].is_partial():
            continue
        if isinstance(step, Packed) and isinstance(step.parts, int):  # in torch's chunks, if uneven
            length, count = placement.shape[step.dim], step.parts
            sizes = tuple(chunk(length, part, count)[1] for part in range(count))
            step = replace(step, parts=sizes) if length % count else step
        placement = step.apply(placement, coordinate[mesh_dim], mesh.size(mesh_dim))
        steps.append(replace(step, axis=mesh.mesh_dim_names and mesh.mesh_dim_names[mesh_dim]))
    return (
        placement,
        f"DTensor {Chain(tuple(step for step in steps if type(step) is not Replicate))}",
    )


def declared_outside(tensor: Any, layout: Layout, grid: Grid, member: int) -> Layout:
    """The steps along the axes that a DTensor's own mesh does not span."""
    if not layout.steps:  # the usual case, and reading a mesh's ranks is slow
        return layout
    spanned = set(tensor.device_mesh.mesh.flatten().tolist())

    def outside(step: AxisLayout) -> bool:
        if step.axis is None and spanned.issuperset(grid.ranks):
            return False
        peers = {grid.ranks[peer] for peer in grid.peers(member, step.axes(grid))}
        return not spanned.issuperset(peers)

    return Chain(tuple(filter(outside, layout.steps)))


def _steps(tensor: Any, placements: Sequence[Any]) -> list[tuple[int, AxisLayout]]:
    """A strided shard takes its chunk of each of `split_factor` parts.

    Where the later mesh dims make just those parts (FSDP over tensor parallelism), it is a plain
    shard that cuts after them.
    """
    first: list[tuple[int, AxisLayout]] = []
    last: list[tuple[int, AxisLayout]] = []
    for at, theirs in enumerate(placements):
        if not hasattr(theirs, "split_factor"):
            first.append((at, as_layout(theirs).steps[0]))
            continue
        later = [
            n
            for n, each in enumerate(placements)
            if n > at and getattr(each, "dim", None) == theirs.dim
        ]
        is_plain = not any(hasattr(placements[n], "split_factor") for n in later)
        if (
            later
            and is_plain
            and math.prod(map(tensor.device_mesh.size, later)) == theirs.split_factor
        ):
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
