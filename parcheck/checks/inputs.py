"""Full values on their way in: the ranks' pieces of them, and the oracle's view of the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.transfer import digest
from parcheck.errors import UsageError
from parcheck.layouts import dtensor, trees
from parcheck.layouts.pieces import split_terms
from parcheck.layouts.trees import Path
from parcheck.oracle.runs import with_leaves


def seed_for(*words: object) -> int:
    """For a generator of our own: the user's random state is never touched."""
    return xxhash.xxh32_intdigest(repr(words).encode())


def generator_for(*words: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*words))


class Inputs:
    def __init__(self, group: Group, values: Any, layouts: Any, seed: object):
        self.values = values
        self.layouts = trees.broadcast(layouts, values, "input_layouts")
        self.tensors = {at: v for at, v in trees.leaves(values).items() if isinstance(v, Tensor)}
        for path, tensor in self.tensors.items():
            if dtensor.is_dtensor(tensor):
                raise UsageError(
                    f"{self.name(path)} is a DTensor, but inputs are full values: pass its "
                    ".full_tensor(), and wrap the piece with DTensor.from_local in parallel_call="
                )
        self.placements = {
            path: self.layouts[path].placement(tensor.shape, group.grid, group.me)
            for path, tensor in self.tensors.items()
        }
        self._dealt = {
            path: split_terms(tensor, self.placements[path], seed_for(seed, "input", path))
            for path, tensor in self.tensors.items()
        }

    def name(self, path: Path) -> str:
        joined = ".".join(path)
        return joined if isinstance(self.values, Mapping) else f"input {joined}".strip()

    def digests(self) -> dict[str, str]:
        return {
            self.name(path): digest(value) if isinstance(value, Tensor) else repr(value)
            for path, value in trees.leaves(self.values).items()
            if isinstance(value, Tensor | int | float | str)
        }

    def local(self) -> tuple[Any, dict[Path, Tensor]]:
        """This rank's pieces, and the leaves that will receive their gradients."""
        return with_leaves(
            self.values, lambda path, _: self._dealt[path].piece(self.placements[path])
        )

    def exact(self) -> dict[Path, Tensor]:
        """What the inputs that were dealt as terms add up to."""
        return {path: dealt.exact() for path, dealt in self._dealt.items() if dealt.is_split}

    def rounded(self) -> dict[Path, Tensor]:
        return {path: dealt.rounded() for path, dealt in self._dealt.items() if dealt.is_split}


def refuse_differing(group: Group, digests: Sequence[Mapping[str, str]], fix: str) -> None:
    """`digests` has each member's. The oracle runs on one rank, so it must be the same on all."""
    for rank, theirs in zip(group.grid.ranks, digests, strict=True):
        for name in {**digests[0], **theirs}:
            if theirs.get(name) != digests[0].get(name):
                raise UsageError(
                    f"{name} differs between rank {group.grid.ranks[0]} and rank {rank}. {fix}"
                )


SAME_INPUTS = (
    "Inputs are full values, the same on every rank: draw them with ctx.randn, and let "
    "input_layouts give each rank its piece (PerRank() for data of its own)"
)
