"""The cause of a failure, with the facts that have been established about it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from parcheck.core.claims import Fact
from parcheck.judge.case import Subject
from parcheck.results import Cause


@dataclass(frozen=True)
class Finding:
    """The one way to give a failure a cause. The diagnosis turns it into the record's words."""

    cause: Cause
    facts: list[Fact]
    covers: Collection[Subject] = ()  # the other wrong tensors on which it was tested
    proven: bool = True  # or else it only describes the error, and a better answer may exist
    line: str = ""  # the file:line that an experiment has shown to be at fault
    module: str = ""  # and the submodule


@dataclass(frozen=True)
class Onset:
    """Where in the code a failure begins."""

    facts: list[Fact]
    module: str = ""
    finding: Finding | None = None  # what is wrong there
    nearer: Subject | None = None  # a failure that lies nearer to it than the leading one
    line: str = ""
