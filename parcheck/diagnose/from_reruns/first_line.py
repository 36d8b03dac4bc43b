"""The lines in which the ranks' values stop being values that the oracle also has.

The walk goes back from the wrong result, and stops wherever it meets such a value: replicated, in
shards, or in terms. What it has passed through by then holds the fault. Its first step is seldom
the fault, as correct code takes steps that the oracle lacks, so a line is named only if both sides
take the same steps after it.
"""

from __future__ import annotations

import linecache
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import dropwhile, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from parcheck.core.claims import Claim
from parcheck.core.findings import Onset
from parcheck.core.observation import LOSS
from parcheck.diagnose.from_reruns import experiments, source
from parcheck.diagnose.from_reruns.graph import OperationGraph
from parcheck.diagnose.from_reruns.operations import (
    MOST_ELEMENTS,
    RESULT,
    Line,
    OperationTrace,
    OperationTracer,
    TracedOperation,
    under_test,
)
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import PASS, axis_sets
from parcheck.layouts import Grid
from parcheck.layouts.matching import Sought, covered, locate, paste, rows_of
from parcheck.results import Kind

_FLOAT32_NOISE = 1e-6  # relative, where no float32 oracle has been run to measure it
_LOOSEST = 100  # times the noise: a fault may start out far smaller than it ends
_LEAST_FILL = -1e4  # what masks fill with, at least; it would hide every other element's error
_REDUCTIONS = (torch.sum, torch.mean, torch.amax, torch.amin)


def onset(search: Search) -> Onset | None:
    wrong = search.wrong
    if wrong.truth.numel() > MOST_ELEMENTS // 8:  # its intermediates would not fit
        return None
    # 16 bits blur what matches, so float32 is better if the fault shows there too.
    record, wide = wrong.subject.name, None
    if (
        experiments.narrow_dtype(wrong)
        and wrong.kind in PASS
        and search.recall(experiments.control)
    ):
        wide = experiments.rerun(search, wide=True, record=record)
        wide = None if not wide or experiments.used(wide, wrong) <= 1 else wide
    again = (
        wide or experiments.control(search, record=record) or experiments.in_place(search, record)
    )
    traces = [rank.operations.unpacked() for rank in again.ranks] if again else []
    if not traces or not all(RESULT in each.operations for each in traces):
        return None
    with OperationTracer() as recorder:
        finished = under_test(lambda: search.oracle_on({}, {}))
    results = [finished.outputs, finished.gradients, finished.input_gradients]
    results += [finished.buffers, finished.caches]
    noise = _FLOAT32_NOISE if wide else wrong.baseline.noise / (wrong.baseline.size or math.inf)
    # Halfway from the noise to the error, in orders of magnitude.
    tolerance = min(_LOOSEST * noise, math.sqrt(noise * wrong.relative_error))  # NaN never wins
    loss = search.seen.results.get(LOSS)
    values = _OracleValues(recorder.finish(results), wrong.truth, wrong.grid, tolerance)
    walk = _Walk(traces, values, loss.placements[0].weight if loss else 1.0)
    may_stop_short = wrong.kind not in PASS or not search.from_values(wrong).proven
    return walk.onset(wrong.kind == Kind.GRADIENT, may_stop_short) if values.by_size else None


def _comparable(tensor: Tensor) -> Tensor:
    tensor = tensor.to("cpu", torch.float64)
    return tensor.masked_fill(tensor <= _LEAST_FILL, -1)


class _Match(NamedTuple):
    number: int  # of the oracle's tensor
    is_reduced: bool  # the ranks hold only its terms


class _OracleValues:
    """All that the oracle computes, by size and norm. No way of sharding changes those."""

    def __init__(self, recording: OperationTrace, truth: Tensor, grid: Grid, tolerance: float):
        self._recording, self._truth = recording, truth
        self._grid, self._tolerance = grid, tolerance
        self.graph = OperationGraph([recording])
        self.by_size: dict[int, list[tuple[float, int]]] = defaultdict(list)
        for number, tensor in enumerate(recording.tensors):
            self.by_size[tensor.numel()].append((float(_comparable(tensor).norm()), number))

    def steps_after(self, matches: Iterable[_Match]) -> list[TracedOperation]:
        """List the steps by which the oracle gets from these values to its own result."""
        graph, tensors = self.graph, self._recording.tensors
        makers = {n: key for each in graph.operations.values() for n, key in each.reads if key}
        done = graph.behind({makers[each.number] for each in matches if each.number in makers})
        last = {
            key
            for number, key in graph.operations[RESULT].reads
            if key and self._are_close(_comparable(tensors[number]), _comparable(self._truth))
        }
        return graph.steps(graph.behind(last) - done)

    def are_read(self, matches: Iterable[_Match | None], step: TracedOperation) -> bool:
        """Whether a step of the oracle reads these values, in this order."""
        tensors = self._recording.tensors
        operands = (_comparable(tensors[number]).flatten() for number, _ in step.reads)
        for match in matches:
            wanted = match and _comparable(tensors[match.number]).flatten()
            if wanted is None or not any(self._are_close(each, wanted) for each in operands):
                return False
        return True

    def find(self, held: Sequence[Tensor | None], scale: float) -> _Match | None:
        """Find the oracle's value that these shards make up, as they are or times `scale`."""
        readings = self._readings([each if each is None else _comparable(each) for each in held])
        for reading, shards in enumerate(readings):
            norm = math.hypot(*(float(each.norm()) for each in shards))
            for wanted, number in self.by_size.get(sum(each.numel() for each in shards), ()):
                whole = self._recording.tensors[number]
                for factor in {1.0, scale}:
                    is_near = abs(factor * norm - wanted) < self._tolerance * wanted
                    if is_near and self._make_up(
                        [factor * each for each in shards], _comparable(whole)
                    ):
                        return _Match(number, is_reduced=reading > 0)
        return None

    def _readings(self, shards: list[Tensor | None]) -> Iterator[list[Tensor]]:
        """The distinct shards as they are, and after each reduction over each set of axes."""
        held = [each for each in shards if each is not None]
        yield self._distinct(held)
        if len(held) < len(shards):
            return
        for axes in axis_sets(self._grid):
            groups = [[held[member] for member in group] for group in self._grid.groups(axes)]
            if all(len({e.shape for e in g}) == 1 and len(self._distinct(g)) > 1 for g in groups):
                for reduce in _REDUCTIONS:
                    yield self._distinct([reduce(torch.stack(group), 0) for group in groups])

    def _distinct(self, shards: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for shard in shards:
            if not any(self._are_close(shard, each) for each in found):
                found.append(shard)
        return found

    def _are_close(self, one: Tensor, other: Tensor) -> bool:
        same_shape = one.shape == other.shape
        return same_shape and bool((one - other).norm() <= self._tolerance * other.norm())

    def _make_up(self, shards: list[Tensor], whole: Tensor) -> bool:
        """Whether the shards give the whole in order, so that moved values are not cleared."""
        if len(shards) == 1:
            return self._are_close(shards[0].flatten(), whole.flatten())
        sought = list(map(Sought, shards))
        matches = locate(whole, sought)
        if not covered(whole, sought, matches).all():
            return False
        in_order = all(
            (match.rows.diff() > 0).all() and (match.taken.diff() > 0).all() for match in matches
        )
        starts = [(int(m.rows[0]), m.column) for m in sorted(matches, key=lambda m: m.shard)]
        # On a mesh of several axes the members' order need not be the tensor's.
        by_rank = len(self._grid.names) > 1 or all(a < b for a, b in pairwise(starts))
        joined = paste(torch.zeros_like(rows_of(whole)), shards, matches)
        return in_order and by_rank and self._are_close(joined, rows_of(whole))


class _Walk(OperationGraph):
    def __init__(
        self, recordings: Sequence[OperationTrace], values: _OracleValues, loss_weight: float
    ):
        super().__init__(recordings)
        self._values, self._loss_weight = values, loss_weight
        self._match = cache(self._find)

    def _find(self, numbers: tuple[int, ...], is_backward: bool) -> _Match | None:
        pairs = zip(self.recordings, numbers, strict=True)
        shards = [each.tensors[number] if number >= 0 else None for each, number in pairs]
        return self._values.find(shards, self._loss_weight if is_backward else 1.0)

    def onset(self, is_gradient: bool, may_stop_short: bool) -> Onset | None:
        passed, right = self.back_from({RESULT}, self._match)
        # What has also gone into a right value, as a mask into an earlier layer, is less suspect.
        cleared = self.behind(right)
        named = suspects = self.in_order(passed)
        if may_stop_short and not suspects and all(self.operations[k].is_view for k in passed):
            named = self.in_order(cleared)[-1:]
        if not named:
            return None
        named = sorted(named, key=lambda key: (key in cleared, not self.operations[key].computes))
        lines = self.lines(named)
        spans, settings = source.around(
            [each for each in lines if not each.is_kernel] or lines,
            self.lines(right),
            self.lines(self.operations),
            is_gradient or not suspects,
        )
        places = source.listed([*spans, *settings])
        if not suspects:
            return Onset([Claim.STOPS_SHORT(ranges=places)])
        # A number that comes from elsewhere may be what is wrong with the line.
        line = None if settings else self._only_difference(passed - cleared)
        code = linecache.getline(line.file, line.number).strip() if line else ""
        if not line or set(line.settings) & set(re.findall(r"\w+", code)):
            return Onset([Claim.STOPS_MATCHING(ranges=places)])
        return Onset([Claim.WRONG_LINE(site=line.site, code=code, ranges=places)], line=line.site)

    def _only_difference(self, suspects: set[str]) -> Line | None:
        """Find the one line that turns right values into wrong ones, if that can be shown.

        The steps after it must be the oracle's own. None of them can then make up for it, so its
        result should have been the oracle's too.
        """
        keys = self.in_order(suspects)
        starts = [k for k in keys if not any(makers & suspects for _, makers in self.reads(k))]
        if len({self.operations[key].lines[0] for key in starts}) != 1:
            return None
        line = self.operations[starts[0]].lines[0]
        later = set(dropwhile(lambda key: self.operations[key].lines[0] == line, keys))
        own = set(keys) - later
        given = set(self._given(own))
        # Where terms meet other values, the one or the other may be in the wrong form.
        if not all(given) or (len(given) > 1 and any(each and each.is_reduced for each in given)):
            return None
        ours, after = self.steps(suspects), self.steps(later)
        theirs = self._values.steps_after(filter(None, self._given(suspects)))
        counterpart = theirs[: max(0, len(theirs) - len(after))]
        is_one_line = len({each.lines[0] for each in counterpart}) == 1
        lacks_a_step = len(theirs) > len(ours) and _ends_with(theirs, ours)
        if not is_one_line or not _ends_with(theirs, after) or lacks_a_step:
            return None
        # Right values that are not the oracle's operands may have been mixed up before this line.
        first = next((key for key in keys if key in own and self.operations[key].computes), None)
        return line if first and self._values.are_read(self._given({first}), theirs[0]) else None

    def _given(self, keys: set[str]) -> list[_Match | None]:
        """Look up what these operations read, other than each other's results."""
        return [
            self._match(numbers, self.operations[key].is_backward)
            for key in keys
            for numbers, makers in self.reads(key)
            if not makers & keys
        ]


def _ends_with(steps: Sequence[TracedOperation], last: Sequence[TracedOperation]) -> bool:
    names = [each.name for each in steps]
    return names[len(steps) - len(last) :] == [each.name for each in last]
