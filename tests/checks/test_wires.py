import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from parcheck import wires


def test_only_members_are_connected_and_a_lost_one_is_named(monkeypatch):
    store, plain = dist.HashStore(), socket.create_connection
    store.set("host1", socket.gethostname())
    with ThreadPoolExecutor() as threads:
        accepting = threads.submit(wires.connect, store, 0, 2)
        host, port, secret = store.get("root").decode().split()
        assert host == "127.0.0.1"
        for greeting in (b"", b"x" * len(secret) + (1).to_bytes(8)):
            with plain((host, int(port))) as stranger:
                stranger.sendall(greeting)
        monkeypatch.setattr(socket, "socket", None)  # as under pytest-socket
        member = wires.connect(store, 1, 2)[0]
        root = accepting.result()[1]
        long = bytes(range(256)) * 40_000
        threads.submit(member.send, long)
        assert root.receive() == long
    del member
    with pytest.raises(ConnectionError, match="Connection closed"):
        root.receive()
