"""What lies outside a run: other machines, and the servers on this one that it did not start."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

from parcheck.containment.rules import Rules

_LISTENING = "0A"


def listeners() -> list[tuple[int, int]]:
    """The port and inode of each TCP socket that listens."""
    found = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
            found += [(int(r[1][-4:], 16), int(r[9])) for r in rows if r[3] == _LISTENING]
    return found


def is_outside(rules: Rules, host: str, port: int) -> bool:
    """Whether a connection would leave the run. A proxy or a tunnel on loopback is a way out."""
    if not is_this_machine(host):
        return True
    if all(port != taken for taken, _ in rules.listeners):
        return False
    now = [listener for listener in listeners() if listener[0] == port]
    return not now or any(listener in rules.listeners for listener in now)


def is_this_machine(host: str) -> bool:
    """Whether a name or an address is this machine's own. No name server is asked."""
    if host in ("", "localhost", socket.gethostname()):
        return True
    if not is_address(host):
        return False
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified or address.is_multicast:
        return not address.is_multicast
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((str(address), 0))
        return True
    return False


def is_address(host: str) -> bool:
    """Whether it needs no name server."""
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
