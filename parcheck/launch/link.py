"""Messages over a socket: how jobs and results travel outside the user's process groups."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from parcheck.launch.messages import Message, pack, unpack


class Link:
    """One end of a connection."""

    def __init__(self, connection: socket.socket):
        self.socket = connection
        self.open = True
        self.descriptors: deque[int] = deque()  # those that came with messages, in order
        self._inbox: deque[Message] = deque()
        self._partial = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """A lost peer is no error here: it shows on reading."""
        data = pack(message) + b"\n"
        with self._sending, suppress(OSError):
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            self.socket.sendall(data[sent:])

    def receive(self) -> Message | None:
        """Wait for the next message; None once the peer is gone."""
        while self.open and not self._inbox:
            self._read(0)
        return self._inbox.popleft() if self._inbox else None

    def drain(self) -> list[Message]:
        """The messages that have arrived."""
        with suppress(BlockingIOError):
            while self.open:
                self._read(socket.MSG_DONTWAIT)
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def close(self) -> None:
        self.open = False
        self.socket.close()

    def _read(self, flags: int) -> None:
        try:
            data, extras, _, _ = self.socket.recvmsg(1 << 16, socket.CMSG_SPACE(64), flags)
        except BlockingIOError:
            raise
        except OSError:
            data, extras = b"", []
        for _, _, payload in extras:
            self.descriptors.extend(memoryview(payload).cast("i"))
        self.open = bool(data)
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._inbox.extend(map(unpack, lines))


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def adopt(descriptor: int) -> Link:
    """The link on a descriptor from another process. Programs that we run do not inherit it."""
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    connection.set_inheritable(False)
    return Link(connection)
