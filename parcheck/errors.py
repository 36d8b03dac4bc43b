"""What parcheck raises. A wrong result and a wrong call are different errors."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from enum import StrEnum


class Mismatch(AssertionError):
    """The parallel code is wrong. `cause` is a stable name, such as "missing-reduction"."""

    __module__ = "parcheck"

    def __init__(
        self, message: str, cause: str = "unexplained", tensors: Iterable[str] = (), line: str = ""
    ):
        super().__init__(message)
        self.cause = str(cause)
        self.tensors = tuple(tensors)
        """The names of the comparisons that failed, in the order in which they were made."""
        self.line = line
        """The `file:line` that the diagnosis points at, or an empty string."""


class UsageError(Exception):
    """parcheck was called wrongly, or given a file that it cannot use. The message has the fix."""

    __module__ = "parcheck"


class HiddenBugWarning(UserWarning):
    """The test is built in a way that a common bug would survive."""

    __module__ = "parcheck"


class Reason(StrEnum):
    """Why there is no verdict on a script. docs/guides/scripts.md has the way out of each."""

    BAD_OPTION = "bad-option"
    CLOSURE = "closure"
    CONTAINED = "contained"
    FAILS_AT_ONE_RANK = "fails-at-one-rank"
    FIXED_BATCH_SIZE = "fixed-batch-size"
    HIDDEN_MASTERS = "hidden-masters"
    INTERNAL_ERROR = "internal-error"
    NEEDS_GPUS = "needs-gpus"
    NO_DATA = "no-data"
    NO_GRADIENT = "no-gradient"
    NO_MODULE = "no-module"
    NO_PROCESS_GROUP = "no-process-group"
    NO_STEP = "no-step"
    NO_UPDATE = "no-update"
    OTHER_WORLD = "other-world"
    OVERFLOW = "overflow"
    OWN_PROCESSES = "own-processes"
    PIPELINE = "pipeline"
    SCHEDULE_UNCLEAR = "schedule-unclear"
    SHARDED_BY_HAND = "sharded-by-hand"
    SPLIT_SAMPLES = "split-samples"
    TOO_LARGE = "too-large"
    UNJOINABLE_BATCHES = "unjoinable-batches"
    UNPAIRED = "unpaired"
    UNKNOWN_TENSOR = "unknown-tensor"
    UNREPEATABLE = "unrepeatable"


class CannotTell(Exception):
    """There is no verdict on a script. The words say why, and what to do about it."""

    def __init__(self, reason: Reason, words: str, quoting: str = ""):
        if quoting:
            words += "\n\n" + textwrap.indent(quoting, "    ")
        super().__init__(words)
        self.reason = reason

    @classmethod
    def own_processes(cls) -> CannotTell:
        return cls(
            Reason.OWN_PROCESSES,
            "the script starts its processes in a way that parcheck cannot follow. Start them "
            "with one call of torch.multiprocessing.spawn, or read RANK and WORLD_SIZE.",
        )

    @classmethod
    def overflow(cls, scale: float) -> CannotTell:
        return cls(
            Reason.OVERFLOW,
            f"the gradients overflow even at a loss scale of {scale:g}, so a step was skipped. "
            "Run the script in bfloat16 or float32.",
        )
