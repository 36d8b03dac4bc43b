"""The ranks' private line to each other.

It is a gloo backend that torch.distributed has never heard of: it takes no group name, the user's
collectives cannot pair with its messages, and it works whatever backend the user chose.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parcheck.errors import UsageError
from parcheck.hooks import torch_private

TIMEOUT = timedelta(minutes=30)
_FRAME = 1024  # bytes: a message that fits takes one transfer, a longer one two

waiting_for: Callable[[Sequence[int]], AbstractContextManager[Any]] = nullcontext
"""Entered with the ranks that this one is about to block on. The watcher replaces it."""


class Channel:
    """Messages among some ranks, which it numbers from 0. Member 0 is the root."""

    def __init__(self, ranks: tuple[int, ...]):
        self.ranks = ranks
        self.size = len(ranks)
        self.me = ranks.index(dist.get_rank())
        self.is_root = self.me == 0
        if self.size > 1:
            prefix = "parcheck/" + ",".join(map(str, ranks))
            store = dist.PrefixStore(prefix, torch_private.default_store())
            with waiting_for([rank for rank in ranks if rank != ranks[self.me]]):
                where = self._listen_on(store)
                self._gloo = torch_private.gloo(store, self.me, self.size, TIMEOUT, **where)

    def _listen_on(self, store: dist.Store) -> dict[str, str]:
        store.set(f"host{self.me}", socket.gethostname())
        keys = [f"host{member}" for member in range(self.size)]
        store.wait(keys, TIMEOUT)
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            return {"interface": interfaces.split(",")[0]}
        one_machine = len({store.get(key) for key in keys}) == 1
        return {"hostname": "127.0.0.1"} if one_machine else {}

    def send_tensor(self, tensor: torch.Tensor, to: int) -> None:
        if tensor.numel():
            self._wait(self._gloo.send([bytes_of(tensor).cpu()], to, 0), to)

    def receive_tensor(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> torch.Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if tensor.numel():
            self._wait(self._gloo.recv([bytes_of(tensor)], source, 0), source)
        return tensor

    def send(self, message: Any, to: int) -> None:
        text = json.dumps(message).encode()
        data = bytearray((len(text).to_bytes(8) + text).ljust(_FRAME))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        self.send_tensor(whole[:_FRAME], to)
        self.send_tensor(whole[_FRAME:], to)

    def receive(self, source: int) -> Any:
        data = self.receive_tensor([_FRAME], torch.uint8, source).numpy().tobytes()
        end = 8 + int.from_bytes(data[:8])
        if end > _FRAME:
            data += self.receive_tensor([end - _FRAME], torch.uint8, source).numpy().tobytes()
        return json.loads(data[8:end])

    def gather(self, message: Any) -> list[Any]:
        """Every member's message on the root; an empty list elsewhere."""
        if not self.is_root:
            self.send(message, 0)
            return []
        own = json.loads(json.dumps(message))  # so that it compares equal to a received twin
        return [own, *(self.receive(member) for member in range(1, self.size))]

    def broadcast(self, message: Any = None) -> Any:
        """The root's message, everywhere."""
        if not self.is_root:
            return self.receive(0)
        for member in range(1, self.size):
            self.send(message, member)
        return json.loads(json.dumps(message))

    def all_gather(self, message: Any) -> list[Any]:
        return list(self.broadcast(self.gather(message)))

    def _wait(self, work: Any, peer: int) -> None:
        with waiting_for([self.ranks[peer]]):
            work.wait(TIMEOUT)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view if the tensor is contiguous. gloo knows few dtypes, but it knows this one."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)  # one element keeps any stride


_open: dict[tuple[int, ...], Channel] = {}
_opened_under: list[Any] = [None]


def require_process_group() -> None:
    if not dist.is_initialized():
        raise UsageError(
            "there is no process group: mark the test with @dist_test, "
            "or call torch.distributed.init_process_group first"
        )


def among(ranks: Sequence[int]) -> Channel:
    """The channel of these global ranks. All of them, and only they, must ask for it."""
    if _opened_under[0] is not dist.group.WORLD:
        _open.clear()
        _opened_under[0] = dist.group.WORLD
    key = tuple(ranks)
    if key not in _open:
        _open[key] = Channel(key)
    return _open[key]
