"""What parcheck raises. A wrong result and a wrong call are different errors."""

from collections.abc import Iterable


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
