"""Output that may lose its reader, as in `parcheck run | head`."""

import io
from collections.abc import Callable
from typing import Any


def outlive_reader(stream: Any, on_loss: Callable[[], object] = lambda: None) -> None:
    """From now on, drop what is written to `stream` while its pipe is closed, and do not raise.

    The stream is changed in place, as pytest and rich keep references to it. A closed pipe then
    neither fails the test that happens to print nor costs the run its reports and exit code.
    """
    buffer = getattr(stream, "buffer", None)
    file = getattr(buffer, "raw", buffer)  # `python -u` has no buffer in between
    if not isinstance(file, io.FileIO):
        return

    def write(data: Any) -> int | None:
        try:
            return io.FileIO.write(file, data)
        except BrokenPipeError:
            on_loss()
            return len(data)

    vars(file)["write"] = write
