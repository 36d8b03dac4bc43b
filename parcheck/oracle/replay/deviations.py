"""What replay finds, and where in the user's code."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

_PARCHECK = Path(__file__).parents[2]
_SHIPPED = tuple(f"{_PARCHECK / part}{os.sep}" for part in ("kernels", "catalogue", "bundled"))
_NOT_THEIRS = (f"{Path(torch.__file__).parent}{os.sep}", f"{_PARCHECK}{os.sep}")
_STANDARD, _PACKAGES = sysconfig.get_path("stdlib"), f"-packages{os.sep}"


@dataclass(frozen=True)
class Site:
    line: str = ""
    module: str = ""

    def __str__(self) -> str:
        return f"in {self.module} ({self.line})" if self.module else f"at {self.line}"

    @classmethod
    def here(cls, names: Mapping[int, str] | None = None) -> Site:
        """The innermost line that is neither torch's nor ours. `names` has the modules, by id."""
        line = module = ""
        frame: FrameType | None = sys._getframe(1)
        while frame and not (line and (module or not names)):
            code = frame.f_code
            if not line and _is_theirs(code.co_filename):
                file = code.co_filename.rpartition(_PACKAGES)[2].removeprefix(os.getcwd() + os.sep)
                line = f"{file}:{frame.f_lineno}"
            if names and not module and code.co_varnames[:1] == ("self",):
                module = names.get(id(frame.f_locals.get("self")), "")
            frame = frame.f_back
        return cls(line, module)


def _is_theirs(file: str) -> bool:
    if file.startswith(_NOT_THEIRS):
        return file.startswith(_SHIPPED)
    return _PACKAGES in file or not file.startswith(_STANDARD)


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
