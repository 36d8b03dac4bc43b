"""The traces of one pass on several ranks, as one graph that can be walked backwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from parcheck.diagnose.from_reruns.operations import Line, OperationTrace, TracedOperation


class OperationGraph:
    def __init__(self, recordings: Sequence[OperationTrace]):
        self.recordings = recordings
        self.operations = {
            k: o for each in reversed(recordings) for k, o in each.operations.items()
        }
        self._times = {key: at for each in recordings for at, key in enumerate(each.operations)}

    def reads(self, key: str) -> Iterator[tuple[tuple[int, ...], set[str]]]:
        """List what an operation reads: each member's tensor, and the operations that made it."""
        reads = [
            each.operations[key].reads if key in each.operations else [] for each in self.recordings
        ]
        for at in range(max(map(len, reads))):
            numbers = tuple(own[at][0] if at < len(own) else -1 for own in reads)
            yield numbers, {own[at][1] for own in reads if at < len(own)} & self.operations.keys()

    def back_from(
        self, keys: set[str], stops: Callable[[tuple[int, ...], bool], object]
    ) -> tuple[set[str], set[str]]:
        """Walk back. Returns the operations passed, and those at whose results it stopped."""
        passed, stopped, pending = set(keys), set[str](), list(keys)
        while pending:
            key = pending.pop()
            for numbers, makers in self.reads(key):
                if makers and stops(numbers, self.operations[key].is_backward):
                    stopped |= makers
                else:
                    pending += makers - passed
                    passed |= makers
        return passed, stopped

    def behind(self, keys: set[str]) -> set[str]:
        return self.back_from(keys, lambda *_: False)[0]

    def in_order(self, keys: set[str]) -> list[str]:
        return sorted((k for k in keys if self.operations[k].lines), key=self._times.__getitem__)

    def steps(self, keys: set[str]) -> list[TracedOperation]:
        """List those of these operations that compute, in order."""
        return [each for k in self.in_order(keys) if (each := self.operations[k]).computes]

    def lines(self, keys: Iterable[str]) -> list[Line]:
        """List these operations' lines on every rank, since ranks may take different branches."""
        held = (each.operations.get(key) for key in keys for each in self.recordings)
        return list(dict.fromkeys(line for each in held if each for line in each.lines))
