"""A mesh as plain numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from parcheck.errors import UsageError

Axis = str | Sequence[str] | None


@dataclass(frozen=True)
class Grid:
    """Named axes. Members are numbered in row-major order; `ranks` has their global ranks."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, **sizes: int) -> Grid:
        return cls(tuple(sizes), tuple(sizes.values()), tuple(range(math.prod(sizes.values()))))

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def wide_axes(self) -> list[str]:
        """The axes that have several ranks."""
        return [name for name, size in zip(self.names, self.sizes, strict=True) if size > 1]

    def argument(self, name: str) -> str | None:
        """What a layout along this axis passes as `axis=`."""
        return name if len(self.names) > 1 else None

    def axes(self, axis: Axis, asker: object = "") -> tuple[str, ...]:
        """The names that `axis=` stands for. None means the only axis there is."""
        if axis is None:
            if len(self.names) > 1:
                raise UsageError(f"{asker} needs axis=, as the mesh has the axes {self.names}")
            return self.names
        names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        for name in names:
            if name not in self.names:
                raise UsageError(f"{asker}: the mesh has no axis {name!r}, only {self.names}")
        if len(set(names)) < len(names):
            raise UsageError(f"{asker} names an axis twice")
        return tuple(map(str, names))

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.sizes[self.names.index(name)] for name in axes)

    def position(self, member: int, axes: Sequence[str]) -> int:
        """Where a member stands along these axes, taken as one with the first outermost."""
        position = 0
        for name in axes:
            at = self.names.index(name)
            stride = math.prod(self.sizes[at + 1 :])
            position = position * self.sizes[at] + member // stride % self.sizes[at]
        return position

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """The sets of members that differ along these axes only, each in order of position."""
        others = [name for name in self.names if name not in axes]
        groups: list[list[int]] = [[] for _ in range(self.size(others))]
        for member in sorted(range(len(self)), key=lambda member: self.position(member, axes)):
            groups[self.position(member, others)].append(member)
        return groups

    def peers(self, member: int, axes: Sequence[str]) -> list[int]:
        return next(group for group in self.groups(axes) if member in group)
