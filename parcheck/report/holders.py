"""Which rank holds which weight, in few rows: weights that are held alike share one."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from parcheck.results import Axis, Holders

Pattern = tuple[str, ...]  # a name, cut at its dots


@dataclass
class HeldAlike:
    names: list[str]  # folded
    layout: str
    is_assumed: bool
    marks: dict[int, str]  # by rank: the letter of its shard, "all", or nothing if it is not known


@dataclass
class Band:
    """The rows of one stage, or of the weights that the same ranks hold."""

    title: str
    rows: list[HeldAlike]


def lay_out(weights: Iterable[Holders], world: int) -> list[Band]:
    bands: dict[str, dict[tuple[object, ...], list[Holders]]] = defaultdict(dict)
    for each in weights:
        how = (each.layout, each.is_assumed, tuple(each.ranks), tuple(each.shards))
        bands[_title(each, world)].setdefault(how, []).append(each)
    return [Band(title, [*map(_row, rows.values())]) for title, rows in bands.items()]


def coordinates(rank: int, mesh: Sequence[Axis]) -> list[str]:
    """Where a rank stands along each axis, as "tp 1". On a mesh of one axis, that says nothing."""
    if len(mesh) < 2:
        return []
    return [f"{a.name} {group.index(rank)}" for a in mesh for group in a.groups if rank in group]


def fold(names: Iterable[str]) -> list[str]:
    """Join names that differ in one part, as in "layers.{0-3}.{weight,bias}". None is invented."""
    patterns = [tuple(name.split(".")) for name in names]
    places = range(max(map(len, patterns), default=0))
    for numbers_only in (True, False):
        for place in reversed(places):
            patterns = _joined(patterns, place, numbers_only)
    return [".".join(pattern) for pattern in patterns]


def _joined(patterns: list[Pattern], place: int, numbers_only: bool) -> list[Pattern]:
    alike: dict[tuple[Pattern, Pattern | None], list[str]] = defaultdict(list)
    for pattern in patterns:
        part = pattern[place] if place < len(pattern) else ""
        if _is_number(part) or (part and not numbers_only and not part.startswith("{")):
            alike[pattern[:place], pattern[place + 1 :]].append(part)
        else:
            alike[pattern, None] = []
    return [
        before if after is None else (*before, _braced(parts), *after)
        for (before, after), parts in alike.items()
    ]


def _is_number(part: str) -> bool:
    return part.isdecimal() and len(part) < 10 and part == str(int(part))


def _braced(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    listed = _ranges(map(int, parts)) if all(map(_is_number, parts)) else parts
    return "{" + ",".join(listed) + "}"


def _ranges(numbers: Iterable[int]) -> list[str]:
    spans: list[str] = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda at: at[1] - at[0]):
        first, *rest = (number for _, number in run)
        spans += [f"{first}-{rest[-1]}"] if len(rest) > 1 else map(str, [first, *rest])
    return spans


def _title(weight: Holders, world: int) -> str:
    noun, numbers = ("Stage", weight.stages) if weight.stages else ("Rank", weight.ranks)
    if not weight.stages and len(weight.ranks) == world:
        return "All ranks"
    return f"{noun}{'s' if len(set(numbers)) > 1 else ''} {', '.join(_ranges(numbers))}"


def _row(weights: list[Holders]) -> HeldAlike:
    first = weights[0]
    marks = dict.fromkeys(first.ranks, "all" if first.layout == "whole" else "")
    if len(set(first.shards)) > 1:
        marks |= zip(first.ranks, map(_letter, first.shards), strict=False)
    names = fold(each.name for each in weights)
    return HeldAlike(names, first.layout, first.is_assumed, marks)


def _letter(shard: int) -> str:
    """Not a number, which would be taken for a rank or for the shard's place in the tensor."""
    turn, place = divmod(shard, len(ascii_uppercase))
    return f"{ascii_uppercase[place]}{turn or ''}"
