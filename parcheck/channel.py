"""The ranks' private line to each other.

It is plain TCP between the root and each other member: the user's collectives cannot pair with its
messages, it works whatever backend the user chose, and a message costs far less than gloo's.

A message is anything that msgspec encodes, with dtypes too. Each call takes the message's type as
`kind`, by which the receiver rebuilds it; plain JSON values need none.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from parcheck import wires
from parcheck.errors import UsageError
from parcheck.hashing import bytes_of, digest
from parcheck.hooks import torch_private

T = TypeVar("T")

waiting_for: Callable[[Sequence[int]], AbstractContextManager[Any]] = nullcontext
"""Entered with the ranks that this one is about to block on. The watcher replaces it."""


class _Offer(NamedTuple):
    """What a receiver must know of a tensor before it arrives."""

    shape: tuple[int, ...]
    dtype: torch.dtype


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
                self._wires = wires.connect(store, self.me, self.size)

    def send_tensor(self, tensor: Tensor, to: int) -> None:
        data = bytes_of(tensor).cpu().numpy().data
        with waiting_for([self.ranks[to]]):
            self._wires[to].write(data)

    def receive_tensor(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        with waiting_for([self.ranks[source]]):
            self._wires[source].read_into(bytes_of(tensor).numpy().data)
        return tensor

    def gather(self, message: T, kind: object = Any) -> list[T]:
        """Every member's message on the root; an empty list elsewhere."""
        own = _encode(message)
        if not self.is_root:
            self._send(own, 0)
            return []
        texts = [own, *map(self._receive, range(1, self.size))]
        return [_rebuild(json.loads(text), kind) for text in texts]

    def broadcast(self, message: T, kind: object = Any) -> T:
        """The root's message, everywhere. What the other members pass is not looked at."""
        if self.is_root:
            text = _encode(message)
            for member in range(1, self.size):
                self._send(text, member)
        else:
            text = self._receive(0)
        return _rebuild(json.loads(text), kind)

    def all_gather(self, message: T, kind: Any = Any) -> list[T]:
        """Every member's message, everywhere."""
        return self.broadcast(self.gather(message), list[kind])

    def collect(
        self, message: T, kind: object, known: dict[str, Tensor] | None = None, copy: bool = True
    ) -> list[T]:
        """Gather messages that hold tensors. Equal tensors travel once, and arrive as one object.

        The root's own tensors are cloned if `copy`. `known` has the tensors of an earlier call by
        their digests, which need not travel again, and is left with those of this call.
        """
        own: dict[str, Tensor] = {}
        plain = msgspec.to_builtins(message, enc_hook=partial(_stand_in, own))
        offers = {key: _Offer(tensor.shape, tensor.dtype) for key, tensor in own.items()}
        said = self.gather((plain, offers), tuple[Any, dict[str, _Offer]])
        arrived: dict[str, Tensor] = {}
        senders: dict[str, int] = {}  # by digest, the first member that has the tensor
        for member, (_, theirs) in enumerate(said):
            for key in theirs:
                if known and key in known:
                    arrived[key] = known[key]
                else:
                    senders.setdefault(key, member)
        for key, member in self.broadcast(senders).items():
            if self.is_root and member == 0:
                arrived[key] = own[key].clone() if copy else own[key]
            elif self.is_root:
                arrived[key] = self.receive_tensor(*said[member][1][key], member)
            elif member == self.me:
                self.send_tensor(own[key], 0)
        if known is not None:
            known.clear()
            known.update(arrived)
        return [_rebuild(theirs, kind, arrived) for theirs, _ in said]

    def scatter(self, tensors: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Hand each member its own list of the root's `tensors`."""
        outline = [[_Offer(each.shape, each.dtype) for each in own] for own in tensors]
        outline = self.broadcast(outline, list[list[_Offer]])
        if not self.is_root:
            return [self.receive_tensor(*offer, 0) for offer in outline[self.me]]
        for member in range(1, self.size):
            for tensor in tensors[member]:
                self.send_tensor(tensor, member)
        return list(tensors[0])

    def _send(self, text: bytes, to: int) -> None:
        with waiting_for([self.ranks[to]]):
            self._wires[to].send(text)

    def _receive(self, source: int) -> bytes:
        with waiting_for([self.ranks[source]]):
            return self._wires[source].receive()


def _encode(message: object) -> bytes:
    # Python's json, since msgspec's writers refuse the lone surrogates that a path may hold.
    return json.dumps(msgspec.to_builtins(message, enc_hook=partial(_stand_in, None))).encode()


def _stand_in(tensors: dict[str, Tensor] | None, value: object) -> str:
    """The text that travels for a dtype, or for a tensor, which is put into `tensors`."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Tensor) and tensors is not None:
        key = digest(value)
        tensors.setdefault(key, value)
        return key
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


def _rebuild(plain: object, kind: Any, tensors: dict[str, Tensor] | None = None) -> Any:
    def original(wanted: type, text: str) -> object:
        return getattr(torch, text) if wanted is torch.dtype else (tensors or {})[text]

    return msgspec.convert(plain, kind, dec_hook=original)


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
