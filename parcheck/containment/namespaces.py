"""Namespaces of the sandbox's own: for its user, for its mounts and for its network."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from parcheck.containment import linux

_MOUNTS, _HOST_NAME, _USER, _NETWORK = 0x20000, 0x4000000, 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_DROP_FROM_BOUNDS, _AMBIENT, _RAISE = 24, 47, 2
_CAPABILITIES_V3 = 0x20080522
_CHROOT, _PTRACE, _ADMIN = 18, 19, 21


def enter(own_network: bool) -> None:
    """Move this process into new namespaces, in which it may mount. It keeps its ids."""
    process = os.getpid()
    wait, go = os.pipe()
    if (helper := os.fork()) == 0:  # only a process outside may map other ids than its own
        try:
            os.close(go)
            if os.read(wait, 1):
                _map_ids(process)
                os._exit(0)
        finally:
            os._exit(1)
    try:
        linux.call("unshare", _USER | _MOUNTS | (_NETWORK | _HOST_NAME if own_network else 0))
    except OSError as error:  # whose own words, such as "No space left on device", mislead
        raise OSError(f"none may be made, {errno.errorcode[error.errno or 0]}") from None
    os.write(go, b"!")
    os.close(go)
    os.close(wait)
    if os.waitpid(helper, 0)[1]:
        raise OSError("ids cannot be mapped")
    if own_network:
        socket.sethostname("localhost")  # the machine's name leads to an address that is gone
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _map_ids(process: int) -> None:
    """Map every id to itself if we may, as root does, and otherwise our own."""
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        file = Path(f"/proc/{process}/{name}")
        try:
            file.write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            with suppress(FileNotFoundError):
                file.with_name("setgroups").write_text("deny")
            file.write_text(f"{own} {own} 1\n")


def limit_programs() -> None:
    """Let the programs that this process runs change their root, but none of the mounts."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, in two halves
    linux.call("capget", header, sets)
    sets[2] = 1 << _CHROOT
    linux.call("capset", header, sets)
    linux.call("prctl", _AMBIENT, _RAISE, _CHROOT, 0, 0)
    for capability in (_ADMIN, _PTRACE):
        linux.call("prctl", _DROP_FROM_BOUNDS, capability, 0, 0, 0)
