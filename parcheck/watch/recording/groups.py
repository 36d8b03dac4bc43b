"""What the watcher knows of each process group: its members, backends and NCCL communicators."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist

from parcheck.hooks import torch_private
from parcheck.watch.log import Call


@dataclass
class StandIns:
    """Which gloo groups stand in for NCCL's: on a CPU, all but those for which gloo was named."""

    communicator: str = ""  # that of an unbatched send, as in `Call`; empty if none stands in
    named_gloo: WeakSet[dist.ProcessGroup] = field(default_factory=WeakSet)

    def imitate(self, nccl: bool, *, eager: bool) -> None:
        communicator = "" if not nccl else "group" if eager else "pair"
        if communicator != self.communicator:
            self.communicator = communicator
            _groups.clear()

    def note_backend(self, group: Any, backend: str) -> None:
        if isinstance(group, dist.ProcessGroup) and "nccl" not in backend:
            self.named_gloo.add(group)


stand_ins = StandIns()


class WatchedGroup(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    label: str
    me: int  # this rank's place in it
    identity: tuple[int, int]
    backends: dict[str, str]  # by device type
    # By device type, the communicator of an unbatched send, as in `Call`.
    communicators: dict[str, str]
    described: dict[Any, Call]


_groups: WeakKeyDictionary[dist.ProcessGroup, WatchedGroup] = WeakKeyDictionary()


def identity() -> tuple[int, int]:
    """This rank, and the size of the world."""
    return dist.get_rank(), dist.get_world_size()


def of(boxed: Any) -> WatchedGroup | None:
    group = torch_private.unbox_group(boxed)
    known = _groups.get(group)
    if known is None:
        ranks = torch_private.global_ranks(group)
        if ranks is None:
            return None
        pairs = [pair.split(":") for pair in dist.get_backend_config(group).split(",")]
        label = "world" if group is dist.group.WORLD else group.group_desc.removeprefix("mesh_")
        label = "" if label == "undefined" else label
        backends = {device: "nccl" if "nccl" in name else name for device, name in pairs}
        communicators = {device: _communicator(group, device, n) for device, n in backends.items()}
        name, me = group.group_name, group.rank()
        known = _groups[group] = WatchedGroup(
            name, ranks, label, me, identity(), backends, communicators, {}
        )
    return known


def _communicator(group: dist.ProcessGroup, device: str, backend: str) -> str:
    """A lazy group makes a communicator for each pair of ranks. An eager one uses its own."""
    if backend == "nccl" and torch_private.is_classic_nccl(group):
        return "pair" if group.bound_device_id is None else "group"
    is_stand_in = (device, backend) == ("cpu", "gloo") and group not in stand_ins.named_gloo
    return stand_ins.communicator if is_stand_in else ""
