"""Find, from its values alone, where a rank's activation sits in the oracle's.

Nobody declares the layout of an activation. Every tensor is read as rows along its last dimension,
and a shard is some rows and a run of columns of the whole. Blocks are tried first: shards, zigzags,
micro-batches and their reshapes. Single rows come second, as after the dispatch to experts, because
they are ambiguous where tokens repeat.

Distances are relative and nearly blind to scale, so a shard that is 10% too large is still found.
Finding is not judging: the caller decides whether what was found is right.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product

import torch
from torch import Tensor

FOUND = 0.3  # the distance within which values are the same ones: a correlation of 0.955

_SKETCH = 32  # a row is compared by this many random sums of its elements
_PROBED_ROWS = 48  # and a block by this many of its rows
_FEW = 16  # with fewer values than this, a direction means nothing and matches are by chance
_SCALE_WEIGHT = 0.1  # of the log of the ratio of sizes: enough to tell x from 2x
_TIE = 2.0  # distances within this factor are equal, and order decides
_MOST_OFFSETS = 256  # along one dimension; past this only those of equal shards are tried
_MOST_BLOCKS, _MOST_COLUMN_RUNS = 1024, 64  # a shard that is a smaller share is no shard
_MOST_ROW_PAIRS = 1 << 29  # the search for single rows costs seconds here, and is not made beyond
_FILL = 1e30  # masks fill with infinities or the least float, which say nothing about the place


def rows_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def without_fills(tensor: Tensor) -> Tensor:
    return torch.where(tensor.abs() < _FILL, tensor, 0)


class Sought:
    """A tensor from one rank. Keep it across searches, as it remembers its sketch."""

    def __init__(self, values: Tensor):
        self.values = values
        self.height, self.width = rows_of(values).shape

    @cached_property
    def sketch(self) -> Tensor:
        return _sketch(rows_of(self.values))

    @cached_property
    def probe(self) -> Tensor:
        return self.sketch[_spread_over(self.height)].flatten()


@dataclass
class Match:
    """Row `taken[i]` of the shard is row `rows[i]` of the whole, from `column` on."""

    shard: int  # its position among those searched
    taken: Tensor
    rows: Tensor
    column: int
    distance: float
    ambiguous: bool = False  # it fits as well elsewhere, so only the order placed it here
    replica: bool = False  # an earlier match has the same place


def locate(
    whole: Tensor, shards: Sequence[Sought], close: float = 0.03, rows: bool = True
) -> list[Match]:
    """The places of those shards that are part of `whole`. Of equal shards the earlier wins.

    A block within `close` is taken as it is. Otherwise its `rows` may fit better somewhere else.
    """
    search = _Search(whole, shards)
    blocks = search.blocks()
    sure = [match for match in blocks if match.distance <= close]
    if bool(covered(whole, shards, sure).all()):
        return sure
    if not rows:
        return blocks
    loose = [match for match in blocks if match.distance > close]
    single = search.single_rows(close, covered(whole, shards, sure), loose)
    rest = ~covered(whole, shards, sure + single)
    return sure + single + [match for match in loose if bool(rest[match.rows].any())]


def covered(whole: Tensor, shards: Sequence[Sought], matches: Sequence[Match]) -> Tensor:
    """Mark the rows of the whole for which the matches supply every column."""
    height, width = rows_of(whole).shape
    reached = torch.zeros(height, dtype=torch.long, device="cpu")
    for match in sorted(matches, key=lambda match: match.column):
        so_far = reached[match.rows]
        end = so_far.clamp(min=match.column + shards[match.shard].width)
        reached[match.rows] = torch.where(so_far >= match.column, end, so_far)
    return reached >= width


def paste(into: Tensor, parts: Sequence[Tensor], matches: Sequence[Match]) -> Tensor:
    """Write each shard's part, which has the shard's rows, to its place in the rows `into`."""
    for match in reversed(matches):
        if not match.replica:
            part = rows_of(parts[match.shard])
            part = part[match.taken.to(part.device)].to(into)
            into[match.rows.to(into.device), match.column : match.column + part.shape[1]] = part
    return into


class _Search:
    def __init__(self, whole: Tensor, shards: Sequence[Sought]):
        self._shape, self._rows, self._shards = whole.shape, rows_of(whole), shards
        self._height, self._width = self._rows.shape
        self._window = cache(lambda at, width: _sketch(self._rows[:, at : at + width]))
        self._by_shape: dict[torch.Size, list[int]] = {}
        for number, shard in enumerate(shards):
            if shard.height and 0 < shard.width <= self._width <= _MOST_COLUMN_RUNS * shard.width:
                self._by_shape.setdefault(shard.values.shape, []).append(number)

    def blocks(self) -> list[Match]:
        fits = [fit for shape in self._by_shape for fit in self._fits(shape)]
        matches: list[Match] = []
        while fits:
            nearest = min(fit.distance for fit in fits)
            tied = [fit for fit in fits if fit.distance <= _TIE * nearest]
            fits = [fit for fit in fits if fit.distance > _TIE * nearest]
            for number in sorted({fit.shard for fit in tied} - {m.shard for m in matches}):
                places = [fit for fit in tied if fit.shard == number]
                if free := next((p for p in places if not self._overlaps(p, matches)), None):
                    free.ambiguous = len(places) > 1
                    matches.append(free)
                elif twin := next((p for p in places if self._repeats(p, matches)), None):
                    twin.replica = True
                    matches.append(twin)
        return matches

    def _fits(self, shape: torch.Size) -> Iterator[Match]:
        """Find the best places for each shard of this shape."""
        numbers = self._by_shape[shape]
        height, width = self._shards[numbers[0]].height, self._shards[numbers[0]].width
        places = list(product(_blocks(self._shape[:-1], shape[:-1]), self._columns(width)))
        if not places:
            return
        probed = _spread_over(height)
        ours = [self._window(column, width)[rows[probed]].flatten() for rows, column in places]
        theirs = [self._shards[number].probe for number in numbers]
        distances = _distances(torch.stack(theirs), torch.stack(ours))
        limits = (_TIE * distances.amin(1, keepdim=True)).clamp(max=FOUND)
        for at, place in (distances <= limits).nonzero().tolist():
            rows, column = places[place]
            everything = torch.arange(height, device="cpu")
            yield Match(numbers[at], everything, rows, column, float(distances[at, place]))

    def _columns(self, width: int) -> list[int]:
        """Where equal shards start, and where uneven ones do if the longer come first."""
        starts = {*range(0, self._width - width + 1, width), self._width - width}
        return sorted(starts | {*range(self._width - width, -1, -width)})

    def _overlaps(self, match: Match, others: Sequence[Match]) -> bool:
        return any(
            match.column < other.column + self._shards[other.shard].width
            and other.column < match.column + self._shards[match.shard].width
            and bool(torch.isin(match.rows, other.rows).any())
            for other in others
            if not other.replica
        )

    def _repeats(self, match: Match, others: Sequence[Match]) -> bool:
        return any(match.column == o.column and match.rows.equal(o.rows) for o in others)

    def single_rows(self, close: float, done: Tensor, blocks: Sequence[Match]) -> list[Match]:
        """Match each row not `done` to the nearest of any shard, if that beats its block."""
        wanted, matches = (~done).nonzero()[:, 0], []
        for width in sorted({self._shards[n[0]].width for n in self._by_shape.values()}):
            fitting = [n for ns in self._by_shape.values() for n in ns]
            numbers = sorted(n for n in fitting if self._shards[n].width == width)
            heights = torch.tensor([self._shards[n].height for n in numbers], device="cpu")
            columns = self._columns(width)
            if len(wanted) * int(heights.sum()) * len(columns) > _MOST_ROW_PAIRS:
                continue
            pool = torch.cat([self._shards[number].sketch for number in numbers])
            starts = heights.cumsum(0) - heights
            for column in columns:
                ours = self._window(column, width)[wanted]
                limit = FOUND if width >= _FEW else close
                if not bool((_nearest(ours[_spread_over(len(ours))], pool)[0] <= limit).any()):
                    continue
                distances, nearest = _nearest(ours, pool)
                distances[_TIE * distances > self._as_placed(blocks, column, width)[wanted]] = 2
                owners = torch.searchsorted(starts, nearest, right=True) - 1
                shared = nearest.bincount()[nearest] > 1
                for owner in owners[distances <= limit].unique().tolist():
                    own = (owners == owner) & (distances <= limit)
                    taken, worst = nearest[own] - starts[owner], float(distances[own].max())
                    twice = bool(shared[own].any())
                    matches.append(Match(numbers[owner], taken, wanted[own], column, worst, twice))
        return matches

    def _as_placed(self, blocks: Sequence[Match], column: int, width: int) -> Tensor:
        """Each row's distance from the row that one of the blocks puts there."""
        distances = torch.full([self._height], torch.inf, dtype=torch.float64, device="cpu")
        for block in blocks:
            shard = self._shards[block.shard]
            if (block.column, shard.width) == (column, width) and not block.replica:
                ours = _embedded(self._window(column, width)[block.rows])
                distances[block.rows] = (ours - _embedded(shard.sketch)).norm(dim=1)
        return distances


@lru_cache(maxsize=32)
def _blocks(whole: torch.Size, shard: torch.Size) -> list[Tensor]:
    """The rows of every block of this shape. Both shapes are without their last dimension."""
    if not shard.numel() <= whole.numel() <= _MOST_BLOCKS * shard.numel():
        return []
    found = list(_boxes([whole.numel()], [shard.numel()]))
    if len(whole) == len(shard) > 1:
        found += _boxes(whole, shard)
    return list({rows.numpy().tobytes(): rows for rows in found}.values())


def _boxes(whole: Sequence[int], shard: Sequence[int]) -> Iterator[Tensor]:
    cut = sum(part != full for full, part in zip(whole, shard, strict=True))
    numbers = torch.arange(math.prod(whole), device="cpu").view(tuple(whole))
    runs = [list(_runs(full, part, cut == 1)) for full, part in zip(whole, shard, strict=True)]
    for indices in product(*runs):
        yield numbers[torch.meshgrid(*indices, indexing="ij")].flatten()


def _runs(full: int, part: int, anywhere: bool) -> Iterator[Tensor]:
    """The ways to take `part` of `full` indices: a slice, a zigzag, or every n-th."""
    every = torch.arange(full, device="cpu")
    starts = [*range(0, full - part + 1, part), *range(full - part, -1, -part)]
    if anywhere and full <= _MOST_OFFSETS:
        starts += range(full - part + 1)
    yield from (every[start : start + part] for start in dict.fromkeys(starts))
    if 1 < part < full and not full % part:
        ranks = full // part
        if not part % 2:
            chunks = every.view(2 * ranks, -1)
            yield from (torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks))
        yield from (every[rank::ranks] for rank in range(ranks))


@cache
def _spread_over(count: int) -> Tensor:
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:_PROBED_ROWS]


def _sketch(rows: Tensor) -> Tensor:
    """A short row on the host for each row, with about the same distances between them."""
    rows = without_fills(rows.float())
    if rows.shape[1] > _SKETCH:
        seeded = torch.Generator().manual_seed(0)
        sums = torch.randn(rows.shape[1], _SKETCH, generator=seeded, device="cpu")
        rows = rows @ sums.to(rows)
    return rows.cpu().double()


def _embedded(vectors: Tensor) -> Tensor:
    """Points whose distances are those of the directions, and a little of the sizes."""
    sizes = vectors.norm(dim=1, keepdim=True).clamp(min=1e-300)
    weight = _SCALE_WEIGHT if vectors.shape[1] >= _FEW else 1.0
    return torch.cat([vectors / sizes, weight * sizes.log()], 1)


def _distances(some: Tensor, others: Tensor) -> Tensor:
    """All pairs' distances, raised to float32's rounding so that all exact matches tie."""
    return torch.cdist(_embedded(some), _embedded(others)).clamp(min=1e-6)


def _nearest(rows: Tensor, pool: Tensor) -> tuple[Tensor, Tensor]:
    at_once = max(1, (1 << 23) // len(pool))
    found = [_distances(part, pool).min(1) for part in rows.split(at_once)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])
