"""Pair the parallel side's buffers with the oracle's, and bring them to the root."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from parcheck.checks.group import Group
from parcheck.checks.parameters import Parameters
from parcheck.checks.transfer import LocalShard, gather
from parcheck.engines import settled_parameters
from parcheck.engines.names import oracle_name, unwrapped
from parcheck.errors import UsageError
from parcheck.judge.case import Sharded, Subject
from parcheck.oracle import state
from parcheck.results import Kind


class Buffers:
    """The model's buffers. All are gathered: only the oracle's run shows which of them matter."""

    def __init__(self, group: Group, weights: Parameters):
        self._group, self.oracle, self.names = group, weights.oracle, weights.names
        self.declared = weights.buffer_layouts
        self._known: dict[str, Tensor] = {}

    def gather(self, parallel: Any) -> dict[Subject, Sharded]:
        """Bring the buffers to the root. Those that have not changed do not travel again."""
        if not self.oracle.buffer_names:
            return {}
        own = self.of(parallel)
        found = gather(self._group, self.shards(own), self._known)
        # What DDP is about to overwrite is no state: the next pass starts from its source's.
        ranks, sources = self._group.grid.ranks, _broadcast_from(parallel)
        said = {name: sources[id(each)] for name, each in own.items() if id(each) in sources}
        for member, theirs in enumerate(self._group.channel.gather(said)):
            for name, source in theirs.items():
                if source in ranks:
                    shards = found[Subject(Kind.BUFFER, name)].shards
                    shards[member] = shards[ranks.index(source)]
        return found

    def load(self, parallel: Any) -> None:
        """Copy the oracle's in: whole, or through a declared layout."""
        own, fulls = self.of(parallel), state.buffers(self.oracle.target, self.oracle.moving)
        for shard in self.shards(own):
            buffer, full = shard.tensor, fulls[shard.subject.of]
            if buffer is not None and full is not None:
                if shard.layout and buffer.shape == shard.placement.shape != full.shape:
                    buffer.copy_(shard.placement.take(full.detach()))
                elif buffer.shape == full.shape:
                    buffer.copy_(full.detach())

    def attributes(self, parallel: Any) -> dict[str, Any]:
        """The parallel side's buffers and plain attributes, under the oracle's names for them."""
        known, found = state.attributes(self.oracle.target), {}
        # An attribute moves with the parameters beside it, and names= need list only those.
        modules = {
            unwrapped(name).rpartition(".")[0]: theirs.rpartition(".")[0]
            for name in (settled_parameters(parallel) if self.names is not None else ())
            if (theirs := oracle_name(name, self.oracle.parameters, self.names))
        }
        for name, value in state.attributes(parallel).items():
            found[self._name_of(name, known, modules)] = value
        return found

    def _name_of(self, name: str, known: Container[str], modules: Mapping[str, str]) -> str:
        prefix, _, key = name.rpartition(".")
        with suppress(Exception):  # a function that was written for the parameters alone
            if (theirs := oracle_name(name, known, self.names)) and theirs in known:
                return theirs
        if prefix in modules:
            return f"{modules[prefix]}.{key}".lstrip(".")
        return oracle_name(name, known, None) or name

    def of(self, parallel: Any) -> dict[str, Tensor]:
        """This rank's side of the oracle's buffers. A Trainer may show them."""
        wanted = set(self.oracle.buffer_names)
        if not wanted:
            return {}
        if isinstance(parallel, nn.Module):
            found = self.attributes(parallel)
        else:
            shown = dict(getattr(parallel, "named_buffers", dict)())
            found = {self._name_of(name, wanted, {}): buffer for name, buffer in shown.items()}
        return {
            name: each for name, each in found.items() if name in wanted and state.is_dense(each)
        }

    def shards(self, own: Mapping[str, Tensor]) -> list[LocalShard]:
        """A declared layout counts where it fits: a glob meant for weights may match a counter."""
        shards, fulls = [], state.buffers(self.oracle.target, self.oracle.moving) if own else {}
        for name in self.oracle.buffer_names:
            subject, buffer, full = Subject(Kind.BUFFER, name), own.get(name), fulls.get(name)
            shard = LocalShard.unplaced(subject, buffer, self._group)
            if name in self.declared and buffer is not None and full is not None:
                with suppress(UsageError):
                    layout = self.declared[name]
                    shard = LocalShard.of(subject, buffer, layout, full.shape, self._group)
            if buffer is None:
                shard.placement = replace(shard.placement, held=False)
            shards.append(shard)
        return shards


def _broadcast_from(parallel: object) -> dict[int, int]:
    """Find the rank from which DDP takes each buffer, by its id, before the next forward pass."""
    modules = parallel.modules() if isinstance(parallel, nn.Module) else ()
    return {
        id(buffer): dist.get_global_rank(module.process_group, 0)
        for module in modules
        if isinstance(module, DistributedDataParallel) and module.will_sync_module_buffers()
        for buffer in module.modules_buffers
    }
