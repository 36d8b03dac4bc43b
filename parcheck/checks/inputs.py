"""Full values on their way in, and this rank's pieces of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.transfer import LocalShard, digest
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.layouts import dtensor, trees
from parcheck.layouts.pieces import seed_for, split_terms
from parcheck.layouts.trees import Layouts, Path
from parcheck.observation import Inputs
from parcheck.oracle.runs import with_leaves

SAME_INPUTS = (
    "Inputs are full values, the same on every rank: draw them with ctx.randn, and let "
    "input_layouts give each rank its piece (PerRank() for data of its own)"
)


class LocalInputs:
    def __init__(self, group: Group, values: Any, layouts: Layouts, seed: object):
        self.full = Inputs(values, trees.broadcast(layouts, values, "input_layouts"), {})
        self.placements = {}
        for path, tensor in self.full.tensors.items():
            if dtensor.is_dtensor(tensor):
                raise UsageError(
                    f"{self.full.name(path)} is a DTensor, but inputs are full values: pass its "
                    ".full_tensor(), and wrap the piece with DTensor.from_local in parallel_call="
                )
            placement = self.full.layouts[path].placement(tensor.shape, group.grid, group.me)
            self.placements[path] = placement
            self.full.terms[path] = split_terms(tensor, placement, seed_for(seed, "input", path))

    def digests(self) -> dict[str, str]:
        return {
            self.full.name(path): digest(value) if isinstance(value, Tensor) else repr(value)
            for path, value in trees.leaves(self.full.values).items()
            if isinstance(value, Tensor | int | float | str)
        }

    def pieces(self) -> tuple[Any, dict[Path, Tensor]]:
        """New copies of this rank's pieces, and the leaves that will receive their gradients."""
        terms = self.full.terms
        return with_leaves(self.full.values, lambda at, _: terms[at].piece(self.placements[at]))

    def outline(self) -> list[LocalShard]:
        """Where this rank's pieces lie, without their values."""
        return [
            LocalShard(Subject("input", self.full.name(at)), None, own, repr(self.full.layouts[at]))
            for at, own in self.placements.items()
        ]


def refuse_differing(group: Group, digests: Sequence[Mapping[str, str]], fix: str) -> None:
    """`digests` has each member's. The oracle runs on one rank, so it must be the same on all."""
    for rank, theirs in zip(group.grid.ranks, digests, strict=True):
        for name in {**digests[0], **theirs}:
            if theirs.get(name) != digests[0].get(name):
                raise UsageError(
                    f"{name} differs between rank {group.grid.ranks[0]} and rank {rank}. {fix}"
                )
