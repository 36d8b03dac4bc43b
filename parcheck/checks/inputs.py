"""Full values on their way in, and this rank's shards of them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.transfer import LocalShard
from parcheck.core.observation import Inputs
from parcheck.errors import UsageError
from parcheck.hashing import digest
from parcheck.judge.case import Subject
from parcheck.layouts import dtensor, trees
from parcheck.layouts.shards import seed_for, split_partials
from parcheck.layouts.trees import Layouts, Path
from parcheck.oracle import state
from parcheck.oracle.runs import with_leaves
from parcheck.results import Kind

SAME_INPUTS = (
    "Inputs are full values, the same on every rank, requires_grad too: draw them with "
    "ctx.randn, and let input_layouts give each rank its piece (PerRank() for data of its own)"
)


class LocalInputs:
    def __init__(self, group: Group, values: Any, layouts: Layouts, seed: object):
        # The ranks' pass may change an object, such as a cache, before the oracle gets to see it.
        self._unused, values = values, state.copy_objects(values, lambda t: t.detach().clone())
        self.full = Inputs(values, trees.broadcast(layouts, values, "input_layouts"), {})
        self._group, self.placements = group, {}
        for path, tensor in self.full.tensors.items():
            if dtensor.is_dtensor(tensor):
                raise UsageError(
                    f"{self.full.name(path)} is a DTensor, but inputs are full values: pass its "
                    ".full_tensor(), and wrap the piece with DTensor.from_local in parallel_call="
                )
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                raise UsageError(
                    f"{self.full.name(path)} is sparse, nested or has no values, and parcheck "
                    "cuts only dense tensors. Pass a dense one, and convert it in call="
                )
            placement = self.full.layouts[path].placement(tensor.shape, group.grid, group.me)
            self.placements[path] = placement
            self.full.partials[path] = split_partials(
                tensor, placement, seed_for(seed, "input", path)
            )

    def digests(self) -> dict[str, str]:
        return {
            self.full.name(path): f"{digest(value)}{value.requires_grad}"
            if isinstance(value, Tensor)
            else repr(value)
            for path, value in trees.leaves(self.full.values).items()
            if isinstance(value, Tensor | int | float | str)
        }

    def shards(self) -> tuple[Any, dict[Path, Tensor]]:
        """New copies of this rank's shards, and the leaves that will receive their gradients."""
        partials, values = self.full.partials, self._unused
        if values is None:  # a rerun; the first pass had the user's own objects
            values = state.copy_objects(self.full.values, lambda tensor: tensor.detach().clone())
        self._unused = None
        return with_leaves(values, lambda at, _: partials[at].shard(self.placements[at]))

    def outline(self) -> list[LocalShard]:
        """Where this rank's shards lie, without their values."""
        return [
            LocalShard(
                Subject(Kind.INPUT, self.full.name(at)), None, own, repr(self.full.layouts[at])
            )
            for at, own in self.placements.items()
        ]

    def afterwards(self, used: Any) -> list[LocalShard]:
        """The outline, with the shards that a pass has changed, and with what objects now hold."""
        shards = dict(zip(self.placements, self.outline(), strict=True))
        for path, value in state.contents(used).items():
            tensor = value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))
            if path not in shards:
                subject = Subject(Kind.INPUT, self.full.name(path))
                shards[path] = LocalShard.unplaced(subject, tensor, self._group)
            elif not self.full.tensors[path].requires_grad:
                placement, partials = self.placements[path], self.full.partials[path].partials
                if not state.same_bits(tensor, placement.take(partials[placement.partial])):
                    shards[path].tensor = dtensor.local(tensor).detach()
        return list(shards.values())
