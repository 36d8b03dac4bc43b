"""The layouts that users declare."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.layouts.cuts import Elements, Shape, Slices, Stripe, chunk
from parcheck.layouts.grid import Axis, Grid
from parcheck.layouts.placement import Placement, numbered


class Layout:
    """Which shard of a full tensor each rank holds. `a & b` applies one after the other."""

    @property
    def steps(self) -> tuple[AxisLayout, ...]:
        raise NotImplementedError

    def __and__(self, other: object) -> Layout:
        return Chain((*self.steps, *as_layout(other).steps))

    def __rand__(self, other: object) -> Layout:
        return as_layout(other) & self

    def has(self, kind: type[AxisLayout]) -> bool:
        return any(isinstance(step, kind) for step in self.steps)

    def gradient(self) -> Layout:
        """The layout of this tensor's gradient."""
        return Chain(tuple(part for step in self.steps for part in step.gradient_steps()))

    def placement(self, shape: Sequence[int], grid: Grid, member: int) -> Placement:
        placement, used = Placement(tuple(shape)), set[str]()
        for step in self.steps:
            axes = step.axes(grid)
            if type(step) is not Replicate:
                if twice := used.intersection(axes):
                    raise UsageError(f"{self} uses the mesh axis {twice.pop()!r} twice")
                used.update(axes)
            placement = step.apply(placement, grid.position(member, axes), grid.size(axes))
        return placement


@dataclass(frozen=True)
class Chain(Layout):
    parts: tuple[AxisLayout, ...]

    @property
    def steps(self) -> tuple[AxisLayout, ...]:
        return self.parts

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.parts)) or "Replicate()"


@dataclass(frozen=True, repr=False)
class AxisLayout(Layout):
    """A layout along one mesh axis, or several taken as one."""

    _: KW_ONLY
    axis: Axis = None
    grad: Any = None

    @property
    def steps(self) -> tuple[AxisLayout, ...]:
        return (self,)

    def axes(self, grid: Grid) -> tuple[str, ...]:
        return grid.axes(self.axis, self)

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        raise NotImplementedError

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        """The shape before this step, from the shapes after it at each position."""
        return shapes[0]

    def gradient_steps(self) -> tuple[AxisLayout, ...]:
        if self.grad is None:
            return (self,)
        steps = as_layout(self.grad).steps
        return tuple(step if step.axis else replace(step, axis=self.axis) for step in steps)

    def __repr__(self) -> str:
        words = []
        for field in sorted(fields(self), key=lambda field: field.kw_only is True):
            value = getattr(self, field.name)
            if value is not None and value != field.default:
                text = getattr(value, "__name__", None) or repr(value)
                words.append(f"{field.name}={text}" if field.kw_only else text)
        return f"{type(self).__name__}({', '.join(words)})"


@dataclass(frozen=True, repr=False)
class Replicate(AxisLayout):
    """Every rank holds all of it."""

    def axes(self, grid: Grid) -> tuple[str, ...]:
        return () if self.axis is None else super().axes(grid)

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        return placement


@dataclass(frozen=True, repr=False)
class Partial(AxisLayout):
    """Each rank holds a term: their sum, or with "avg" their mean, is the full tensor."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in ("sum", "avg"):
            raise UsageError(f'Partial takes "sum" or "avg", not {self.op!r}')

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        placement = replace(
            placement,
            partial=placement.partial * count + position,
            partials=placement.partials * count,
        )
        return placement.scaled(1 / count) if self.op == "avg" else placement

    def gradient_steps(self) -> tuple[AxisLayout, ...]:
        if self.grad is not None:
            return super().gradient_steps()
        return (Share(axis=self.axis) if self.op == "avg" else Replicate(axis=self.axis),)


@dataclass(frozen=True, repr=False)
class Share(AxisLayout):
    """Every rank holds 1/W of all of it: the gradient of a term of a mean."""

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        return placement.scaled(count)


@dataclass(frozen=True, repr=False)
class _AlongDim(AxisLayout):
    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int):
            raise UsageError(
                f"{self}: dim is a tensor dimension, an int; a mesh axis goes in axis="
            )

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        shape = placement.shape
        if not -len(shape) <= self.dim < len(shape):
            raise UsageError(f"{self} does not fit a tensor of shape {list(shape)}")
        dim = self.dim % len(shape)
        return placement.cut(self.cut(dim, shape[dim], position, count))

    def cut(self, dim: int, length: int, position: int, count: int) -> Slices | Stripe:
        raise NotImplementedError

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        shape = list(shapes[0])
        if all(-len(other) <= self.dim < len(other) for other in shapes):
            shape[self.dim] = sum(other[self.dim] for other in shapes)
        return tuple(shape)

    def _spans(self, sizes: Sequence[int], length: int) -> list[tuple[int, int]]:
        if sum(sizes) != length or min(sizes, default=-1) < 0:
            raise UsageError(f"{self}: the sizes must add up to the dimension's length, {length}")
        return list(zip(accumulate(sizes, initial=0), sizes, strict=False))

    def _equal_parts(self, count: int, length: int) -> list[tuple[int, int]]:
        if count < 1 or length % count:
            raise UsageError(f"{self} cannot cut a length of {length} into {count} equal parts")
        return self._spans([length // count] * count, length)


@dataclass(frozen=True, repr=False)
class Shard(_AlongDim):
    """Each rank holds its torch.chunk of `dim`, or its shard by `sizes`."""

    _: KW_ONLY
    sizes: Sequence[int] | None = None

    def cut(self, dim: int, length: int, position: int, count: int) -> Slices:
        if self.sizes is None:
            return Slices(dim, (chunk(length, position, count),))
        if len(self.sizes) != count:
            raise UsageError(f"{self} has {len(self.sizes)} sizes for {count} ranks")
        return Slices(dim, (self._spans([int(size) for size in self.sizes], length)[position],))


@dataclass(frozen=True, repr=False)
class Packed(_AlongDim):
    """`dim` is several parts (a count, or their sizes), and each rank holds its chunk of each."""

    parts: int | Sequence[int]

    def cut(self, dim: int, length: int, position: int, count: int) -> Slices:
        if isinstance(self.parts, int):
            parts = self._equal_parts(self.parts, length)
        else:
            parts = self._spans([int(size) for size in self.parts], length)
        own = [(start, *chunk(size, position, count)) for start, size in parts]
        return Slices(dim, tuple((start + offset, size) for start, offset, size in own))


@dataclass(frozen=True, repr=False)
class Zigzag(_AlongDim):
    """Of 2W chunks of `dim`, rank r holds chunks r and 2W-1-r."""

    def cut(self, dim: int, length: int, position: int, count: int) -> Slices:
        chunks = self._equal_parts(2 * count, length)
        return Slices(dim, (chunks[position], chunks[-1 - position]))


@dataclass(frozen=True, repr=False)
class Striped(_AlongDim):
    """Rank r holds elements r, r+W, r+2W... of `dim`."""

    def cut(self, dim: int, length: int, position: int, count: int) -> Stripe:
        return Stripe(dim, position, count)


@dataclass(frozen=True, repr=False)
class Flat(AxisLayout):
    """Each rank holds its chunk of the flattened tensor, padded with zeros to divide evenly."""

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        total = math.prod(placement.shape)
        size = math.ceil(total / count)
        start, length = chunk(total, position, count)
        return placement.cut(Elements(((start, length), (-1, size - length)), (size,)))

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        raise UsageError(f"the pieces of {self} do not tell the full shape: pass shape=")


@dataclass(frozen=True, repr=False)
class PerRank(AxisLayout):
    """Rank r holds `full[r]`."""

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        shape = placement.shape
        if shape[:1] != (count,):
            raise UsageError(f"{self} needs a first dimension of {count}, not shape {list(shape)}")
        size = math.prod(shape[1:])
        return placement.cut(Elements(((position * size, size),), shape[1:]))

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        return (len(shapes), *shapes[0])


@dataclass(frozen=True, repr=False)
class OnRank(AxisLayout):
    """One rank of the axis (-1 is the last) holds all of it; elsewhere it is absent or None."""

    rank: int

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        if not -count <= self.rank < count:
            raise UsageError(f"{self} does not fit an axis of {count} ranks")
        return replace(placement, held=placement.held and position == self.rank % count)

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[self.rank % len(shapes)]


@dataclass(frozen=True, repr=False)
class Select(AxisLayout):
    """Each rank holds `fn(full)`. It may pick, repeat, reorder and zero-pad, but not compute."""

    fn: Callable[[Tensor], Tensor]

    def axes(self, grid: Grid) -> tuple[str, ...]:
        return () if self.axis is None else super().axes(grid)  # fn knows its own rank

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        numbers = numbered(placement.shape)
        try:
            picked = self.fn(numbers.clone())
        except RuntimeError:  # it may index with tensors on the GPU
            if not torch.cuda.is_initialized():
                raise
            numbers = numbers.cuda()
            picked = self.fn(numbers.clone())
        # Picking commutes with any renumbering; arithmetic does not.
        if not (
            isinstance(picked, Tensor)
            and picked.dtype == numbers.dtype
            and bool(((picked >= 0) & (picked <= numbers.numel())).all())
            and self.fn(numbers * numbers).equal(picked * picked)
        ):
            raise UsageError(
                f"{self} must only pick elements, whatever the tensor's dtype: parcheck applies it "
                "to an int64 tensor of positions to learn where each element comes from"
            )
        return replace(placement.cut(Elements.at(picked - 1)), irregular=True)

    joined = Flat.joined


def as_layout(value: object) -> Layout:
    """One of ours, from one of ours, one of torch's placements or None."""
    if value is None:
        return Chain(())  # replicated, but not declared so
    if isinstance(value, Layout):
        return value
    if type(value).__module__.startswith("torch."):
        theirs: Any = value
        match type(value).__name__:
            case "Replicate":
                return Replicate()
            case "Shard":
                return Shard(theirs.dim)
            case "Partial":
                return Partial(theirs.reduce_op)
    if isinstance(value, type) and issubclass(value, Layout):
        raise UsageError(f"{value.__name__} is a class: write {value.__name__}(...)")
    raise UsageError(f"{value!r} is not a layout, such as Replicate(), Shard(0) or Partial()")


def full_shape(layout: Layout, grid: Grid, shapes: Sequence[Shape]) -> Shape:
    """The shape of the full tensor, from the shape of each member's shard."""
    shapes = list(shapes)
    for step in reversed(layout.steps):
        for group in grid.groups(step.axes(grid)):
            shape = step.joined([shapes[member] for member in group])
            for member in group:
                shapes[member] = shape
    return shapes[0]
