"""A script's mesh, read from the meshes and process groups that its first rank is in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from parcheck.layouts import Grid


class Way(StrEnum):
    """A way to spread one copy of the model over ranks."""

    PIPELINE = auto()
    TENSOR = auto()
    EXPERT = auto()
    CONTEXT = auto()


class MeshAxis(NamedTuple):
    """The ranks 0, `stride`, 2 * `stride` and so on, `size` in all."""

    stride: int
    size: int
    name: str = ""


def axes_of_mesh(shape: Sequence[int], names: Sequence[str] | None) -> list[MeshAxis]:
    return [
        MeshAxis(math.prod(shape[dim + 1 :]), size, names[dim] if names else "")
        for dim, size in enumerate(shape)
    ]


def axes_of_group(ranks: Sequence[int], name: str = "") -> list[MeshAxis]:
    """Make an axis of a group, if it is the first rank's and is evenly spaced."""
    ranks = sorted(ranks)
    if len(ranks) > 1 and ranks[1] and ranks == [ranks[1] * at for at in range(len(ranks))]:
        return [MeshAxis(ranks[1], len(ranks), name)]
    return []


def grid_of(axes: Sequence[MeshAxis], world: int) -> Grid:
    """Build the finest mesh from the innermost axis out. What no group spans is an axis too."""
    axes = [each for each in axes if each.size > 1 and not world % (each.stride * each.size)]
    sizes: dict[str, int] = {}
    stride = 1
    while stride < world:
        # It ends where another begins, if no group ends it sooner.
        further = (a.stride for a in axes if a.stride > stride and not a.stride % stride)
        longest = MeshAxis(stride, min(further, default=world) // stride)
        fitting = [a for a in axes if a.stride == stride and not longest.size % a.size]
        axis = min([*fitting, longest], key=lambda each: (each.size, not each.name))
        name = axis.name if axis.name not in sizes else ""
        sizes[name or f"group {[stride * at for at in range(axis.size)]}"] = axis.size
        stride *= axis.size
    return Grid.of(**dict(reversed(sizes.items()))) if len(sizes) > 1 else Grid.of(world=world)
