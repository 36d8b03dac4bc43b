"""Places the shards of a weight that is cut by hand: as declared, by values, or by shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from parcheck.errors import CannotTell, Reason
from parcheck.hashing import digest
from parcheck.layouts import Flat, Grid, Layout, Packed, Placement, Shard
from parcheck.layouts.cuts import Elements, Shape, Slices
from parcheck.layouts.fit import Shapes, candidate, candidates
from parcheck.script.pairing.declared import layouts_for
from parcheck.script.recording import DeclaredStep, StoredShard
from parcheck.script.store import Store
from parcheck.verify.overrides import matches

Shards = Sequence[StoredShard | None]  # by rank


class Split(NamedTuple):
    """One way in which the ranks may have cut a weight."""

    layout: str
    placements: tuple[Placement, ...]
    is_flat: bool = False  # as ZeRO's shares are, which split no layer

    @classmethod
    def by(cls, layout: Layout, placements: tuple[Placement, ...]) -> Split:
        return cls(repr(layout), placements, layout.has(Flat))

    def of(self, rank: int, shard: StoredShard) -> StoredShard:
        """Place what a rank holds, which an engine may have cut further."""
        outer, inner = self.placements[rank], shard.placement
        cuts, irregular = outer.cuts + inner.cuts, outer.irregular or inner.irregular
        placement = replace(inner, full_shape=outer.full_shape, cuts=cuts, irregular=irregular)
        layout = f"{self.layout} & {shard.layout}" if inner.cuts else self.layout
        return StoredShard(shard.key, placement, layout)


class Splits(NamedTuple):
    options: list[Split]  # the likeliest first
    is_known: bool  # it is declared, or the values show it


@dataclass
class Placer:
    grid: Grid
    store: Store
    declared: dict[str, list[DeclaredStep]]
    lengths: frozenset[int]  # of all dimensions of one rank's weights

    def splits(self, name: str, own: StoredShard, first: Shards, last: Shards) -> Splits:
        """Place the ranks' `first` shards of a weight in one rank's `own`."""
        full = own.placement.full_shape
        shapes = tuple(each.placement.full_shape if each else None for each in first)
        if (steps := self.declaration(name)) is not None:
            fitting = (
                candidate(each, self.grid, full, shapes) for each in layouts_for(steps, self.grid)
            )
            options = _whole([Split.by(*each) for each in fitting if each])
            if not options:
                words = (
                    f"--layouts: what it gives for {name} does not fit {described(full, shapes)}."
                )
                raise CannotTell(Reason.BAD_OPTION, words)
            return Splits(_likeliest(options, first, last)[:1], is_known=True)
        options = _likeliest(_by_shapes(self.grid, full, shapes, self.lengths), first, last)
        values = self.store.full([own])
        if equal := [each for each in options if self._has_values(each, first, values)]:
            return Splits(equal, is_known=len(equal) == 1)
        if found := self._by_rows(first, values):
            return Splits([found], is_known=True)
        return Splits(options, is_known=False)

    def declaration(self, name: str) -> list[DeclaredStep] | None:
        return next((steps for glob, steps in self.declared.items() if matches(name, glob)), None)

    def _has_values(self, split: Split, shards: Shards, full: Tensor) -> bool:
        for rank, shard in enumerate(shards):
            if shard:
                held, placement = self.store.get(shard.key), split.of(rank, shard).placement
                real = placement.take(torch.ones_like(full, dtype=torch.bool))  # and not padding
                if not held[real].equal(placement.take(full)[real].to(held.dtype)):
                    return False
        return True

    def _by_rows(self, shards: Shards, full: Tensor) -> Split | None:
        """Find any layout of whole rows or columns, if the shards were cut from these values."""
        held = {rank: self.store.get(each.key) for rank, each in enumerate(shards) if each}
        some = next(iter(held.values()))
        dims = [dim for dim in range(full.dim()) if some.shape[dim : dim + 1] != (full.shape[dim],)]
        if len(dims) != 1 or any(each and each.placement.cuts for each in shards):
            return None
        rows = {digest(row): at for at, row in enumerate(full.to(some.dtype).unbind(dims[0]))}
        placements, found = [Placement(tuple(full.shape), held=False)] * len(shards), set()
        for rank, shard in held.items():
            places = [rows.get(digest(row), -1) for row in shard.unbind(dims[0])]
            if -1 in places:
                return None
            found.update(places)
            cut = Slices(dims[0], Elements.at(torch.tensor(places)).spans)
            placements[rank] = Placement(tuple(full.shape), (cut,), irregular=True)
        is_whole = len(found) == full.shape[dims[0]]
        return Split(f"slices of dimension {dims[0]}", tuple(placements)) if is_whole else None


def like(weight: Split, full: Shape, shapes: Shapes) -> Split | None:
    """Cut a bias as its module's weight is cut."""
    placements = []
    for outer, shape in zip(weight.placements, shapes, strict=True):
        cuts = [cut for cut in outer.cuts if isinstance(cut, Slices)]
        own = [Slices(0, cut.spans) for cut in cuts if (outer.full_shape[cut.dim],) == full]
        placements.append(replace(outer, full_shape=full, cuts=tuple(own)))
        if shape not in (None, placements[-1].shape):
            return None
    return weight._replace(placements=tuple(placements))


def described(full: Shape, shapes: Shapes) -> str:
    held = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes) if shape is not None)
    return f"{list(full)} at one rank and {held} on the ranks"


@cache
def _by_shapes(grid: Grid, full: Shape, shapes: Shapes, lengths: frozenset[int]) -> list[Split]:
    holders = [rank for rank, shape in enumerate(shapes) if shape is not None]
    spanned = {a for a in grid.names if len({grid.position(rank, [a]) for rank in holders}) > 1}
    plain = candidates(grid, full, shapes)
    simplest = [each for each in plain if all(type(step) is Shard for step in each.layout.steps)]
    grouped = (
        candidate(each, grid, full, shapes) for each in _grouped_queries(grid, full, lengths)
    )
    found: dict[tuple[Placement, ...], Split] = {}
    # Where the values do not tell, layers are cut along the innermost axis.
    options = filter(None, [*simplest, *grouped, *plain])
    for layout, placements in sorted(
        options, key=lambda c: c.layout.steps[0].axes(grid) != grid.names[-1:]
    ):
        if all(spanned.issuperset(step.axes(grid)) for step in layout.steps):
            found.setdefault(placements, Split.by(layout, placements))
    return _whole(list(found.values())) or _whole(list(_padded(grid, full, shapes)))


def _grouped_queries(grid: Grid, full: Shape, lengths: frozenset[int]) -> Iterator[Packed]:
    """Fuse q, k and v where there are fewer keys. Some other weight has the queries' length."""
    for dim, length in enumerate(full):
        for queries in sorted(lengths):
            keys, odd = divmod(length - queries, 2)
            if 0 < keys < queries and not odd and not queries % keys:
                for name in grid.wide_axes:
                    yield Packed(dim, (queries, keys, keys), axis=grid.argument(name))


def _padded(grid: Grid, full: Shape, shapes: Shapes) -> Iterator[Split]:
    """Take equal shards of more rows than one rank has, as of a vocabulary that must divide."""
    shape, *others = {each for each in shapes if each is not None}
    if others or not shape or len(shape) != len(full) or shape[1:] != full[1:]:
        return
    rows, width = shape[0], math.prod(shape[1:])
    for count in range(len(grid.wide_axes) + 1):
        for axes in combinations(grid.wide_axes, count):
            if not full[0] < rows * grid.size(axes) < 2 * full[0]:
                continue
            placements = []
            for rank, held in enumerate(shapes):
                start = min(rows * grid.position(rank, axes), full[0])
                real = min(rows, full[0] - start)
                spans = (start * width, real * width), (-1, (rows - real) * width)
                placements.append(Placement(full, (Elements(spans, shape),), held=bool(held)))
            yield Split(f"Shard(0), padded to {rows * grid.size(axes)} rows", tuple(placements))


def _whole(options: list[Split]) -> list[Split]:
    """Keep those by which the ranks that hold the weight have all of it between them."""
    return [
        each
        for each in options
        if sum(math.prod(p.shape) for p in set(each.placements) if p.held)
        >= math.prod(each.placements[0].full_shape)
    ]


def _likeliest(options: list[Split], first: Shards, last: Shards) -> list[Split]:
    """Keep those that take the fewest unequal shards for copies of each other."""

    def versions(split: Split) -> list[int]:
        placed = ([split.of(r, s) for r, s in enumerate(state) if s] for state in (first, last))
        return [len({(shard.placement, shard.key) for shard in each}) for each in placed]

    fewest = min(map(versions, options), default=None)
    return [each for each in options if versions(each) == fewest]
