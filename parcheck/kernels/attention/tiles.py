"""Which of one rank's keys another rank's queries see.

Under every layout a rank's tokens are in order, so what is seen falls into rectangles and square
triangles. Fused kernels take both without a mask, and no row of either is empty.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

LAYOUTS = ("contiguous", "zigzag", "striped")


class Tile(NamedTuple):
    rows: slice  # of the queries' piece
    columns: slice  # of the keys' piece
    causal: bool  # a square, of which the diagonal and all below it is seen


@dataclass(frozen=True)
class Tiling:
    world: int
    queries: int  # on each rank
    keys: int
    layout: str
    causal: bool
    documents: tuple[tuple[int, int], ...] | None

    def tiles(self, rank: int, source: int) -> list[Tile]:
        """What `rank` sees of `source`, in order. No two tiles share a row or a column."""
        if self.documents is None:
            blocks = [(slice(0, self.queries), slice(0, self.keys))]
        else:
            blocks = list(zip(self._held[rank], self._held[source], strict=True))
        tiles = [
            self._past(rank, source, *block) if self.causal else Tile(*block, causal=False)
            for block in blocks
        ]
        return [t for t in tiles if t.rows.start < t.rows.stop and t.columns.start < t.columns.stop]

    def reach(self, source: int) -> int:
        """How many hops the keys of `source` must travel to meet every query that sees them."""
        return self._reaches[source]

    @cached_property
    def _reaches(self) -> list[int]:
        return [self._farthest(source) for source in range(self.world)]

    def _farthest(self, source: int) -> int:
        for hops in range(self.world - 1, 0, -1):
            if self.tiles((source + hops) % self.world, source):
                return hops
        # NCCL connects a group at its first transfer, which every rank must therefore be in.
        return 1 if source < self.world - 1 else 0

    def _past(self, rank: int, source: int, rows: slice, columns: slice) -> Tile:
        """The part of a document's block in which no key is later than its query."""
        if source == rank:
            return Tile(rows, columns, causal=True)
        if self.layout == "contiguous":
            return Tile(rows if source < rank else slice(0, 0), columns, causal=False)
        if self.layout == "zigzag":
            half = self.queries // 2
            if source < rank:  # its first chunk is before both of ours, and its second after both
                return Tile(rows, slice(columns.start, min(columns.stop, half)), causal=False)
            return Tile(slice(max(rows.start, half), rows.stop), columns, causal=False)
        # Striped: query i sees key i of a lower rank, but only key i - 1 of a higher one.
        first = columns.start + (source > rank)
        side = rows.stop - first
        return Tile(slice(first, rows.stop), slice(columns.start, columns.start + side), True)

    @cached_property
    def _held(self) -> list[list[slice]]:
        """By rank, its part of each document."""
        return [
            [slice(*(self._held_before(rank, at) for at in ends)) for ends in self.documents or ()]
            for rank in range(self.world)
        ]

    def _held_before(self, rank: int, position: int) -> int:
        if self.layout == "striped":
            return (position - rank + self.world - 1) // self.world
        chunks = [rank, 2 * self.world - 1 - rank] if self.layout == "zigzag" else [rank]
        size = self.queries // len(chunks)
        return sum(min(max(position - chunk * size, 0), size) for chunk in chunks)
