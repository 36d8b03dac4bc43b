"""What the kernels assume to be the same on every rank, checked once for each group.

The ranks compare through the group's store, so there is no collective and no rank waits.
"""

from __future__ import annotations

import warnings
import zlib
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from parcheck.kernels.collectives import Group, place

_checked: WeakKeyDictionary[dist.ProcessGroup, set[str]] = WeakKeyDictionary()


def require_equal_lengths(length: int, group: Group) -> None:
    """Refuse pieces of a sequence that differ in length, on which NCCL would hang."""
    if other := _other_value("length", str(length), group):
        raise ValueError(
            f"rank {dist.get_rank()} holds {length} tokens and another rank {other}, but the "
            "pieces of a sequence must have one length: pad it to a multiple of the ranks"
        )


def warn_of_unequal_seeds(group: Group) -> None:
    """Warn, and do not raise: the weights that are about to be drawn may yet be loaded."""
    state = zlib.crc32(bytes(torch.get_rng_state().tolist()))
    if _other_value("seed", str(state), group):
        warnings.warn(
            "the ranks are seeded differently, so their shards are of different models and their "
            "replicated weights differ. Call torch.manual_seed alike before building the model",
            stacklevel=3,
        )


def _other_value(what: str, value: str, group: Group) -> str:
    """Give the value of the first rank to come here, if it is not this one."""
    if torch.compiler.is_compiling() or (world := place(group)[1]) == 1:
        return ""
    group = group or dist.group.WORLD
    assert group is not None
    if what in _checked.setdefault(group, set()):
        return ""
    _checked[group].add(what)
    store, key = group.get_group_store(), f"parcheck/{what}"
    first = store.compare_set(key, "", value).decode()
    if store.add(f"{key}/seen", 1) == world:  # a later group may get the same name
        store.delete_key(key)
        store.delete_key(f"{key}/seen")
    return "" if first == value else first
