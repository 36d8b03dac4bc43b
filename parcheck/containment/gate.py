"""Answers the kernel's questions on a machine that has Landlock but no user namespaces.

Landlock alone does not stop chmod or utime, nor truncation before Linux 6.2. It cannot allow new
files in /dev/shm or a cache and yet keep the old ones, knows no addresses, and tells nobody what it
refused. The gate does all that. It guards against accidents; Landlock is there for what it misses.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import sys
from contextlib import suppress

from parcheck.containment import layers, network, refusals, seccomp
from parcheck.containment.rules import Rules, is_within
from parcheck.containment.seccomp import Effect, Operand, Question

SHARED_MEMORY = os.path.realpath("/dev/shm")
DEVICES = ("/dev", "/proc")

_AT_CWD, _NO_FOLLOW = -100, 0x100
_LONGEST_PATH = 4096
_NAME_SERVER_PORT = 53


class Gate:
    def __init__(self, rules: Rules):
        self._rules = rules
        self._free = [rules.folder, *rules.writable]
        self._added: set[str] = set()  # to shared memory and to caches, by this command

    def serve(self, listener: int) -> None:
        """Answer one question."""
        if question := seccomp.receive(listener):
            try:
                error = self._error_for(question)
            except (OSError, OverflowError):  # a call that cannot be read is not let through
                error = errno.EPERM
            seccomp.answer(listener, question, error)

    def free_shared_memory(self) -> None:
        """Remove what ranks that were killed have left there."""
        for path in self._added:
            if os.path.dirname(path) == SHARED_MEMORY:
                with suppress(OSError):
                    os.unlink(path)
                layers.remove(path)

    def _error_for(self, question: Question) -> int:
        if question.call.address is not None:
            return self._error_for_address(question, question.call.address)
        operands = question.call.operands
        paths = [_path_of(question, operand) for operand in operands]
        if operands[-1].effect is Effect.REPLACES and self._is_made_again(*paths):
            os.unlink(paths[0])
            return seccomp.DONE
        for path, operand in zip(paths, operands, strict=True):
            if error := self._error_for_path(path, operand.effect):
                return error
        return 0

    def _is_made_again(self, draft: str, target: str) -> bool:
        """Whether a new file is to replace an old one in a cache, as a compiler's may. The old
        one then stays: it is either as good, or the user's."""
        is_old = target not in self._added and is_within(target, self._rules.caches)
        is_kept = is_old and not is_within(target, self._free) and os.path.isfile(target)
        return is_kept and draft in self._added and not _is_scratch(target)

    def _error_for_path(self, path: str, effect: Effect) -> int:
        if is_within(path, self._free):
            return 0
        exists = os.path.lexists(path)
        if effect is Effect.CREATES and exists:
            return errno.EEXIST
        if effect in (Effect.ALTERS, Effect.REMOVES) and not exists:
            return 0  # which fails by itself, or is about a file that has no name
        folder, in_cache = os.path.dirname(path), is_within(path, self._rules.caches)
        if not exists and (in_cache or folder == SHARED_MEMORY or folder in self._added):
            self._added.add(path)
        if path in self._added or (in_cache and _is_scratch(path)):
            return 0
        if is_within(path, DEVICES) and not is_within(path, [SHARED_MEMORY]):
            return 0 if effect is Effect.WRITES else errno.EPERM
        if "/__pycache__" not in path:
            refusals.record(self._rules, refusals.Denied.WRITE, path)
        return errno.EROFS

    def _error_for_address(self, question: Question, argument: int) -> int:
        if self._rules.permissions.network:
            return 0
        address = question.memory(argument, min(question.arguments[argument + 1], 128))
        family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4])
        if family == socket.AF_UNIX and address[2:3] != b"\0":
            name = os.fsdecode(address[2:].partition(b"\0")[0])
            path = os.path.realpath(os.path.join(f"/proc/{question.process}/cwd", name))
            is_allowed = is_within(path, [*self._free, *layers.SERVICES])
            return 0 if is_allowed or not os.path.exists(path) else errno.ECONNREFUSED
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        if port == _NAME_SERVER_PORT:  # torch asks for names unbidden, and does without an answer
            return errno.ENETUNREACH
        if network.is_outside(self._rules, host, port):
            refusals.record(self._rules, refusals.Denied.CONNECTION, f"{host}:{port}")
            return errno.ENETUNREACH
        return 0


def _path_of(question: Question, operand: Operand) -> str:
    """The entry that an operand names, by a path that passes through no link."""
    process, arguments = f"/proc/{question.process}", question.arguments
    path = f"{process}/cwd"
    if operand.descriptor is not None:
        descriptor = ctypes.c_int(arguments[operand.descriptor]).value
        path = path if descriptor == _AT_CWD else f"{process}/fd/{descriptor}"
    name = ""
    if operand.path is not None and arguments[operand.path]:
        name = os.fsdecode(question.memory(operand.path, _LONGEST_PATH).partition(b"\0")[0])
        path = os.path.join(path, name)
    for own, meaning in _own_names(process).items():
        if is_within(path, [own]):
            path = meaning + path.removeprefix(own)
    follows = operand.effect in (Effect.WRITES, Effect.ALTERS)
    if question.call.flags is not None and arguments[question.call.flags] & _NO_FOLLOW:
        follows = False
    folder, last = os.path.split(path)
    if operand.effect is Effect.WRITES and folder == f"{process}/fd":
        return path  # such as /dev/stdout, which Landlock judges
    if follows or not name or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), last)


def _own_names(process: str) -> dict[str, str]:
    """The paths that mean another thing to each process."""
    streams = {"/dev/stdout": f"{process}/fd/1", "/dev/stderr": f"{process}/fd/2"}
    return streams | {"/dev/fd": f"{process}/fd", "/proc/self": process}


def _is_scratch(path: str) -> bool:
    """Whether an entry of a cache holds nothing of value: a lock, or a part of a ninja build."""
    if os.path.isdir(path):
        return False
    is_lock = path.endswith("lock") and os.lstat(path).st_size == 0
    return is_lock or os.path.exists(os.path.join(os.path.dirname(path), "build.ninja"))
