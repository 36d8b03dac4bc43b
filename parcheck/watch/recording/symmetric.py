"""The symmetric memory that this rank has mapped: whose buffer an address lies in."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parcheck.hooks import torch_private

_PARAMETERS = {
    "barrier": ["channel"],
    "put_signal": ["dst_rank", "channel"],
    "wait_signal": ["src_rank", "channel"],
}
METHODS = (*_PARAMETERS, "get_buffer")
"""The methods of a handle that show that symmetric memory is in use."""


class SymmetricBuffer(NamedTuple):
    name: str  # the same on all its members
    ranks: tuple[int, ...]
    addresses: tuple[int, ...]  # of each member's memory, as this rank has mapped it
    size: int
    pads: tuple[int, ...]  # of each member's signal pad
    pad_size: int
    tables: dict[
        int, tuple[int, ...]
    ]  # the copies of `addresses` and `pads` on the GPU, by address


class Mapped(NamedTuple):
    """Where an address lies."""

    buffer: SymmetricBuffer
    owner: int
    start: int
    is_pad: bool


_live: dict[tuple[int, tuple[int, ...]], SymmetricBuffer] = {}  # by the id of its storage
_counts = Counter[tuple[int, ...]]()


def register(
    handle: Any, tensor: torch.Tensor, group_name: str | None = None
) -> SymmetricBuffer | None:
    """Note a rendezvous. A storage's first is collective, so all members count alike."""
    ranks = tuple(dist.get_process_group_ranks(torch_private.symmetric_group(tensor, group_name)))
    storage = tensor.untyped_storage()
    if (key := (id(storage), ranks)) in _live or len(ranks) != handle.world_size:
        return None
    _counts[ranks] += 1
    addresses, pads = tuple(handle.buffer_ptrs), tuple(handle.signal_pad_ptrs)
    name = f"{ranks} {_counts[ranks]}"
    size, pad_size = handle.buffer_size, handle.signal_pad_size
    tables = {handle.buffer_ptrs_dev: addresses, handle.signal_pad_ptrs_dev: pads}
    _live[key] = SymmetricBuffer(name, ranks, addresses, size, pads, pad_size, tables)
    weakref.finalize(storage, _live.pop, key).atexit = False
    return _live[key]


def find(address: int) -> Mapped | None:
    for buffer in tuple(_live.values()):
        for owner, start, pad in zip(buffer.ranks, buffer.addresses, buffer.pads, strict=True):
            if 0 <= address - pad < buffer.pad_size:
                return Mapped(buffer, owner, pad, is_pad=True)
            if 0 <= address - start < buffer.size:
                return Mapped(buffer, owner, start, is_pad=False)
    return None


def members(addresses: Iterable[int]) -> tuple[int, ...]:
    """Tell which ranks share the buffer that one of these lies in. If none does, any may."""
    found = next(filter(None, map(find, addresses)), None)
    return found.buffer.ranks if found else tuple(range(dist.get_world_size()))


def table_at(address: int) -> tuple[int, ...]:
    return next((b.tables[address] for b in tuple(_live.values()) if address in b.tables), ())


def signal(
    method: str, handle: Any, *args: Any, **kwargs: Any
) -> tuple[str, Sequence[int], Sequence[int]] | None:
    """Name a handle's call as its peers do, with the ranks that it signals and waits for."""
    if method not in _PARAMETERS:
        return None
    ranks = members([handle.buffer_ptrs[handle.rank - 1]])  # its own may be in several groups
    given = dict(zip(_PARAMETERS[method], args, strict=False)) | kwargs
    name, me = f"{ranks} channel {given.get('channel', 0)}", dist.get_rank()
    if method == "barrier":
        return name, ranks, ranks
    peer = ranks[given[_PARAMETERS[method][0]]]
    if method == "put_signal":
        return f"{name} {me} {peer}", [peer], []
    return f"{name} {peer} {me}", [], [peer]
