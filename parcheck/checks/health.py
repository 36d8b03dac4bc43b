"""Health checks: what makes a passing test blind to common bugs. They run on the root."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks import scope
from parcheck.judge.case import Subject
from parcheck.layouts import Replicate, dtensor
from parcheck.layouts.cuts import Elements
from parcheck.observation import Inputs, Observation
from parcheck.oracle import Oracle
from parcheck.oracle.guards import graph_nodes
from parcheck.watch import recorder

Pieces = list[Callable[[], Tensor]]  # not yet taken, as that may copy them

_SAME_INPUT = (
    "every rank gets the same input, which hides a missing reduction and pieces in the wrong "
    "order. Split random values with input_layouts."
)
_EQUAL_TOKENS = (
    "the ranks have equal token counts, which hides a mean of per-rank means. Mask a different "
    "number of labels in each shard."
)


def of_pass(seen: Observation, oracle: Oracle) -> Iterator[str]:
    if len(seen.grid) == 1:
        return
    yield from _of_any(seen, oracle)
    shards = _shards(seen)
    if _are_alike(shards) or (seen.grid.size(seen.averaged) > 1 and not _is_split(seen.inputs)):
        yield _SAME_INPUT
    outputs = [each for subject, each in seen.results.items() if subject in seen.outputs]
    if all(not out.placements[0].full_shape for out in outputs) and _count_equally(shards, False):
        yield _EQUAL_TOKENS


@dataclass
class TrainingHealth:
    """What a training run has exercised, step by step."""

    parallel: Any
    clip: float | None
    _steps: list[Observation] = field(default_factory=list)  # without their results
    _largest_norm: float = 0.0
    _is_cross_entropy: bool = False

    def watching(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            value = loss(*args)
            if isinstance(value, Tensor) and not self._steps:
                nearest = islice(graph_nodes([value]), 16)
                self._is_cross_entropy = any(node.name().startswith("NllLoss") for node in nearest)
            return value

        return watched

    def note(self, step: Observation) -> None:
        self._steps.append(replace(step, results={}, before={}, after={}))
        if self.clip is not None and self._largest_norm <= self.clip:
            norm = math.hypot(*(float(g.full().float().norm()) for g in step.gradients.values()))
            self._largest_norm = max(self._largest_norm, norm if math.isfinite(norm) else 0.0)

    def warnings(self, oracle: Oracle) -> Iterator[str]:
        if len(self._steps) == 1:
            yield (
                "a single step hides stale weights, wrong optimizer state and gradients that are "
                "not cleared. Give check_training two or more batches."
            )
        if self.clip is not None and self._largest_norm <= self.clip:
            yield (
                f"clipping never fired, so it is not tested: clip={self.clip:g}, but the largest "
                f"gradient norm was {self._largest_norm:.3g}. Lower clip= below that."
            )
        first = self._steps[0]
        if len(first.grid) == 1:
            return
        yield from _of_any(first, oracle)
        shards = [_shards(step) for step in self._steps]
        if all(map(_are_alike, shards)) or (
            not _is_split(first.inputs) and self._is_data_parallel()
        ):
            yield _SAME_INPUT
        elif all(_count_equally(each, self._is_cross_entropy) for each in shards):
            yield _EQUAL_TOKENS

    def _is_data_parallel(self) -> bool:
        """Whether only the batch could give the ranks different work: weights are whole or flat."""
        if isinstance(self.parallel, nn.Module) and any(
            map(dtensor.is_dtensor, self.parallel.parameters())
        ):
            return False
        return all(
            own.held and own.terms == 1 and not own.irregular and all(map(_is_flat, own.cuts))
            for subject, placements in self._steps[0].placements.items()
            for own in placements
            if subject.kind == "weight"
        )


def _is_flat(cut: object) -> bool:
    return isinstance(cut, Elements) and len(cut.piece_shape) == 1


def _of_any(seen: Observation, oracle: Oracle) -> Iterator[str]:
    names = [subject.of for subject in seen.placements if subject.kind == "weight"]
    constant = [name for name in names if _is_neutral(oracle.parameters[name])]
    if constant:
        listed = ", ".join(constant[:3]) + f" and {len(constant) - 3} more" * (len(constant) > 3)
        yield (
            f"zero biases and unit norm weights ({listed}) hide a bias added on every rank and a "
            "weight cut wrongly. Call parcheck.randomize(oracle) before sharding it."
        )
    batched = [tensor for tensor in seen.inputs.tensors.values() if tensor.dim() > 1]
    if batched and len(batched[0]) == 1:
        yield (
            "batch size 1 hides a mix-up of the batch with another dimension, as in a wrong "
            "reshape after a gather. Use a batch of 2 or more."
        )
    if scope.current().worlds == (2,) and recorder.has_sent():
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


def _shards(seen: Observation) -> list[Pieces]:
    """For each input that is cut, its distinct pieces."""
    found: list[Pieces] = []
    for path, full in seen.inputs.tensors.items():
        placements = dict.fromkeys(seen.placements[Subject("input", seen.inputs.name(path))])
        if len(placements) > 1 and all(own.cuts and not own.irregular for own in placements):
            found.append([partial(own.take, full.detach()) for own in placements])
    return found


def _are_alike(shards: list[Pieces]) -> bool:
    return bool(shards) and all(
        first().equal(other()) for first, *others in shards for other in others
    )


def _count_equally(shards: list[Pieces], is_cross_entropy: bool) -> bool:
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
