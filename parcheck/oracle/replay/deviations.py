"""What replay finds, and where in the user's code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from parcheck.hooks import frames


@dataclass(frozen=True)
class Site:
    line: str = ""
    module: str = ""

    def __str__(self) -> str:
        return f"in {self.module} ({self.line})" if self.module else f"at {self.line}"

    @classmethod
    def here(cls, names: Mapping[int, str] | None = None) -> Site:
        """Find the running line and module. `names` has the names of the modules, by id."""
        line = frames.innermost_line(frames.Owner.LIBRARY)
        if names:
            for frame in frames.stack():
                is_method = frame.f_code.co_varnames[:1] == ("self",)
                if is_method and (module := names.get(id(frame.f_locals.get("self")))):
                    return cls(line, module)
        return cls(line)


@dataclass(frozen=True)
class Deviation:
    """Something that the ranks drew or chose, and that the oracle would not have."""

    kind: Literal["choice", "sign", "draw", "replicas", "extra"]
    words: str
    site: Site
    decisive: bool = False  # a bug even if every tensor matches; otherwise it explains a mismatch


@dataclass(frozen=True)
class Unmatched:
    """A call of the oracle whose outcome on the ranks is not known."""

    kind: str
    site: Site
    is_dropout: bool = False
    is_guess: bool = False  # something was found, but it may belong elsewhere

    def __str__(self) -> str:
        return f"the oracle's {self.kind} {self.site}"
