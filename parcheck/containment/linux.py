"""The calls into Linux that Python's `os` lacks."""

from __future__ import annotations

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_SET_NO_NEW_PRIVILEGES = 38


def call(function: str, *arguments: int | str | bytes | ctypes.Array | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""

    def converted(argument: int | str | bytes | ctypes.Array | None) -> object:
        if isinstance(argument, int):
            return ctypes.c_long(argument)
        return os.fsencode(argument) if isinstance(argument, str) else argument

    result: int = getattr(_LIBC, function)(*map(converted, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def forgo_new_privileges() -> None:
    """Keep this process and its children from gaining rights, as by sudo."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
