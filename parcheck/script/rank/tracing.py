"""Keeps the activations of a step that has failed, for the search for the first wrong module."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor

from parcheck.core.activations import Activations, ActivationTrace, Spot
from parcheck.script.rank.models import Models
from parcheck.script.recording import Key, ScriptRecording, StoredTrace
from parcheck.script.store import Store


class Tracer:
    """`traced` is the step to trace and the number of its micro-batches, if there is one."""

    def __init__(
        self,
        traced: tuple[int, int] | None,
        models: Models,
        store: Store,
        recording: ScriptRecording,
    ):
        self._step, self._count = traced or (-1, 0)
        self._models, self._store, self._traces = models, store, recording.traces
        self._hooks = ExitStack()
        self._kept: list[Activations] = []  # for each micro-batch

    def begin(self, step: int) -> None:
        self._hooks.close()
        self._kept = []
        if step == self._step and not self._traces:
            self._follow()

    def end_forward(self) -> None:
        self._hooks.close()

    def end_backward(self) -> None:
        """Store each trace that has grown: a loss in chunks reaches the model in a later pass."""
        for at, kept in enumerate(self._kept):
            if at == len(self._traces):
                self._traces.append(self._stored(kept.trace()))
            elif len(kept.returned) > len(self._traces[at].flow.backward):
                self._traces[at] = self._stored(kept.trace())
        if 0 < len(self._kept) < self._count:
            self._follow()

    def _follow(self) -> None:
        self._kept.append(Activations())
        self._hooks.enter_context(self._kept[-1].following(self._models.submodules))

    def _stored(self, trace: ActivationTrace) -> StoredTrace:
        def keys(tensors: Mapping[Spot, Tensor]) -> list[Key]:
            return [self._store.put(tensors[s]) if s in tensors else "" for s in trace.flow.forward]

        return StoredTrace(trace.flow, keys(trace.values), keys(trace.gradients))
