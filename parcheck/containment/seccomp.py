"""Has the kernel ask another process before each system call that changes a file or connects."""

from __future__ import annotations

import ctypes
import fcntl
import os
import platform
import struct
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from parcheck.containment import linux

DONE = -1  # as an answer: the call is not made, and seems to succeed


class Effect(Enum):
    """What a call does to the entry that a path names."""

    WRITES = auto()  # creates it or changes it, through a link too
    ALTERS = auto()  # changes it if it is there, through a link too
    CREATES = auto()
    REMOVES = auto()  # or moves it, or changes a link itself
    REPLACES = auto()


class Operand(NamedTuple):
    """Which of a call's arguments name an entry: the descriptor it starts from, and the path."""

    effect: Effect
    descriptor: int | None
    path: int | None


class SystemCall(NamedTuple):
    x86_64: int
    aarch64: int | None
    operands: tuple[Operand, ...] = ()
    address: int | None = None  # the argument that is a socket's address; the next is its length
    only_if: tuple[int, int] | None = None  # an argument, and bits of which it must have one
    flags: int | None = None  # the argument that may say not to follow a link


_FOR_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WRITES, _ALTERS, _CREATES, _REMOVES, _REPLACES = Effect


def _path(effect: Effect, argument: int = 0) -> tuple[Operand]:
    return (Operand(effect, None, argument),)


def _at(effect: Effect, argument: int = 0) -> tuple[Operand]:
    return (Operand(effect, argument, argument + 1),)


_OPEN_FILE = (Operand(_ALTERS, 0, None),)
_CALLS = {
    "open": SystemCall(2, None, _path(_WRITES), only_if=(1, _FOR_WRITING)),
    "openat": SystemCall(257, 56, _at(_WRITES), only_if=(2, _FOR_WRITING)),
    "creat": SystemCall(85, None, _path(_WRITES)),
    "truncate": SystemCall(76, 45, _path(_ALTERS)),
    "mkdir": SystemCall(83, None, _path(_CREATES)),
    "mkdirat": SystemCall(258, 34, _at(_CREATES)),
    "mknodat": SystemCall(259, 33, _at(_CREATES)),
    "symlink": SystemCall(88, None, _path(_CREATES, 1)),
    "symlinkat": SystemCall(266, 36, _at(_CREATES, 1)),
    "link": SystemCall(86, None, _path(_REMOVES) + _path(_CREATES, 1)),
    "linkat": SystemCall(265, 37, _at(_REMOVES) + _at(_CREATES, 2)),
    "rename": SystemCall(82, None, _path(_REMOVES) + _path(_REPLACES, 1)),
    "renameat": SystemCall(264, 38, _at(_REMOVES) + _at(_REPLACES, 2)),
    "renameat2": SystemCall(316, 276, _at(_REMOVES) + _at(_REPLACES, 2)),
    "unlink": SystemCall(87, None, _path(_REMOVES)),
    "unlinkat": SystemCall(263, 35, _at(_REMOVES)),
    "rmdir": SystemCall(84, None, _path(_REMOVES)),
    "chmod": SystemCall(90, None, _path(_ALTERS)),
    "fchmod": SystemCall(91, 52, _OPEN_FILE),
    "fchmodat": SystemCall(268, 53, _at(_ALTERS)),
    "fchmodat2": SystemCall(452, 452, _at(_ALTERS), flags=3),
    "chown": SystemCall(92, None, _path(_ALTERS)),
    "fchown": SystemCall(93, 55, _OPEN_FILE),
    "lchown": SystemCall(94, None, _path(_REMOVES)),
    "fchownat": SystemCall(260, 54, _at(_ALTERS), flags=4),
    "utime": SystemCall(132, None, _path(_ALTERS)),
    "utimes": SystemCall(235, None, _path(_ALTERS)),
    "futimesat": SystemCall(261, None, _at(_ALTERS)),
    "utimensat": SystemCall(280, 88, _at(_ALTERS), flags=3),
    "setxattr": SystemCall(188, 5, _path(_ALTERS)),
    "lsetxattr": SystemCall(189, 6, _path(_REMOVES)),
    "fsetxattr": SystemCall(190, 7, _OPEN_FILE),
    "removexattr": SystemCall(197, 14, _path(_ALTERS)),
    "lremovexattr": SystemCall(198, 15, _path(_REMOVES)),
    "fremovexattr": SystemCall(199, 16, _OPEN_FILE),
    "connect": SystemCall(42, 203, address=1),
    "sendto": SystemCall(44, 206, address=4, only_if=(5, 0xFFFFFFFF)),
}
_BY_NUMBER = {getattr(call, platform.machine(), None): call for call in _CALLS.values()}
_SECCOMP = {"x86_64": 317, "aarch64": 277}

_SET_FILTER, _WITH_LISTENER = 1, 8
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _GO_AHEAD = 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("QIIiIQ6Q")


class Question(NamedTuple):
    """A call that waits for its answer."""

    id: int
    process: int
    call: SystemCall
    arguments: list[int]

    def memory(self, argument: int, size: int) -> bytes:
        """What an argument points to. It is cut short where the process's memory ends."""
        with open(f"/proc/{self.process}/mem", "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, self.arguments[argument])


def start_asking() -> int:
    """Hold up this process's calls and its children's. Returns where the questions arrive."""
    if platform.machine() not in _SECCOMP:
        raise OSError(f"parcheck does not know the system calls of {platform.machine()}")
    program = [(_LOAD, 0, 0, 0)]
    for number, call in _BY_NUMBER.items():
        body = [(_RETURN, 0, 0, _ASK)]
        if call.only_if:
            argument, bits = call.only_if
            test = [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY_BIT, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        if number is not None:
            program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.forgo_new_privileges()
    return linux.call("syscall", _SECCOMP[platform.machine()], _SET_FILTER, _WITH_LISTENER, header)


def receive(listener: int) -> Question | None:
    """The next question, or None if the process that asked it is gone."""
    try:
        data = fcntl.ioctl(listener, _RECEIVE, bytes(_QUESTION.size))
    except OSError:
        return None
    identity, process, _, number, _, _, *arguments = _QUESTION.unpack(data)
    return Question(identity, process, _BY_NUMBER[number], arguments)


def answer(listener: int, question: Question, error: int) -> None:
    """Make the call fail with this errno, or with 0 let it go ahead, or with DONE skip it."""
    flags = 0 if error else _GO_AHEAD
    with suppress(OSError):
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", question.id, 0, -max(error, 0), flags))
