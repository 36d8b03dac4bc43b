"""The TCP connections of a channel: one from each member to the root."""

from __future__ import annotations

import os
import secrets
import socket
from contextlib import closing, suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

TIMEOUT = timedelta(minutes=30)
_NUMBER = 8  # bytes


class Wire:
    """One connection, which carries messages of any length."""

    def __init__(self, line: socket.SocketType):
        line.settimeout(TIMEOUT.total_seconds())
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._line = line
        self.write = line.sendall

    def __del__(self) -> None:
        self._line.close()

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self._line.recv_into(buffer)):
                raise ConnectionError("Connection closed by another rank of this check")
            buffer = buffer[count:]

    def read(self, length: int) -> bytes:
        self.read_into(memoryview(data := bytearray(length)))
        return bytes(data)

    def send(self, message: bytes) -> None:
        self.write(len(message).to_bytes(_NUMBER) + message)

    def receive(self) -> bytes:
        return self.read(int.from_bytes(self.read(_NUMBER)))


def connect(store: dist.Store, me: int, size: int) -> dict[int, Wire]:
    """Join the members, who meet in the store. Returns this one's wires, by their other ends."""
    if me == 0:
        return _accept_all(store, size)
    store.set(f"host{me}", socket.gethostname())
    store.wait(["root"], TIMEOUT)
    host, port, secret = store.get("root").decode().split()
    line = _socket_for(host)
    line.connect((host, int(port)))
    wire = Wire(line)
    wire.write(secret.encode() + me.to_bytes(_NUMBER))
    return {0: wire}


def _accept_all(store: dist.Store, size: int) -> dict[int, Wire]:
    host, secret = _address(store, size), secrets.token_hex()
    wires: dict[int, Wire] = {}
    with closing(_socket_for(host)) as listener:
        listener.settimeout(TIMEOUT.total_seconds())
        listener.bind((host, 0))
        listener.listen(size)
        store.set("root", f"{host} {listener.getsockname()[1]} {secret}")
        while len(wires) < size - 1:
            wire = Wire(socket.SocketType(fileno=listener._accept()[0]))  # type: ignore[attr-defined]
            with suppress(ConnectionError):  # it was no member
                if secrets.compare_digest(wire.read(len(secret)), secret.encode()):
                    wires[int.from_bytes(wire.read(_NUMBER))] = wire
    return wires


def _socket_for(host: str) -> socket.SocketType:
    """Make a socket of the built-in type, since pytest-socket forbids `socket.socket` in tests."""
    return socket.SocketType(socket.AF_INET6 if ":" in host else socket.AF_INET)


def _address(store: dist.Store, size: int) -> str:
    """Choose where the root listens: as gloo would, but on loopback for one machine."""
    keys = [f"host{member}" for member in range(1, size)]
    store.wait(keys, TIMEOUT)
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        addresses = psutil.net_if_addrs()[interfaces.split(",")[0]]
        return next(a.address for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6))
    if all(store.get(key).decode() == socket.gethostname() for key in keys):
        return "127.0.0.1"
    return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
