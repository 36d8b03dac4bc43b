"""Which of the ranks' parameters stands for which of the oracle's, and how it is laid out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from parcheck.engines.base import Weight
from parcheck.layouts import Layout
from parcheck.layouts.cuts import Shape


class Holding(Struct, array_like=True):
    """What one side knows of one of its parameters."""

    shape: Shape  # the full one if it is placed, else as this side holds it
    same_as: str  # the first of its names, if it is tied; else its own
    is_placed: bool = False  # its engine knows which shard it is
    is_frozen: bool = False
    label: str = ""  # its engine's name for it, which is the same at any world


Holdings = Mapping[str, Holding]


def holdings_of(weights: Mapping[str, Weight]) -> dict[str, Holding]:
    """Describe one side's parameters, which are listed under each of their names."""
    first: dict[object, str] = {}
    return {
        name: Holding(
            each.shape, first.setdefault(each.key, name), each.is_placed, each.is_frozen, each.label
        )
        for name, each in weights.items()
    }


@dataclass
class Pairing:
    """The oracle's parameters beside each member's, all under the oracle's names.

    A parameter is placed by its declared layout, by its engine, or else by its values.
    """

    oracle: Holdings = field(default_factory=dict)
    members: Sequence[Holdings] = ()
    layouts: dict[str, Layout] = field(default_factory=dict)  # declared or inferred

    def aliases(self, name: str) -> list[str]:
        """List every name that the oracle has for this parameter."""
        return self._by_first_name[self.oracle[name].same_as]

    @cached_property
    def _by_first_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, holding in self.oracle.items():
            found.setdefault(holding.same_as, []).append(name)
        return found

    def holdings(self, name: str) -> list[Holding | None]:
        return [member.get(name) for member in self.members]

    @cached_property
    def names(self) -> list[str]:
        """The parameters to compare. A tied one is listed once, unless the ranks untied it."""
        listed = []
        for name in self.oracle:
            firsts = {holding.same_as for holding in self.holdings(name) if holding}
            if firsts - (set(self.aliases(name)) - {name}):
                listed.append(name)
        return listed

    @property
    def missing(self) -> list[str]:
        """The oracle's parameters that no member holds under any of their names."""
        held = {name for member in self.members for name in member}
        return [name for name in self.oracle if held.isdisjoint(self.aliases(name))]

    @property
    def extra(self) -> list[str]:
        """The members' parameters that the oracle lacks."""
        held = dict.fromkeys(name for member in self.members for name in member)
        return [name for name in held if name not in self.oracle]

    def is_unplaced(self, name: str) -> bool:
        """Whether some member holds a shard of it, and no engine says which."""
        held = [holding for holding in self.holdings(name) if holding]
        is_whole = all(holding.shape == self.oracle[name].shape for holding in held)
        return not is_whole and not any(holding.is_placed for holding in held)

    def frozen_on(self, name: str) -> list[int]:
        holdings = enumerate(self.holdings(name))
        return [member for member, holding in holdings if holding and holding.is_frozen]

    def tied_with(self, name: str) -> list[str]:
        """Name the pair that the ranks tie this parameter into, if the oracle does not."""
        return next((pair for pair in self.tied if name in pair), [])

    @cached_property
    def tied(self) -> list[list[str]]:
        """The pairs that are one parameter on some member, and two in the oracle."""
        pairs = {
            (holding.same_as, name): None
            for member in self.members
            for name, holding in member.items()
            if name in self.oracle and holding.same_as in self.oracle
            if holding.same_as not in self.aliases(name)
        }
        return [list(pair) for pair in pairs]

    @cached_property
    def untied(self) -> list[list[str]]:
        """For each of the oracle's parameters that the ranks hold as several, their names."""
        listed = set(self.names)
        copies = ([n for n in aliases if n in listed] for aliases in self._by_first_name.values())
        return [names for names in copies if len(names) > 1]
