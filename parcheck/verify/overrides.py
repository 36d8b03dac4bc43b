"""`tolerance=` and `ignore=`: which tensors they mean."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, cast

from parcheck.errors import UsageError
from parcheck.judge import Fixed, Tolerance
from parcheck.judge.case import Subject
from parcheck.results import Kind

Tolerances = Tolerance | Mapping[str, Tolerance]
Globs = str | Iterable[str] | None


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def refuse_unmatched(option: str, globs: Iterable[str], names: Iterable[str]) -> None:
    known = list(dict.fromkeys(names))
    for glob in globs:
        if not isinstance(glob, str):
            raise UsageError(f"{option} takes names or globs, not {glob!r}")
        if not any(matches(name, glob) for name in known):
            nearest = get_close_matches(glob, known, 8, cutoff=0)
            choices = (
                f"The nearest are: {', '.join(nearest)}" if known else "There is nothing to match"
            )
            raise UsageError(f"{option}: {glob!r} matches nothing. {choices}")


class Overrides:
    """The user's globs, each tried on a comparison's name and on that of what it belongs to."""

    def __init__(self, tolerance: Tolerances = None, ignore: Globs = None):
        self._by_name = isinstance(tolerance, Mapping)
        self._tolerances: Mapping[str, Any] = (
            tolerance if isinstance(tolerance, Mapping) else {"*": tolerance}
        )
        self._ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        for value in self._tolerances.values():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            is_multiple = is_number and 0 < cast(float, value) < math.inf
            if not (value is None or is_multiple or isinstance(value, Fixed)):
                raise UsageError(
                    "tolerance= takes a multiple of the noise above 0, Fixed(rtol, atol), "
                    f"or a dict of those by name; not {value!r}"
                )

    def require_matches(self, subjects: Iterable[Subject]) -> None:
        names = [name for subject in subjects for name in _names(subject)]
        refuse_unmatched("tolerance", self._tolerances if self._by_name else (), names)
        refuse_unmatched("ignore", self._ignored, names)

    def tolerance(self, subject: Subject) -> Tolerance:
        return next((t for glob, t in self._tolerances.items() if _means(glob, subject)), None)

    def ignores(self, subject: Subject) -> bool:
        return any(_means(glob, subject) for glob in self._ignored)


def _names(subject: Subject) -> list[str]:
    """An input's name also covers all that an object holds."""
    whole = subject.of.partition(".")[0]
    outer = [whole, Subject(Kind.INPUT, whole).name] if subject.kind == Kind.INPUT else []
    return [subject.of, subject.name, *outer]


def _means(glob: Any, subject: Subject) -> bool:
    return isinstance(glob, str) and any(matches(name, glob) for name in _names(subject))
