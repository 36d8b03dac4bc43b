"""What the comparison of a script has come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from parcheck.launch.failure import Failure
from parcheck.results import Comparison

if TYPE_CHECKING:
    from parcheck.core.outcome import Outcome
    from parcheck.script.causes import Difference


@dataclass
class Findings:
    """What is known so far. It is worth reporting however the comparison ends."""

    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    data: str = ""  # where it was taken from
    steps: int = 0
    dtype: str = ""
    failure: Failure | None = None  # a crash, a hang or a finding of the watcher's
    difference: Difference | None = None

    def add(self, outcomes: Sequence[Outcome]) -> bool:
        """Record one stage's outcomes, and say whether all is well so far."""
        from parcheck.script.causes import Difference  # which loads torch

        self.comparisons += [outcome.record for outcome in outcomes]
        if any(outcome.failed for outcome in outcomes):
            self.difference = Difference.explained(outcomes)
        return self.difference is None
