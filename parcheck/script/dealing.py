"""Pools the ranks' data by step, and deals it into the micro-batches that one rank takes.

`own` is a run of the script at one rank on its own data, which shows how it takes its batches.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import TypeVar

from parcheck.launch.failure import group_by
from parcheck.script import CannotTell
from parcheck.script.joining import WAY_OUT, Joiner, Tensors
from parcheck.script.recording import (
    Argument,
    Batch,
    DealtDraw,
    DealtStep,
    LoadedBatch,
    Microbatch,
    Plan,
    ScriptRecording,
    ScriptStep,
)
from parcheck.script.store import Store

# Arguments of losses that have an entry for each class, and none for each sample.
_BY_CLASS = (".weight", ".pos_weight")

Item = TypeVar("Item")


def microbatches(recording: ScriptRecording) -> list[Microbatch]:
    return [microbatch for step in recording.steps for microbatch in step.microbatches]


def draws(step: ScriptStep) -> list[LoadedBatch]:
    return [draw for microbatch in step.microbatches for draw in microbatch.draws]


def samples(microbatch: Microbatch) -> Argument | None:
    """The first tensor that the model is given, from a loader if any is."""
    given = [each for each in microbatch.arguments if each.name.startswith("model")]
    return min(given, key=lambda each: not each.is_drawn, default=None)


def readers(
    ranks: Sequence[ScriptRecording], read: Callable[[Microbatch], Hashable]
) -> list[list[int]]:
    """The ranks, grouped by what they read."""
    return group_by(range(len(ranks)), lambda rank: tuple(map(read, microbatches(ranks[rank]))))


def model_inputs(microbatch: Microbatch) -> Hashable:
    return tuple(each.key for each in microbatch.arguments if each.name.startswith("model"))


def drawn(microbatch: Microbatch) -> Hashable:
    return tuple(key for draw in microbatch.draws for key in draw.tensors.values())


class Dealer:
    """Ranks that read the same data, as those that split a layer do, count once."""

    def __init__(self, ranks: Sequence[ScriptRecording], own: ScriptRecording, store: Store):
        self.ranks, self.own, self._store = ranks, own, store
        self.replicas = [group[0] for group in readers(ranks, model_inputs)]
        self._loaders = [group[0] for group in readers(ranks, drawn)]
        self._count = len(ranks[0].steps)
        self.uses_draws = bool(draws(own.steps[0])) and any(draws(r.steps[0]) for r in ranks)
        self.has_padded = False
        first = self._pooled(self.replicas, 0)
        self.joined = Fraction(len(first), len(own.steps[0].microbatches))  # into each micro-batch
        self.rows = _rows(first)
        self.growth = Fraction(self.rows, _rows(own.steps[0].microbatches))
        self.values = sum(map(_most_values, first))  # of a step's largest tensor of data

    def plan(
        self,
        order: Sequence[int] | None = None,
        only: int | None = None,
        extra_padding: int = 0,
    ) -> Plan:
        """`order` lists the steps to be followed. `only` gives every rank one replica's data."""
        order = range(self._count) if order is None else order
        replicas, loaders = self.replicas, self._loaders
        if only is not None:
            replicas = [only] * len(replicas)
            loaders = [only] * len(loaders) if only in loaders else loaders
        dtypes = {recording.dtype for recording in [self.own, *self.ranks]}
        dtype = next(d for d in ("bfloat16", "float16", "float32", "float64") if d in dtypes)
        plan = Plan(self._steps(order, replicas, extra_padding), {}, {}, [], [], dtype)
        if self.uses_draws:
            self._deal_draws(plan, order, loaders, extra_padding)
        return plan

    def _pooled(self, ranks: list[int], step: int) -> list[Microbatch]:
        return _interleaved(self.ranks[rank].steps[step].microbatches for rank in ranks)

    def _load(self, batch: Batch) -> Tensors:
        return {name: self._store.get(key) for name, key in batch.items()}

    def _keep(self, batch: Tensors) -> Batch:
        return {name: self._store.put(tensor) for name, tensor in batch.items()}

    # At the model's and the loss's arguments

    def _steps(self, order: Sequence[int], replicas: list[int], padding: int) -> list[DealtStep]:
        pools = [self._pooled(replicas, step) for step in range(self._count)]
        wanted = self._wanted()
        batches = [[self._arguments(each, wanted) for each in pool] for pool in pools]
        joiner = Joiner([batch for step in batches for batch in step], padding)
        steps = []
        for position, step in enumerate(order):
            count = math.ceil(len(pools[step]) / self.joined)
            own = self.own.steps[min(position, len(self.own.steps) - 1)].microbatches
            arguments = []
            for at, batch in enumerate(joiner.deal(batches[step], count)):
                sites = _numbered(own[min(at, len(own) - 1)])
                kept = self._keep(
                    {n: tensor for n, tensor in batch.items() if self._is_dealt(sites.get(n))}
                )
                arguments.append({sites[name].site: key for name, key in kept.items()})
            rows, size = [_rows([each]) for each in pools[step]], len(pools[step]) // count
            shares = [rows[at * size : (at + 1) * size] for at in range(count)]
            recorded = [rank.steps[step] for rank in self.ranks]
            state = [rank.states[step] for rank in self.ranks]
            steps.append(DealtStep(recorded, state, arguments, shares))
        self.has_padded |= joiner.has_padded
        return steps

    def _is_dealt(self, own: Argument | None) -> bool:
        return own is not None and not (own.from_draws and self.uses_draws)

    def _wanted(self) -> dict[str, Argument]:
        """The arguments that must be dealt, as one rank has them."""
        theirs: dict[str, list[Argument]] = {}
        rows: dict[str, int] = {}
        for microbatch in (each for rank in self.ranks for each in microbatches(rank)):
            for name, argument in _numbered(microbatch).items():
                theirs.setdefault(name, []).append(argument)
                rows[name] = rows.get(name) or _rows([microbatch])
        own: dict[str, list[Argument]] = {}
        for microbatch in microbatches(self.own):
            for name, argument in _numbered(microbatch).items():
                own.setdefault(name, []).append(argument)
        wanted, own_rows = {}, _rows(self.own.steps[0].microbatches[:1])
        for name in filter(theirs.__contains__, own):
            ours, shape = own[name][0], theirs[name][0].shape
            if not any(map(self._is_dealt, own[name])) or shape[0] % rows[name]:
                continue
            if any(kind in name for kind in _BY_CLASS):
                continue
            varies = len({argument.key for argument in theirs[name]}) > 1
            # A constant may be one for each sample, as a mask of ones is, or one for each position.
            is_batch = name == next(iter(own)) or not (self.uses_draws or shape[1:2] == shape[:1])
            if varies or (is_batch and ours.shape[0] * rows[name] == shape[0] * own_rows):
                _refuse_split(name, [a.shape for a in theirs[name]], [a.shape for a in own[name]])
                wanted[name] = ours
        if not (wanted or self.uses_draws):
            raise CannotTell(
                "no data was seen: no DataLoader's batch, and no tensor given to the model, led to "
                "a loss. Name the function that makes the batches with --batches module:function."
            )
        return wanted

    def _arguments(self, microbatch: Microbatch, wanted: dict[str, Argument]) -> Tensors:
        return self._load({n: a.key for n, a in _numbered(microbatch).items() if n in wanted})

    # At the loaders

    def _deal_draws(self, plan: Plan, order: Sequence[int], ranks: list[int], padding: int) -> None:
        own = [draw for step in self.own.steps for draw in draws(step)]
        for draw in own:
            plan.first_draws.setdefault(draw.site, draw.number)
        for index, source in enumerate(_sources(self.own)):
            pools = [self._pooled_draws(ranks, index, step) for step in range(self._count)]
            ours = [[d for d in draws(step) if d.source == source] for step in self.own.steps]
            first = next(
                (at for at, pair in enumerate(zip(pools, ours, strict=False)) if all(pair)), None
            )
            if first is None:
                raise CannotTell(f"one rank reads from other loaders than several do. {WAY_OUT}")
            joined = Fraction(len(pools[first]), len(ours[first]))
            batches = [[self._load(draw.tensors) for draw in pool] for pool in pools]
            pool = [batch for step in batches for batch in step]
            own_pool = [self._load(draw.tensors) for step in ours for draw in step]
            for name in pool[0].keys() & own_pool[0].keys():
                shapes = ([list(b[name].shape) for b in p if name in b] for p in (pool, own_pool))
                _refuse_split(name, *shapes)
            joiner, dealt = Joiner(pool, padding), plan.draws.setdefault(source, [])
            for position, step in enumerate(order):
                count = math.ceil(len(pools[step]) / joined)
                for at, batch in enumerate(joiner.deal(batches[step], count) if count else ()):
                    epoch = pools[step][at * len(pools[step]) // count].epoch
                    dealt.append(DealtDraw(self._keep(batch), epoch, position))
            self.has_padded |= joiner.has_padded
            self._shorten_epochs(plan, source, pools[first][0], ours[first][0], joined)

    def _pooled_draws(self, ranks: list[int], index: int, step: int) -> list[LoadedBatch]:
        """Loaders are paired by the order in which training first used them."""
        by_rank = []
        for recording in (self.ranks[rank] for rank in ranks):
            source = _sources(recording)[index : index + 1]
            by_rank.append([d for d in draws(recording.steps[step]) if [d.source] == source])
        return _interleaved(by_rank)

    def _shorten_epochs(
        self, plan: Plan, source: str, theirs: LoadedBatch, ours: LoadedBatch, joined: Fraction
    ) -> None:
        """With larger batches an epoch has fewer steps, and schedules are made from that number."""
        ended = self.ranks[0].ended_epochs
        plan.ended_epochs += [(source, epoch) for name, epoch in ended if name == theirs.source]
        if theirs.length and ours.length and self.growth != 1:
            loaders = sum(bool(_sources(self.ranks[rank])) for rank in self._loaders)
            plan.lengths.append((ours.length, math.ceil(theirs.length * loaders / joined)))


def _sources(recording: ScriptRecording) -> list[str]:
    return list(dict.fromkeys(draw.source for step in recording.steps for draw in draws(step)))


def _interleaved(by_rank: Iterable[list[Item]]) -> list[Item]:
    return [each for turn in itertools.zip_longest(*by_rank) for each in turn if each is not None]


def _rows(pool: Sequence[Microbatch]) -> int:
    return sum(first.shape[0] if (first := samples(each)) else 0 for each in pool) or 1


def _most_values(microbatch: Microbatch) -> int:
    return max((math.prod(each.shape) for each in microbatch.arguments), default=1)


def _numbered(microbatch: Microbatch) -> dict[str, Argument]:
    """By a name that is the same at any world. The model's samples come first."""
    seen: Counter[str] = Counter()
    numbered = {}
    for argument in sorted(microbatch.arguments, key=lambda a: a is not samples(microbatch)):
        seen[argument.name] += 1
        numbered[argument.name + "'" * (seen[argument.name] - 1)] = argument
    return numbered


def _refuse_split(name: str, theirs: list[list[int]], ours: list[list[int]]) -> None:
    """Samples of a fixed size that is another at one rank have been cut between the ranks."""
    sizes, own = ({tuple(shape[1:]) for shape in shapes} for shapes in (theirs, ours))
    if len(sizes) == len(own) == 1 and sizes != own:
        raise CannotTell(
            f"the batch's {name} is {theirs[0]} on a rank and {ours[0]} at one rank, so the ranks "
            "split something other than its first dimension, such as the sequence. Name a function "
            "that returns the batch before it is split, with --batches module:function."
        )
