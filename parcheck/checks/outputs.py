"""The outputs of a check: what the oracle returns, and the gradients sent back through them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.checks.exam import Exam
from parcheck.checks.inputs import generator_for
from parcheck.checks.transfer import LocalShard
from parcheck.errors import UsageError
from parcheck.judge.case import Subject, dtype_name
from parcheck.layouts import Layout, trees
from parcheck.layouts.trees import Path


def subject_at(path: Path) -> Subject:
    return Subject("output", f"output {'.'.join(path)}".strip())


def as_tensor(value: Any, path: Path, side: str) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, str):
        return torch.tensor(list(value.encode()), dtype=torch.uint8)
    if isinstance(value, int | float | complex | np.ndarray | np.generic):
        return torch.as_tensor(np.asarray(value))
    raise UsageError(
        f"{side} returns a {type(value).__name__} as its {subject_at(path).name}, which parcheck "
        "cannot look into. Pick the tensors with call=lambda module, *inputs: ..., or leave it "
        f"out with ignore={subject_at(path).name!r}"
    )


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
    def __init__(self, exam: Exam, description: Any, layouts: Any):
        """Every rank builds this from the root's `describe`."""
        outline, tensors = description
        self._exam = exam
        sharded = trees.broadcast(layouts, outline, "output_layouts")
        self.paths = list(sharded)
        self.compared = [
            Output(tuple(path), tuple(shape), getattr(torch, dtype), sharded[tuple(path)])
            for path, shape, dtype in tensors
        ]

    @staticmethod
    def describe(exam: Exam, returned: Any) -> list[Any]:
        tensors = [
            [path, tensor.shape, dtype_name(tensor.dtype)]
            for path, value in trees.leaves(returned).items()
            if not exam.skip(subject_at(path))
            and (tensor := as_tensor(value, path, "the oracle")) is not None
        ]
        return [trees.outline(returned), tensors]

    def held(self, returned: Any) -> list[LocalShard]:
        """This rank's side of each output."""
        leaves, group = trees.leaves(returned), self._exam.group
        tensors = []
        for out in self.compared:
            value = as_tensor(leaves.get(out.path), out.path, "the parallel side")
            tensors.append(LocalShard.of(out.subject, value, out.layout, out.shape, group))
        known = {out.path for out in self.compared}
        extra = [
            subject_at(path).name
            for path, value in leaves.items()
            if value is not None
            and path not in known
            and not self._exam.overrides.ignores(subject_at(path))
        ]
        if extra and any(held.placement.held for held in tensors):
            names = ", ".join(out.subject.name for out in self.compared)
            raise UsageError(
                f"the parallel side returns {', '.join(extra)}, but the oracle returns {names}. "
                "Make them return the same with call= or parallel_call=, or use ignore="
            )
        return tensors

    def upstream(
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
                found[out.path] = value.detach().to(dtypes[out.path]).expand(out.shape)
        return found


def _draw(shape: tuple[int, ...], dtype: torch.dtype, *seed: object) -> Tensor:
    kind = torch.complex64 if dtype.is_complex else torch.float32
    draws = torch.randn(shape, generator=generator_for("upstream", *seed), dtype=kind, device="cpu")
    if draws.numel() == 1:  # far from 0, and from the 1 that a backward pass might assume
        draws = 1.5 + draws.tanh() / 4
    return draws.to(dtype)
