"""What a hypothesis answers: a cause, and the facts that it has established."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from parcheck.diagnose.claims import Fact
from parcheck.judge.case import Subject


class Cause(StrEnum):
    """Stable names for wrong numbers. Users and the reports get them as plain strings."""

    ACCUMULATION = "accumulation"
    CLIPPING = "clipping"
    CONSTANT_OFFSET = "constant-offset"
    DISCRETE_FLIP = "discrete-flip"
    FROZEN_PARAMETER = "frozen-parameter"
    IDENTICAL_SHARDS = "identical-shards"
    LOCAL_STATISTIC = "local-statistic"
    MISSING_REDUCTION = "missing-reduction"
    MISSING_TENSOR = "missing-tensor"
    NON_FINITE = "non-finite"
    PERMUTED = "permuted"
    PRECISION = "precision"
    REPLICAS_DIFFER = "replicas-differ"
    SCALED = "scaled"
    SOME_RANKS = "some-ranks"
    SOME_ROWS = "some-rows"
    STALE_STATE = "stale-state"
    TIED_WEIGHTS = "tied-weights"
    UNEXPLAINED = "unexplained"
    UNTIED_WEIGHTS = "untied-weights"
    WRONG_BACKWARD = "wrong-backward"
    WRONG_BUFFER = "wrong-buffer"
    WRONG_CHOICE = "wrong-choice"
    WRONG_DRAW = "wrong-draw"
    WRONG_DTYPE = "wrong-dtype"
    WRONG_SHAPE = "wrong-shape"
    WRONG_UPDATE = "wrong-update"


@dataclass(frozen=True)
class Finding:
    cause: Cause
    facts: list[Fact]
    covers: Collection[Subject] = ()  # the other wrong tensors on which it was tested
    proven: bool = True  # or else it only describes the error, and a better answer may exist
    line: str = ""  # the file:line that an experiment has shown to be at fault


@dataclass(frozen=True)
class Onset:
    """Where in the code a failure begins."""

    facts: list[Fact]
    module: str = ""
    finding: Finding | None = None  # what is wrong there
    nearer: Subject | None = None  # a failure that lies nearer to it than the leading one
    line: str = ""
