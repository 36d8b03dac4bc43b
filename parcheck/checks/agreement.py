"""Ranks that call a check differently would wait for each other: refuse that at once."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from parcheck.checks.group import Group
from parcheck.errors import UsageError
from parcheck.layouts import Layout, trees


def require_same_call(group: Group, function: str, options: Mapping[str, Any]) -> None:
    said = {"the function": function} | {f"{name}=": _shown(v) for name, v in options.items()}
    refuse_differing(group, group.channel.all_gather(said), "Every rank must make the same call")


def refuse_differing(group: Group, said: Sequence[Mapping[str, str]], fix: str) -> None:
    """Raise if the members disagree. `said` has each one's words or digests, by name."""
    for rank, theirs in zip(group.grid.ranks, said, strict=True):
        for name in {**said[0], **theirs}:
            if theirs.get(name) != said[0].get(name):
                raise UsageError(
                    f"{name} differs between rank {group.grid.ranks[0]} and rank {rank}. {fix}"
                )


def _shown(option: Any) -> str:
    """Spell an option without what may rightly differ: a function, and a dict's or set's order."""

    def shown(value: Any) -> str:
        if isinstance(value, Layout):
            return re.sub(r"Select\(.*", "Select", repr(value))
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        return "a function" if callable(value) else re.sub(r" at 0x\w+", "", repr(value))

    return repr(sorted((path, shown(value)) for path, value in trees.leaves(option).items()))
