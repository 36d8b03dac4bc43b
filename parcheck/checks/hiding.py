"""What makes a test blind to common bugs, and the cure for constant parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from parcheck.checks.exam import Exam
from parcheck.checks.inputs import Inputs, generator_for
from parcheck.checks.investigation.reruns import graph_nodes
from parcheck.checks.names import unwrapped
from parcheck.checks.parameters import Parameters
from parcheck.checks.steps import Step
from parcheck.checks.trial import Trial
from parcheck.errors import UsageError
from parcheck.layouts import Flat, Grid, Replicate, Select, dtensor
from parcheck.watch import recorder

M = TypeVar("M", bound=nn.Module)


def randomize(module: M) -> M:
    """Redraw, in place, the parameters that start constant: zero biases and unit norm weights.

    Those hide a bias added twice or a weight cut wrongly. The new values lie around the old one
    and depend on the parameter's name alone, so they are the same on every rank and device.
    """
    for name, weight in module.named_parameters():
        if dtensor.is_dtensor(weight):
            raise UsageError(f"{name} is already sharded: call randomize before parallelising")
        values = weight.detach()
        if values.is_floating_point() and values.numel() and values.min() == values.max():
            generator = generator_for("randomize", unwrapped(name))
            draws = torch.randn(
                values.shape, generator=generator, device="cpu", dtype=torch.float64
            )
            fan_in = values[0].numel() if values.dim() > 1 else 1
            values.copy_(values.cpu().double() + draws * min(0.25, fan_in**-0.5))
    return module


# The rest runs on the root, after a check has passed. Each yields the words of a warning.

_SAME_INPUT = (
    "every rank gets the same input, which hides a missing reduction and pieces in the wrong "
    "order. Split random values with input_layouts."
)
_EQUAL_TOKENS = (
    "the ranks have equal token counts, which hides a mean of per-rank means. Mask a different "
    "number of labels in each shard."
)


def in_check(trial: Trial, averaged: Sequence[str]) -> Iterator[str]:
    grid, inputs = trial.exam.group.grid, trial.inputs
    if len(grid) == 1:
        return
    yield from _in_any(trial.exam, trial.parameters, inputs)
    shards = _shards(inputs, grid)
    if _are_alike(shards) or (grid.size(averaged) > 1 and not _is_split(inputs)):
        yield _SAME_INPUT
    if all(not out.shape for out in trial.outputs.compared) and _count_equally(shards, False):
        yield _EQUAL_TOKENS


@dataclass
class Habits:
    """What a training run has exercised, step by step."""

    exam: Exam
    parallel: Any
    weights: Parameters
    clip: float | None
    _batches: list[Inputs] = field(default_factory=list)
    _largest_norm: float = 0.0
    _is_cross_entropy: bool = False

    def watching(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            value = loss(*args)
            if isinstance(value, Tensor) and not self._batches:
                nearest = islice(graph_nodes([value]), 16)
                self._is_cross_entropy = any(node.name().startswith("NllLoss") for node in nearest)
            return value

        return watched

    def note(self, step: Step) -> None:
        self._batches.append(step.batch)
        if self.clip is not None and self._largest_norm <= self.clip:
            whole = [sharded.full() for sharded in step.gradients if not sharded.misfit()]
            norm = math.hypot(*(float(each.float().norm()) for each in whole))
            self._largest_norm = max(self._largest_norm, norm if math.isfinite(norm) else 0.0)

    def doubts(self) -> Iterator[str]:
        if len(self._batches) == 1:
            yield (
                "a single step hides stale weights, wrong optimizer state and gradients that are "
                "not cleared. Give check_training two or more batches."
            )
        if self.clip is not None and self._largest_norm <= self.clip:
            yield (
                f"clipping never fired, so it is not tested: clip={self.clip:g}, but the largest "
                f"gradient norm was {self._largest_norm:.3g}. Lower clip= below that."
            )
        grid, first = self.exam.group.grid, self._batches[0]
        if len(grid) == 1:
            return
        yield from _in_any(self.exam, self.weights, first)
        shards = [_shards(batch, grid) for batch in self._batches]
        if all(map(_are_alike, shards)) or (not _is_split(first) and self._is_data_parallel()):
            yield _SAME_INPUT
        elif all(_count_equally(each, self._is_cross_entropy) for each in shards):
            yield _EQUAL_TOKENS

    def _is_data_parallel(self) -> bool:
        """Whether only the batch could give the ranks different work."""
        steps = [step for layout in self.weights.layouts.values() for step in layout.steps]
        is_module = isinstance(self.parallel, nn.Module)
        placed = is_module and any(map(dtensor.is_dtensor, self.parallel.parameters()))
        return not placed and all(isinstance(step, Replicate | Flat) for step in steps)


def _in_any(exam: Exam, weights: Parameters, inputs: Inputs) -> Iterator[str]:
    constant = [name for name in weights.layouts if _is_neutral(weights.oracle[name])]
    if constant:
        listed = ", ".join(constant[:3]) + f" and {len(constant) - 3} more" * (len(constant) > 3)
        yield (
            f"zero biases and unit norm weights ({listed}) hide a bias added on every rank and a "
            "weight cut wrongly. Call parcheck.randomize(oracle) before sharding it."
        )
    batched = [tensor for tensor in inputs.tensors.values() if tensor.dim() > 1]
    if batched and len(batched[0]) == 1:
        yield (
            "batch size 1 hides a mix-up of the batch with another dimension, as in a wrong "
            "reshape after a gather. Use a batch of 2 or more."
        )
    if exam.scope.worlds == (2,) and recorder.has_sent():
        yield (
            "at world 2 alone the next rank is also the previous one, which hides a ring that "
            "turns the wrong way. Add a world of 3 or more."
        )


def _is_neutral(weight: Tensor) -> bool:
    values = weight.detach()
    if not values.numel() or not values.is_floating_point():
        return False
    first = values[(0,) * values.dim()].item()
    return first in (0, 1) and bool((values == first).all())


def _is_split(inputs: Inputs) -> bool:
    steps = (step for path in inputs.tensors for step in inputs.layouts[path].steps)
    return not all(isinstance(step, Replicate) for step in steps)


def _shards(inputs: Inputs, grid: Grid) -> list[list[Callable[[], Tensor]]]:
    """For each input that is cut, its distinct pieces, not yet taken: that may copy them."""
    found: list[list[Callable[[], Tensor]]] = []
    for path, placement in inputs.placements.items():
        layout, full = inputs.layouts[path], inputs.tensors[path].detach()
        if placement.cuts and not any(isinstance(step, Select) for step in layout.steps):
            placements = dict.fromkeys(
                layout.placement(full.shape, grid, m) for m in range(len(grid))
            )
            found.append([partial(each.take, full) for each in placements])
    return [pieces for pieces in found if len(pieces) > 1]


def _are_alike(shards: list[list[Callable[[], Tensor]]]) -> bool:
    return bool(shards) and all(
        first().equal(other()) for first, *others in shards for other in others
    )


def _count_equally(shards: list[list[Callable[[], Tensor]]], is_cross_entropy: bool) -> bool:
    """Whether there are labels or a mask, and every shard has as many tokens that count."""
    has_tokens = False
    for takers in shards:
        if takers[0]().is_floating_point() and not is_cross_entropy:
            continue
        pieces = [take() for take in takers]
        whole = torch.cat([piece.flatten() for piece in pieces])
        counts: set[Any]
        if bool(((whole == 0) | (whole == 1)).all()):
            counts = {int(piece.count_nonzero()) for piece in pieces}
            has_tokens |= whole.dtype == torch.bool and pieces[0].dim() > 1
        elif whole.is_floating_point() or whole.is_complex():
            continue
        elif bool((whole < 0).any()):
            counts, has_tokens = {int((piece >= 0).sum()) for piece in pieces}, True
        else:  # padding may be any id, which then ends a row several times over
            counts = {(piece.numel(), _padding(piece)) for piece in pieces}
            has_tokens |= is_cross_entropy and pieces[0].dim() > 1
        if len(counts) > 1:
            return False
    return has_tokens


def _padding(ids: Tensor) -> int:
    if not ids.numel() or not ids.dim():
        return 0
    repeats = (ids == ids[..., -1:]).flip(-1).cumprod(-1).sum(-1)
    return int(repeats[repeats > 2].sum())
