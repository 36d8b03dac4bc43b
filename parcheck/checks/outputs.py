"""The outputs of a check: what the oracle returns, and the gradients sent back through them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.transfer import LocalShard
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.layouts import Layout, trees
from parcheck.layouts.shards import seed_for
from parcheck.layouts.strides import strided_like
from parcheck.layouts.trees import Layouts, Path
from parcheck.oracle.runs import as_tensor
from parcheck.results import Kind
from parcheck.verify.overrides import Overrides

# The containers that the oracle returns, and each tensor's path, shape and dtype.
_Description = tuple[Any, list[tuple[Path, tuple[int, ...], torch.dtype]]]


def subject_at(path: Path) -> Subject:
    return Subject(Kind.OUTPUT, f"output {'.'.join(path)}".strip())


@dataclass
class Output:
    """One tensor that the oracle returns, as every rank knows it."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout

    @property
    def subject(self) -> Subject:
        return subject_at(self.path)


class Outputs:
    def __init__(
        self, group: Group, overrides: Overrides, oracle: Callable[[], Any], layouts: Layouts
    ):
        """Learn the outputs from the root's `oracle`, as a rank may hold only some of them."""
        self._group, self._overrides, self._layouts = group, overrides, layouts
        self.learn(oracle)

    def learn(self, oracle: Callable[[], Any]) -> None:
        outline, tensors = self._group.on_root(lambda: self._describe(oracle()), _Description)
        by_path = trees.broadcast(self._layouts, outline, "output_layouts")
        self.paths = list(by_path)
        self.subjects = {subject_at(path): path for path in self.paths}
        self.compared = [
            Output(path, shape, dtype, by_path[path]) for path, shape, dtype in tensors
        ]

    def _describe(self, returned: object) -> _Description:
        tensors = [
            (path, tuple(tensor.shape), tensor.dtype)
            for path, value in trees.leaves(returned).items()
            if not self._overrides.ignores(subject_at(path))
            and (tensor := as_tensor(value, subject_at(path), "the oracle")) is not None
        ]
        return trees.outline(returned), tensors

    def shards(self, returned: Any) -> list[LocalShard]:
        """This rank's side of each output."""
        leaves, shards = trees.leaves(returned), []
        for out in self.compared:
            value = as_tensor(leaves.get(out.path), out.subject, "the parallel side")
            shards.append(LocalShard.of(out.subject, value, out.layout, out.shape, self._group))
        known = {out.path for out in self.compared}
        extra = [
            subject_at(path).name
            for path, value in leaves.items()
            if value is not None
            and path not in known
            and not self._overrides.ignores(subject_at(path))
        ]
        if extra and (not shards or any(shard.placement.held for shard in shards)):
            names = ", ".join(out.subject.name for out in self.compared) or "nothing to compare"
            raise UsageError(
                f"the parallel side returns {', '.join(extra)}, but the oracle returns {names}. "
                "Make them return the same with call= or parallel_call=, or use ignore="
            )
        return shards

    def grad_outputs(
        self, given: Any, dtypes: Mapping[Path, torch.dtype], seed: object
    ) -> dict[Path, Tensor]:
        """The full gradient for each output: random, unless the user has `given` them."""
        if given is None:
            shapes = {out.path: out.shape for out in self.compared if out.path in dtypes}
            return {at: _draw(shape, dtypes[at], seed, at) for at, shape in shapes.items()}
        values = trees.leaves(given)
        if not values.keys() <= set(self.paths):
            if len(values) != len(self.paths):
                raise UsageError(
                    f"grad_outputs has {len(values)} values for {len(self.paths)} outputs"
                )
            values = dict(zip(self.paths, values.values(), strict=True))
        found = {}
        for out in self.compared:
            if (value := values.get(out.path)) is not None and out.path in dtypes:
                value = torch.as_tensor(value)
                if value.dim() and value.shape != out.shape:
                    raise UsageError(
                        f"grad_outputs takes full values: {out.subject.name} has shape "
                        f"{list(out.shape)}, but its gradient {list(value.shape)}"
                    )
                full = value.detach().to(dtypes[out.path]).expand(out.shape)
                found[out.path] = strided_like(full, value)
        return found


def _draw(shape: tuple[int, ...], dtype: torch.dtype, *seed: object) -> Tensor:
    # A GPU's check can take less time than this, and a test's variants draw the same values.
    draw = _kept_normal if math.prod(shape) in range(1 << 20, (1 << 24) + 1) else _normal
    draws = draw(shape, dtype.is_complex, seed_for("upstream", *seed))
    if draws.numel() == 1:  # far from 0, and from the 1 that a backward pass might assume
        draws = 1.5 + draws.tanh() / 4
    return draws.to(dtype, copy=True)


def _normal(shape: tuple[int, ...], is_complex: bool, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    kind = torch.complex64 if is_complex else torch.float32
    return torch.randn(shape, generator=generator, dtype=kind, device="cpu")


_kept_normal = lru_cache(2)(_normal)
