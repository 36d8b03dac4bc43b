"""The line at which the ranks' values stop being values that the oracle also has.

The walk goes back from the wrong result, and stops wherever it meets such a value: replicated, in
shards, or in terms. What it has passed through by then holds the fault.
"""

from __future__ import annotations

import linecache
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise

import torch
from torch import Tensor

from parcheck.core.claims import Claim
from parcheck.core.findings import Onset
from parcheck.core.observation import LOSS
from parcheck.diagnose.from_reruns import experiments, source
from parcheck.diagnose.from_reruns.operations import (
    MOST_ELEMENTS,
    RESULT,
    Line,
    OperationTrace,
    OperationTracer,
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
# These allocate or copy, so their lines would seldom be the ones to mend.
_PLUMBING = re.compile(
    r"(new_)?(empty|zero|one|full)s?(_like)?|_to_copy|clone|copy|lift_fresh.*|scalar_tensor"
    r"|send|recv"
)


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
    values = _OracleValues(recorder.finish(results), wrong.grid, tolerance)
    walk = _Walk(traces, values, loss.placements[0].weight if loss else 1.0)
    may_stop_short = wrong.kind not in PASS or not search.from_values(wrong).proven
    return walk.onset(wrong.kind == Kind.GRADIENT, may_stop_short) if values.by_size else None


def _comparable(tensor: Tensor) -> Tensor:
    tensor = tensor.to("cpu", torch.float64)
    return tensor.masked_fill(tensor <= _LEAST_FILL, -1)


class _OracleValues:
    """All that the oracle computes, by size and norm. No way of sharding changes those."""

    def __init__(self, recording: OperationTrace, grid: Grid, tolerance: float):
        self._grid, self._tolerance = grid, tolerance
        self.operations = {each.name for each in recording.operations.values()}
        self.by_size: dict[int, list[tuple[float, Tensor]]] = defaultdict(list)
        for tensor in recording.tensors:
            self.by_size[tensor.numel()].append((float(_comparable(tensor).norm()), tensor))

    def has(self, held: Sequence[Tensor | None], scale: float) -> bool:
        """Whether the members' shards, as they are or times `scale`, make up an oracle's value."""
        for shards in self._readings(
            [each if each is None else _comparable(each) for each in held]
        ):
            norm = math.hypot(*(float(each.norm()) for each in shards))
            for wanted, whole in self.by_size.get(sum(each.numel() for each in shards), ()):
                for factor in {1.0, scale}:
                    is_near = abs(factor * norm - wanted) < self._tolerance * wanted
                    if is_near and self._make_up(
                        [factor * each for each in shards], _comparable(whole)
                    ):
                        return True
        return False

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


class _Walk:
    def __init__(
        self, recordings: Sequence[OperationTrace], values: _OracleValues, loss_weight: float
    ):
        self._recordings, self._values, self._loss_weight = recordings, values, loss_weight
        self._operations = {
            k: o for each in reversed(recordings) for k, o in each.operations.items()
        }
        self._is_known = cache(self._matches)

    def _reads(self, key: str) -> Iterator[tuple[tuple[int, ...], set[str]]]:
        """List what an operation reads: each member's tensor, and the operations that made it."""
        reads = [
            each.operations[key].reads if key in each.operations else []
            for each in self._recordings
        ]
        for at in range(max(map(len, reads))):
            numbers = tuple(own[at][0] if at < len(own) else -1 for own in reads)
            yield numbers, {own[at][1] for own in reads if at < len(own)} & self._operations.keys()

    def _matches(self, numbers: tuple[int, ...], is_backward: bool) -> bool:
        pairs = zip(self._recordings, numbers, strict=True)
        shards = [each.tensors[number] if number >= 0 else None for each, number in pairs]
        return self._values.has(shards, self._loss_weight if is_backward else 1.0)

    def _back_from(
        self, keys: set[str], stops: Callable[[tuple[int, ...], bool], bool]
    ) -> tuple[set[str], set[str]]:
        """The operations passed, and those at whose results it stopped."""
        passed, stopped, pending = set(keys), set[str](), list(keys)
        while pending:
            key = pending.pop()
            for numbers, makers in self._reads(key):
                if makers and stops(numbers, self._operations[key].is_backward):
                    stopped |= makers
                else:
                    pending += makers - passed
                    passed |= makers
        return passed, stopped

    @cached_property
    def _times(self) -> dict[str, float]:
        return {key: at for each in self._recordings for at, key in enumerate(each.operations)}

    def onset(self, is_gradient: bool, may_stop_short: bool) -> Onset | None:
        passed, right = self._back_from({RESULT}, self._is_known)
        # What has also gone into a right value, as a mask into an earlier layer, is less suspect.
        cleared = self._back_from(right, lambda *_: False)[0]
        named = suspects = self._in_order(passed)
        if may_stop_short and not suspects and all(self._operations[k].is_view for k in passed):
            named = self._in_order(cleared)[-1:]
        if not named:
            return None

        def innocence(key: str) -> tuple[bool, bool]:
            operation = self._operations[key]
            # An arange that the oracle has no use for cannot match, right or wrong.
            is_aid = not operation.reads and operation.name not in self._values.operations
            is_plumbing = operation.is_view or bool(_PLUMBING.fullmatch(operation.name))
            return is_aid or is_plumbing, key in cleared

        first = self._operations[min(named, key=innocence)]
        lines, line = [*first.lines, *self._lines(named)], first.lines[0]
        spans = source.around(
            [each for each in lines if not each.is_kernel] or lines,
            self._lines(right),
            self._lines(self._operations),
            is_gradient or not suspects,
        )
        code = linecache.getline(line.file, line.number).strip()
        claim = Claim.STOPS_IN_BACKWARD if first.is_backward else Claim.STOPS_MATCHING
        claim = claim if suspects else Claim.STOPS_SHORT
        ranges = Claim.LINES_AFTER(ranges=source.listed(spans))
        return Onset(
            [claim(site=line.site, operation=first.name, code=code), ranges], line=line.site
        )

    def _in_order(self, keys: set[str]) -> list[str]:
        return sorted((k for k in keys if self._operations[k].lines), key=self._times.__getitem__)

    def _lines(self, keys: Iterable[str]) -> list[Line]:
        """The lines of these operations on every rank, since ranks may take different branches."""
        held = (each.operations.get(key) for key in keys for each in self._recordings)
        return list(dict.fromkeys(line for each in held if each for line in each.lines))
