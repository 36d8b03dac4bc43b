"""Landlock, by which the kernel refuses a process and its children all writes outside a list."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from parcheck.containment import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _MOVE, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_OR_REMOVE = sum(1 << bit for bit in range(4, 13))


def version() -> int:
    """The version of the kernel's Landlock. Raises OSError if it has none."""
    return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def allow_writes_only(paths: Iterable[str], devices: Iterable[str]) -> None:
    """Allow any change within `paths`, and writes to the files that there are within `devices`."""
    to_files = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    to_folders = to_files | _MAKE_OR_REMOVE | (_MOVE if version() >= 2 else 0)
    rights = dict.fromkeys(devices, to_files)
    rights |= {path: to_folders if os.path.isdir(path) else to_files for path in paths}
    ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", to_folders), 8, 0)
    for path in filter(os.path.exists, rights):
        handle = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights[path], handle)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(handle)
    linux.forgo_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
