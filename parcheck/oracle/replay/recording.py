"""On a rank: note each draw and choice of the parallel side, and change none of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from parcheck.core.draws import Event, Recording
from parcheck.hooks import torch_private
from parcheck.hooks.interception import aside
from parcheck.oracle.replay.choices import Choice
from parcheck.oracle.replay.deviations import Site
from parcheck.oracle.replay.draws import Draw, random_state, set_random_state
from parcheck.oracle.replay.handlers import Call, Listener
from parcheck.oracle.replay.operations import Operation
from parcheck.oracle.replay.randomness import state_digest

# Of one pass on one rank: a few GiB with the outcomes. Choices leave most of it to the draws,
# without which nothing can be judged.
MOST_DRAWN, MOST_CHOSEN = 1 << 29, 1 << 27


class Recorder(Listener):
    """Notes the draws and choices made inside `listening()`, in `recording`."""

    def __init__(self, rank: int = 0, dropout: bool = True, choices: bool = True):
        """Without `dropout` it changes one thing: dropout keeps everything, and is only noted."""
        self.recording, self._dropout = Recording(rank), dropout
        self.drawn, self._room = 0, MOST_CHOSEN if choices else 0
        self._start: list[Tensor] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._expected = random_state()
        self._start = self._start or self._expected
        with self.interception({}):
            yield
        self._note_unseen(random_state())

    def repeating(self) -> AbstractContextManager[Any]:
        """Make the same draws once more. The caller restores the generators."""
        if self.drawn:
            set_random_state(self._start)
        return nullcontext() if self._dropout else Recorder(dropout=False).listening()

    def on_choice(self, choice: Choice, call: Call) -> Any:
        with aside():
            if self._room and choice.values.numel() <= self._room:
                self._room -= choice.values.numel()
                self._keep(choice, choice.recorded())
        return call()

    def on_draw(self, draw: Draw, call: Call) -> Any:
        is_off = draw.is_dropout and not self._dropout
        with aside():
            before, size = random_state(), draw.size
            own = draw.generator.get_state() if draw.generator else None

        def state(drawn: Tensor) -> str:
            used = before[-1 if drawn.is_cuda else 0] if own is None else own
            return "" if is_off else state_digest([used])

        try:
            result = draw.omit() if is_off else call()
        except Exception as error:
            if not is_off and torch_private.ends_recomputation(error):  # its state has to tell
                with aside():
                    self._keep_draw(draw, draw.all_kept(), state(draw.values))
            raise
        if self.drawn + size > MOST_DRAWN:
            self.recording.is_whole = False
            return result
        self.drawn += size
        with aside():
            after = random_state()
            set_random_state(before)
            try:
                outcome = draw.all_kept() if is_off else draw.read(result)
                self._keep_draw(draw, outcome, state(result))
            finally:
                set_random_state(after)
            if not torch_private.in_backward():  # recomputation rewinds the generators
                self._note_unseen(before)
                self._expected = after
        return result

    def _keep_draw(self, draw: Draw, outcome: Tensor, state: str) -> None:
        event = self._keep(draw, outcome)
        event.is_draw, event.is_dropout = True, draw.is_dropout
        event.parameters, event.state = list(draw.parameters), state
        event.recomputed = torch_private.in_backward()

    def _keep(self, operation: Operation, outcome: Tensor) -> Event:
        values = operation.values.clone(memory_format=torch.contiguous_format)
        event = Event(operation.kind, values, outcome.contiguous(), Site.here().line)
        self.recording.events.append(event)
        return event

    def _note_unseen(self, state: list[Tensor]) -> None:
        """Note if the generators have moved without a recorded draw. Seeding them is no draw."""
        for device, now, expected in zip(("cpu", "cuda"), state, self._expected, strict=False):
            if not now.equal(expected):
                seed = torch.Generator(device).set_state(now).initial_seed()
                fresh = torch.Generator(device).manual_seed(seed).get_state()
                self.recording.drew_unseen |= not now.equal(fresh)
