"""Mutation testing for a dist test: which broken collectives would it let through?"""

from __future__ import annotations

import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple, TypeVar

from parcheck.results import Audit, Fault

Audited = dict[str, Any]  # the collectives that one rank made, and whether a fault changed a value
Rerun = Callable[[dict[str, Any]], tuple[bool, list[Audited]]]
T = TypeVar("T")


class Place(NamedTuple):
    """A line of code that communicates."""

    op: str
    line: str
    phase: str


@dataclass
class Visit:
    """One pass of the ranks through a place: an exchange for each group, or for each sender."""

    place: Place
    kinds: list[str]
    last_rank: dict[str, int] = field(default_factory=dict)  # by exchange

    def order(self, kind: str) -> dict[str, Any]:
        targets = sorted(self.last_rank, key=self.last_rank.__getitem__)
        # One rank's share: the last's, since under a causal mask it alone uses all that it gets.
        return {"kind": kind, "targets": targets[-1:] if kind == "zeroed" else targets}


def audit(rerun: Rerun, *, nodeid: str, seed: int, limit: int) -> Audit:
    """Rerun a passing test once as it is, then with each of at most `limit` faults."""
    passed, by_rank = rerun({"kind": None})
    if not passed:
        warnings.warn(f"{nodeid} was not audited: it fails when run a second time", stacklevel=1)
        return Audit()
    if listed := max((audited.get("stopped_at", 0) for audited in by_rank), default=0):
        warnings.warn(f"{nodeid} was audited in a rank's first {listed:,} calls only", stacklevel=1)
    visits = _visits(by_rank)
    result = Audit(possible=sum(len(visit.kinds) for visit in visits))
    for visit, kind in islice(_sample(visits, random.Random(f"{seed} {nodeid}")), limit):
        passed, by_rank = rerun(visit.order(kind))
        outcome: Literal["caught", "survived", "harmless"] = "caught"
        if passed:
            outcome = "survived" if any(audited["changed"] for audited in by_rank) else "harmless"
        result.faults.append(Fault(kind, *visit.place, outcome))
    return result


def _visits(by_rank: list[Audited]) -> list[Visit]:
    visits: dict[tuple[Place, int], Visit] = {}
    claimed: set[str] = set()  # the members of an exchange may join it from different lines
    for audited in by_rank:
        passes: Counter[Place] = Counter()
        for exchange, op, line, phase, kinds, last_rank in audited["calls"]:
            place = Place(op, line, phase)
            passes[place] += 1
            if exchange not in claimed:
                claimed.add(exchange)
                visit = visits.setdefault((place, passes[place]), Visit(place, kinds))
                visit.last_rank[exchange] = last_rank
    return list(visits.values())


def _sample(visits: list[Visit], rng: random.Random) -> Iterator[tuple[Visit, str]]:
    """Every fault once, in an order whose every beginning is spread as widely as it can be.

    The phases take turns; within a phase, its lines; within a line, the kinds of fault.
    """
    faults: dict[str, dict[Place, dict[str, list[tuple[Visit, str]]]]] = {}
    for visit in visits:
        by_kind = faults.setdefault(visit.place.phase, {}).setdefault(visit.place, {})
        for kind in visit.kinds:
            by_kind.setdefault(kind, []).append((visit, kind))

    def spread(tree: Any) -> Iterator[tuple[Visit, str]]:
        if isinstance(tree, list):
            return iter(rng.sample(tree, len(tree)))
        return _in_turn([spread(branch) for branch in rng.sample(list(tree.values()), len(tree))])

    return spread(faults)


def _in_turn(iterators: list[Iterator[T]]) -> Iterator[T]:
    return (item for turn in zip_longest(*iterators) for item in turn if item is not None)
