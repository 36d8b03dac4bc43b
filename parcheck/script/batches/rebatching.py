"""Pools the ranks' data by step, and makes of it the micro-batches that one rank takes.

`own` is a run of the script at one rank on its own data, which shows how it takes its batches.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import TypeVar

from parcheck.errors import CannotTell, Reason
from parcheck.launch.failure import group_by, name_ranks
from parcheck.report.text import plural
from parcheck.script.batches.joining import Joiner, Tensors, equal_share, refuse_split, unjoinable
from parcheck.script.mesh import Way
from parcheck.script.recording import (
    DRAWN,
    MASK,
    Argument,
    Batch,
    Habit,
    Key,
    LoadedBatch,
    Microbatch,
    Plan,
    PlannedBatch,
    PlannedStep,
    RecordedStep,
    ScriptRecording,
)
from parcheck.script.samples import encode, split
from parcheck.script.step import Recordings

# Arguments of losses that have an entry for each class, and none for each sample.
_BY_CLASS = (".weight", ".pos_weight")

Item = TypeVar("Item")


def samples(microbatch: Microbatch) -> Argument | None:
    """Find the first tensor that the model is given, from a loader if any is."""
    given = [each for each in microbatch.arguments if each.name.startswith("model")]
    return min(given, key=lambda each: not each.is_loaded, default=None)


def readers(
    ranks: Sequence[ScriptRecording],
    read: Callable[[Microbatch], Hashable],
    count: int | None = None,
) -> list[list[int]]:
    """Group the ranks by what they read, in all micro-batches or the first `count`."""
    return group_by(range(len(ranks)), lambda at: tuple(map(read, ranks[at].microbatches[:count])))


def model_inputs(microbatch: Microbatch) -> Hashable:
    return tuple(each.key for each in microbatch.arguments if each.name.startswith("model"))


def loaded(microbatch: Microbatch) -> Hashable:
    return tuple(key for load in microbatch.batches for key in load.tensors.values())


def loaded_samples(microbatch: Microbatch) -> Hashable:
    return tuple(load.samples for load in microbatch.batches)


def _batches(recording: ScriptRecording) -> list[LoadedBatch]:
    return [batch for step in recording.steps for batch in step.batches]


class Rebatcher:
    """Plans the runs at one rank. Ranks that read the same data, as peers do, count once."""

    def __init__(self, runs: Recordings):
        ranks, own = runs.ranks, runs.own
        self.runs, self._ranks, self._own, self._store = runs, ranks, own, runs.store
        self.replicas = [group[0] for group in readers(ranks, model_inputs)]
        self.uses_loader = bool(own.steps[0].batches) and any(r.steps[0].batches for r in ranks)
        # Whether one rank's own collator can be given the samples, in place of joined batches.
        self.uses_samples = (
            self.uses_loader
            and all(batch.is_remade for batch in _batches(own))
            and all(batch.samples for rank in ranks for batch in _batches(rank))
        )
        read = loaded_samples if self.uses_samples else loaded
        self._loaders = [group[0] for group in readers(ranks, read)]
        self._count = len(ranks[0].steps)
        self.has_padded = False
        first = self._pooled(0)
        # Of a step's data: the replicas, or else the micro-batches.
        self.parts = len(self.replicas) if len(self.replicas) > 1 else len(first)
        self.joined = Fraction(len(first), len(own.steps[0].fed))  # into each micro-batch
        self.rows = _rows(first)
        self.growth = Fraction(self.rows, _rows(own.steps[0].fed))
        self.most_values = sum(map(_most_values, first))  # of a step's largest tensor of data

    @property
    def has_other_shapes(self) -> bool:
        """Whether samples are padded to other lengths on the two sides, or from batch to batch."""
        firsts = (samples(each) for run in (self._own, *self._ranks) for each in run.microbatches)
        return len({tuple(first.shape[1:]) for first in firsts if first}) > 1

    def plan(
        self,
        order: Sequence[int] | None = None,
        only: int | None = None,
        padded: ScriptRecording | None = None,
    ) -> Plan:
        """Plan the steps in `order`. With `only`, that one of the `parts` stands for all.

        `padded` is a run that has followed the plan, whose batches are to be padded further.
        """
        extra_padding = int(padded is not None)
        order = range(self._count) if order is None else order
        # A cast inside a module that the ranks alone make is a difference, and no noise.
        dtypes = {each.dtype for each in [self._own, *self._ranks]} | self._own.inner_dtypes
        dtype = next(d for d in ("bfloat16", "float16", "float32", "float64") if d in dtypes)
        plan = Plan(self._steps(order, only, extra_padding), dtype, damping=self._ranks[0].damping)
        plan.steps_unseen = any(Habit.STEPS_UNSEEN in rank.habits for rank in self._ranks)
        if self.uses_loader:
            self._plan_batches(
                plan, order, only if self._loaders == self.replicas else None, padded
            )
        return plan

    def describe(self, plan: Plan, function: str) -> str:
        """Say where the data is taken from. `function` is that of --batches."""
        sources, fed = [], self._own.steps[0].fed
        count = sum(map(bool, map(samples, fed))) or len(fed)  # a loss in chunks has more passes
        if self.uses_loader:
            taken = "samples" if self.uses_samples else "batches"
            sources.append(function or f"the DataLoader's {taken}")
        if any(MASK not in site.split() for each in plan.steps[0].arguments for site in each):
            sources.append(
                "the arguments of the model" + ("" if self._own.infers else " and the loss")
            )
        given = "padded and given" if self.has_padded else "given"
        size = plural(self._count_samples(), "sample")
        whose = f" from {name_ranks(self.replicas)}" if len(self._ranks) > 1 else ""
        return (
            f"from {' and '.join(sources)}: {size} a step{whose}, "
            f"{given} to the oracle in {count} " + ("micro-batches" if count > 1 else "micro-batch")
        )

    def _count_samples(self) -> int:
        """A collator may make several rows of one sample."""
        if not self.uses_samples:
            return self.rows
        return sum(len(split(self._store.get_bytes(b.samples))) for b in self._pooled_batches(0, 0))

    def _pooled(self, step: int) -> list[Microbatch]:
        return _interleaved(self._ranks[rank].steps[step].fed for rank in self.replicas)

    def _with_only(self, part: int | None, pool: list[Item]) -> list[Item]:
        if part is None or len(pool) % self.parts:
            return pool
        return [pool[at - at % self.parts + part] for at in range(len(pool))]

    def _load(self, batch: Batch) -> Tensors:
        return {name: self._store.get(key) for name, key in batch.items()}

    def _keep(self, batch: Tensors) -> Batch:
        return {name: self._store.put(tensor) for name, tensor in batch.items()}

    # At the model's and the loss's arguments

    def _steps(self, order: Sequence[int], only: int | None, padding: int) -> list[PlannedStep]:
        pools = [self._with_only(only, self._pooled(step)) for step in range(self._count)]
        wanted = self.handed_over()
        batches = [[self._arguments(each, wanted) for each in pool] for pool in pools]
        joiner = Joiner([batch for step in batches for batch in step], padding)
        steps = []
        for position, step in enumerate(order):
            count = math.ceil(len(pools[step]) / self.joined)
            own = self._own.steps[min(position, len(self._own.steps) - 1)]
            places = _places(own, count)
            arguments: list[Batch] = [
                {} for _ in range(len(own.microbatches) * count // len(own.fed))
            ]
            for at, batch in enumerate(joiner.rebatch(batches[step], count) if wanted else ()):
                sites = numbered(own.fed[min(at, len(own.fed) - 1)])
                kept = self._keep(
                    {n: tensor for n, tensor in batch.items() if self._is_replaced(sites.get(n))}
                )
                for name, key in kept.items():
                    arguments[max(0, places[at] - sites[name].early)][sites[name].site] = key
            rows, size = [_rows([each]) for each in pools[step]], len(pools[step]) // count
            shares = [rows[at * size : (at + 1) * size] for at in range(count)]
            recorded = [rank.steps[step] for rank in self._ranks]
            state = [rank.states[step] for rank in self._ranks]
            steps.append(PlannedStep(recorded, state, arguments, shares, step))
        self.has_padded |= joiner.has_padded
        return steps

    def _is_replaced(self, own: Argument | None) -> bool:
        return own is not None and not (own.from_loader and self.uses_loader)

    def handed_over(self) -> dict[str, Argument]:
        """Find the arguments that must be replaced, as one rank has them."""
        theirs: dict[str, list[Argument]] = {}
        rows: dict[str, int] = {}
        for microbatch in (each for rank in self._ranks for each in rank.microbatches):
            for name, argument in numbered(microbatch).items():
                theirs.setdefault(name, []).append(argument)
                rows[name] = rows.get(name) or _rows([microbatch])
        own: dict[str, list[Argument]] = {}
        for microbatch in self._own.microbatches:
            for name, argument in numbered(microbatch).items():
                own.setdefault(name, []).append(argument)
        wanted, own_rows = {}, _rows(self._own.steps[0].fed[:1])
        for name in filter(theirs.__contains__, own):
            ours, shape = own[name][0], theirs[name][0].shape
            if not any(map(self._is_replaced, own[name])) or shape[0] % rows[name]:
                continue
            if any(kind in name for kind in _BY_CLASS):
                continue
            if self._own.infers and name != next(iter(own)) and self._is_state(ours, shape):
                continue
            is_drawn = ours.name in DRAWN  # a mask may be all ones by chance
            varies = is_drawn or len({argument.key for argument in theirs[name]}) > 1
            # A constant may be one for each sample, as a mask of ones is, or one for each position.
            is_batch = name == next(iter(own)) or not (self.uses_loader or shape[1:2] == shape[:1])
            if varies or (is_batch and ours.shape[0] * rows[name] == shape[0] * own_rows):
                refuse_split(name, [a.shape for a in theirs[name]], [a.shape for a in own[name]])
                wanted[name] = ours
        if not (wanted or self.uses_loader):
            raise CannotTell(
                Reason.NO_DATA,
                "no data was seen: no DataLoader's batch, and no tensor given to the model, led to "
                "a loss. Name the function that makes the batches with --batches module:function.",
            )
        return wanted

    def _is_state(self, own: Argument, shape: list[int]) -> bool:
        """In inference, whether an argument may be a cache or a position, and so no data."""
        is_float = self._store.get(own.key).is_floating_point()
        return len(shape) < 2 or shape[1:] != own.shape[1:] or (is_float and not self.replicas[1:])

    def _arguments(self, microbatch: Microbatch, wanted: dict[str, Argument]) -> Tensors:
        return self._load({n: a.key for n, a in numbered(microbatch).items() if n in wanted})

    # At the loaders

    def _plan_batches(
        self, plan: Plan, order: Sequence[int], only: int | None, padded: ScriptRecording | None
    ) -> None:
        for load in _batches(self._own):
            plan.first_batches.setdefault(load.site, load.number)
        for index, source in enumerate(_sources(self._own)):
            pools = [self._pooled_batches(index, step) for step in range(self._count)]
            pools = [self._with_only(only, pool) for pool in pools]
            ours = [[d for d in step.batches if d.source == source] for step in self._own.steps]
            first = next(
                (at for at, pair in enumerate(zip(pools, ours, strict=False)) if all(pair)), None
            )
            if first is None:
                raise unjoinable("one rank reads from other loaders than several do.")
            joined = Fraction(len(pools[first]), len(ours[first]))
            batches = [[self._load(load.tensors) for load in pool] for pool in pools]
            joiner = Joiner([batch for step in batches for batch in step], int(padded is not None))
            # One rank's collator joins what the ranks' cut, and may pad a single batch otherwise.
            if not (self.uses_samples and (Way.CONTEXT in self.runs.ways or self._count == 1)):
                joiner.refuse_split([self._load(load.tensors) for step in ours for load in step])
            planned = plan.batches.setdefault(source, [])
            for position, step in enumerate(order):
                if not (count := math.ceil(len(pools[step]) / joined)):
                    continue
                made: list[tuple[Batch, Key]]
                if not self.uses_samples:
                    made = [(self._keep(b), "") for b in joiner.rebatch(batches[step], count)]
                elif padded:
                    own = (d.tensors for d in padded.steps[step].batches if d.source == source)
                    made = [(self._keep(joiner.pad(self._load(each))), "") for each in own]
                else:
                    made = [({}, key) for key in self._share_samples(pools[step], count)]
                for at, (tensors, key) in enumerate(made):
                    epoch = pools[step][at * len(pools[step]) // len(made)].epoch
                    planned.append(PlannedBatch(tensors, epoch, position, key))
            is_collated_anew = self.uses_samples and joined != 1
            self.has_padded |= joiner.has_padded or (is_collated_anew and joiner.is_ragged)
            self._shorten_epochs(plan, source, pools[first][0], ours[first][0], joined)

    def _share_samples(self, pool: list[LoadedBatch], count: int) -> list[Key]:
        batches = [split(self._store.get_bytes(load.samples)) for load in pool]
        units = batches if len(batches) % count == 0 else [[s] for each in batches for s in each]
        size = equal_share(len(units), count)
        shares = ([*itertools.chain(*units[at : at + size])] for at in range(0, len(units), size))
        return [self._store.put_bytes(encode(share)) for share in shares]

    def _pooled_batches(self, index: int, step: int) -> list[LoadedBatch]:
        """Pool one loader's batches. Loaders are paired by the order of their first use."""
        by_rank = []
        for recording in (self._ranks[rank] for rank in self._loaders):
            source = _sources(recording)[index : index + 1]
            by_rank.append([d for d in recording.steps[step].batches if [d.source] == source])
        return _interleaved(by_rank)

    def _shorten_epochs(
        self, plan: Plan, source: str, theirs: LoadedBatch, ours: LoadedBatch, joined: Fraction
    ) -> None:
        """End epochs where the ranks do: schedules are made from the number of their steps."""
        ended = self._ranks[0].ended_epochs
        plan.ended_epochs += [(source, epoch) for name, epoch in ended if name == theirs.source]
        is_short = Habit.HAS_SHORT_EPOCHS in self._ranks[0].habits
        if theirs.length and ours.length and (self.growth != 1 or is_short):
            loaders = sum(bool(_sources(self._ranks[rank])) for rank in self._loaders)
            plan.lengths.append((ours.length, math.ceil(theirs.length * loaders / joined)))


def _places(own: RecordedStep, count: int) -> list[int]:
    """Say at which of one rank's backward passes each of `count` micro-batches ends."""
    fed = set(map(id, own.fed))
    places = [at for at, each in enumerate(own.microbatches) if id(each) in fed]
    stride = len(own.microbatches) // len(places)
    return places if count == len(places) else [places[0] + at * stride for at in range(count)]


def _sources(recording: ScriptRecording) -> list[str]:
    return list(dict.fromkeys(load.source for step in recording.steps for load in step.batches))


def _interleaved(by_rank: Iterable[list[Item]]) -> list[Item]:
    return [each for turn in itertools.zip_longest(*by_rank) for each in turn if each is not None]


def _rows(pool: Sequence[Microbatch]) -> int:
    return sum(first.shape[0] if (first := samples(each)) else 0 for each in pool) or 1


def _most_values(microbatch: Microbatch) -> int:
    return max((math.prod(a.shape) for a in microbatch.arguments if a.name != MASK), default=1)


def numbered(microbatch: Microbatch) -> dict[str, Argument]:
    """Give each argument a name that is the same at any world. The model's samples come first."""
    seen: Counter[str] = Counter()
    found = {}
    for argument in sorted(microbatch.arguments, key=lambda a: a is not samples(microbatch)):
        seen[argument.name] += 1
        found[argument.name + "'" * (seen[argument.name] - 1)] = argument
    return found
