"""Health checks: what makes a passing test blind to common bugs. They run on the root."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks import scope
from parcheck.checks.group import Group
from parcheck.checks.outputs import Outputs
from parcheck.checks.parameters import Parameters
from parcheck.checks.passes import Pass
from parcheck.core.observation import Inputs, Observation, by_name
from parcheck.core.outcome import Outcome
from parcheck.hashing import digest
from parcheck.judge.case import Subject, coarsest, dtype_name
from parcheck.layouts import Grid, Layout, Replicate, dtensor, trees
from parcheck.layouts.cuts import Elements
from parcheck.layouts.shards import is_inexact
from parcheck.oracle import Oracle
from parcheck.results import Kind
from parcheck.watch import recorder

LazyShards = list[Callable[[], Tensor]]  # not yet taken, as that may copy them

_SAME_INPUT = (
    "every rank gets the same input, which hides a missing reduction and pieces in the wrong "
    "order. Split random values with input_layouts."
)
_FLAT_SCORES = 0.15  # a spread at which a scale that is 10% off moves a weight by 2 roundings
_EQUAL_TOKENS = (
    "the ranks have equal token counts, which hides a mean of per-rank means. Mask a different "
    "number of labels in each shard."
)


def of_pass(
    run: Pass, outputs: Outputs, seen: Observation, outcomes: Sequence[Outcome]
) -> Iterator[str]:
    oracle, returned = run.parameters.oracle, trees.leaves(run.returned)
    yield from _of_dtypes(outputs, seen)
    declared = {out.subject.name: (returned.get(out.path), out.layout) for out in outputs.compared}
    yield from of_dtensors(seen.grid, declared | _weights(run.parameters, run.parallel))
    yield from _of_idle(outcomes, oracle)
    if len(seen.grid) == 1:
        return
    yield from _of_any(seen, oracle)
    shards = _shards(seen)
    if _are_alike(shards) or (seen.grid.size(seen.averaged) > 1 and not _is_split(seen.inputs)):
        yield _SAME_INPUT
    results = [each for subject, each in seen.results.items() if subject in seen.outputs]
    if all(not out.placements[0].full_shape for out in results) and _count_equally(shards):
        yield _EQUAL_TOKENS


def _of_dtypes(outputs: Outputs, seen: Observation) -> Iterator[str]:
    for out in outputs.compared:
        ours, theirs = seen.results[out.subject].dtype, out.dtype
        if ours is None or ours == theirs or not coarsest(ours):
            continue
        said = f"{out.subject.name} is {dtype_name(ours)}, but the oracle's is {dtype_name(theirs)}"
        if not coarsest(theirs):
            yield f"{said}: floats hold large integers only roughly, and cannot index."
        elif ours.itemsize < theirs.itemsize or torch.finfo(ours).eps > torch.finfo(theirs).eps:
            yield f"{said}: what follows gets fewer digits than on one device."


def of_dtensors(grid: Grid, declared: Mapping[str, tuple[Any, Layout]]) -> Iterator[str]:
    odd = [name for name, each in declared.items() if dtensor.contradicts(*each, grid, 0)]
    if odd:
        tensor, layout = declared[odd[0]]
        yield (
            f"{odd[0]} is declared {layout}, but is a DTensor with the placements "
            f"{tensor.placements}, by which it was read. Mend the one that is wrong."
        )


def _weights(weights: Parameters, parallel: Any) -> dict[str, tuple[Any, Layout]]:
    own = weights.of(parallel)
    return {name: (own.get(name), layout) for name, layout in weights.layouts.items()}


def _of_idle(outcomes: Sequence[Outcome], oracle: Oracle) -> Iterator[str]:
    gradients = [each for each in outcomes if each.record.kind == Kind.GRADIENT]
    tested = {g.record.name for g in gradients if g.is_evidence or g.record.verdict == "ignored"}
    untested = {each.record.name for each in gradients} - tested
    idle = [
        name
        for name, weight in oracle.parameters.items()
        if weight.requires_grad and weight.numel() and Subject(Kind.GRADIENT, name).name in untested
    ]
    if idle:
        yield (
            f"no input exercised {_listed(idle, 8)}: the oracle's gradient is None or zero, so "
            "any code would pass there. Use inputs that reach them, or leave them out with ignore=."
        )


def _listed(names: Sequence[str], most: int) -> str:
    first = ", ".join(names[:most])
    return f"{first} and {len(names) - most} more" if len(names) > most else first


@dataclass
class TrainingHealth:
    """What a training run has exercised, step by step."""

    parallel: Any
    clip: float | None
    _steps: list[Observation] = field(default_factory=list)  # without their results
    _largest_norm: float = 0.0
    _hides_masters: bool = False

    def note(self, step: Observation, oracle: Oracle) -> None:
        self._hides_masters |= not step.computing and any(
            each.dtype and each.dtype.itemsize > oracle.parameters[name].itemsize
            for name, each in by_name(step.before, Kind.WEIGHT).items()
        )
        self._steps.append(replace(step, results={}, before={}, after={}, computing={}))
        if self.clip is not None and self._largest_norm <= self.clip:
            norm = math.hypot(*(float(g.full().float().norm()) for g in step.gradients.values()))
            self._largest_norm = max(self._largest_norm, norm if math.isfinite(norm) else 0.0)

    def warnings(self, weights: Parameters, outcomes: Sequence[Outcome]) -> Iterator[str]:
        oracle = weights.oracle
        yield from of_dtensors(self._steps[0].grid, _weights(weights, self.parallel))
        yield from _of_idle(outcomes, oracle)
        if self._hides_masters:
            yield (
                "the Trainer shows master weights, but not those that compute, so masters that "
                "never reach the model may pass. Give it compute_params()."
            )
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
        elif all(map(_count_equally, shards)):
            yield _EQUAL_TOKENS

    def _is_data_parallel(self) -> bool:
        """Whether only the batch could give the ranks different work: weights are whole or flat."""
        if isinstance(self.parallel, nn.Module) and any(
            map(dtensor.is_dtensor, self.parallel.parameters())
        ):
            return False
        return all(
            own.held and own.partials == 1 and not own.irregular and all(map(_is_flat, own.cuts))
            for subject, placements in self._steps[0].placements.items()
            for own in placements
            if subject.kind == Kind.WEIGHT
        )


def _is_flat(cut: object) -> bool:
    return isinstance(cut, Elements) and len(cut.shard_shape) == 1


def _of_any(seen: Observation, oracle: Oracle) -> Iterator[str]:
    names = [subject.of for subject in seen.placements if subject.kind == Kind.WEIGHT]
    constant = [name for name in names if _is_neutral(oracle.parameters[name])]
    if constant:
        listed = _listed(constant, 3)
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
    if _attends_evenly(oracle):
        yield (
            "with weights this small the model attends to all tokens alike, and 16 bits hide a "
            "wrong softmax scale or position. Build it with initializer_range=hidden_size ** -0.5."
        )
    if scope.current().worlds == (2,) and recorder.has_sent():
        yield (
            "at world 2 alone the next rank is also the previous one, which hides a ring that "
            "turns the wrong way. Add a world of 3 or more."
        )


def _attends_evenly(oracle: Oracle) -> bool:
    """Whether a small Hugging Face model in 16 bits still has the weights meant for a wide one."""
    config = getattr(oracle.target, "config", None)
    width = getattr(config, "hidden_size", None)
    if not isinstance(width, int) or not hasattr(config, "num_attention_heads"):
        return False
    matrices = [each.detach() for each in oracle.parameters.values() if each.dim() == 2]
    dtype = coarsest(oracle.compute_dtype, *(each.dtype for each in matrices))
    if dtype is None or dtype.itemsize > 2:
        return False
    # Normalised inputs give scores that spread as the width times the weights' mean square.
    squares = [float(each[:1].float().square().mean()) for each in matrices]
    return width * statistics.median(squares) < _FLAT_SCORES


def are_seeded_alike(group: Group, device: torch.device) -> bool:
    """Whether the ranks have drawn the same random numbers, and exchanged only broadcasts since.

    Every rank calls this, and gets the same answer.
    """

    def state() -> str | None:
        calls = recorder.calls_made()
        if calls is None or calls - {"broadcast", "barrier"}:
            return None
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        states = [each.get_state() for each in generators]
        fresh = [torch.Generator(e.device).manual_seed(e.initial_seed()) for e in generators]
        has_drawn = not all(map(torch.equal, states, (each.get_state() for each in fresh)))
        return digest(torch.cat(states)) if has_drawn else None

    first, *others = group.on_each(state)
    return first is not None and bool(others) and all(each == first for each in others)


def _is_neutral(weight: Tensor) -> bool:
    values = weight.detach()
    if not values.numel() or not values.is_floating_point():
        return False
    first = values[(0,) * values.dim()].item()
    return first in (0, 1) and bool((values == first).all())


def _is_split(inputs: Inputs) -> bool:
    steps = (step for path in inputs.tensors for step in inputs.layouts[path].steps)
    return not all(isinstance(step, Replicate) for step in steps)


def _shards(seen: Observation) -> list[LazyShards]:
    """List the distinct shards of each input that is cut."""
    found: list[LazyShards] = []
    for path, full in seen.inputs.tensors.items():
        placements = dict.fromkeys(seen.placements[Subject(Kind.INPUT, seen.inputs.name(path))])
        if len(placements) > 1 and all(own.cuts and not own.irregular for own in placements):
            found.append([partial(own.take, full.detach()) for own in placements])
    return found


def _are_alike(shards: list[LazyShards]) -> bool:
    return bool(shards) and all(
        first().equal(other()) for first, *others in shards for other in others
    )


def _count_equally(inputs: list[LazyShards]) -> bool:
    """Whether a mask or ignored labels mark the tokens that count, and each shard has as many."""
    has_tokens = False
    for takers in inputs:
        first = takers[0]()
        if is_inexact(first):
            continue
        shards = [take() for take in takers]
        if all(((shard == 0) | (shard == 1)).all() for shard in shards):
            counts = {int(shard.count_nonzero()) for shard in shards}
            has_tokens |= first.dtype == torch.bool and first.dim() > 1
        else:
            counts = {int((shard >= 0).sum()) for shard in shards}
            has_tokens |= any((shard < 0).any() for shard in shards)
        if len(counts) > 1:
            return False
    return has_tokens
