"""The ranks' side of replay: recording their random draws and discrete choices."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from parcheck.checks.group import Group
from parcheck.core.draws import Recording
from parcheck.oracle.replay import Recorder


class Replaying:
    """Every rank calls each method. An oracle that neither draws nor chooses costs no recording."""

    def __init__(self, choices: bool = True) -> None:
        self.is_needed = False
        self.has_dropout, self._choices = True, choices
        self._recorder = self._last = Recorder(dist.get_rank(), choices=choices)

    def begin(self, group: Group, is_needed: bool) -> None:
        """Learn from the root whether there is anything to record."""
        self.is_needed = group.channel.broadcast(is_needed)

    def listening(self) -> AbstractContextManager[object]:
        """Record within each part of the parallel side's pass."""
        return self._recorder.listening() if self.is_needed else nullcontext()

    @property
    def drew(self) -> bool:
        """Whether this rank made any draw in the last pass."""
        return self._last.drawn > 0

    def as_before(self) -> AbstractContextManager[object]:
        """Have a rerun of the last forward pass draw the same."""
        return self._last.repeating()

    def gather(self, group: Group, last: bool = True) -> list[Recording]:
        """Bring all that has been recorded to the root. After the `last` a new pass begins."""
        own = self._recorder.recording
        if not self.is_needed:
            return []
        if last:
            self._last, self._recorder = self._recorder, self._next_recorder()
            self._last.recording = Recording()
        if any(event.values.is_cuda for event in own.events):
            torch.cuda.synchronize()  # they were copied on whichever stream made them
        return group.channel.collect(own, Recording, copy=False)

    def switch_dropout_off(self) -> None:
        self.has_dropout = False
        self._recorder = self._next_recorder()

    def _next_recorder(self) -> Recorder:
        return Recorder(self._recorder.recording.rank, self.has_dropout, self._choices)
