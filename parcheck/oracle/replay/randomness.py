"""torch's generators during a run of the oracle, which may draw nothing that is not replayed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parcheck.hashing import digest
from parcheck.hooks import torch_private
from parcheck.oracle.replay.deviations import Site
from parcheck.oracle.replay.draws import random_state, set_random_state

_FIRST_SEED = 0x5EED_0000_0000  # far from any that a user would type


class Generators:
    """A replayed draw takes a ticket: the state of the generators, which it then moves on.

    So code that restores the generators to draw the same again, as recomputation does, gets the
    same ticket. Any state that no ticket led to shows that something else has drawn.

    `lasting` are the oracle's own `Generator`s that outlive a run. Each step finds them in another
    state, as if they had gone on, and each run leaves them as they were.
    """

    def __init__(self, step: int, lasting: Iterable[torch.Generator] = ()):
        self._step, self._seed = step, _FIRST_SEED + step
        self.lasting = set(lasting)
        self._left: dict[torch.Generator, Tensor] = {}  # as the forward pass left them
        self._found: dict[torch.Generator, Tensor] = {}
        self._state = [torch.Generator().manual_seed(self._seed).get_state()]
        self._known: set[str] = set()
        self.moved = False  # by other means than tickets
        self.reseeded = False

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put these generators in place of the user's, which are restored afterwards."""
        before = random_state()
        set_random_state(self._state)
        self._known.add(state_digest(random_state()))
        self._found = {own: own.get_state() for own in self.lasting}
        for own in self.lasting:
            if own in self._left:
                own.set_state(self._left[own])
            elif self._step > 1:
                own.manual_seed(own.initial_seed() ^ self._seed)
        try:
            yield
            self._inspect()
        finally:
            for own, state in self._found.items():
                self._left[own] = own.get_state()
                own.set_state(state)
            self._state = random_state()[:1]
            set_random_state(before)

    def ticket(self, own: torch.Generator | None) -> str:
        """The caller must `advance` its `own` generator, unless it really draws from it."""
        if own is not None:
            self._found.setdefault(own, own.get_state())
            return state_digest([own.get_state()])
        self._inspect()
        ticket = state_digest([torch.get_rng_state()])
        torch.rand((), device="cpu", dtype=torch.float32)
        self._known.add(state_digest(random_state()))
        return ticket

    def advance(self, own: torch.Generator | None) -> None:
        if own is not None:
            torch.rand((), generator=own, device=own.device, dtype=torch.float32)

    def _inspect(self) -> None:
        if torch.initial_seed() != self._seed:
            self.reseeded = True
        elif state_digest(random_state()) not in self._known:
            self.moved = True


def state_digest(state: list[Tensor]) -> str:
    return digest(torch.cat(state))


class DrawFinder(torch_private.DispatchMode):
    """Finds the first random operation that reaches torch, by the tag that they all carry."""

    def __init__(self, names: dict[int, str]):
        super().__init__()
        self._names = names
        self.found = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.found or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        before = state_digest(random_state())
        result = func(*args, **kwargs)
        if state_digest(random_state()) != before or kwargs.get("generator") is not None:
            self.found = f"{func.overloadpacket.__name__} {Site.here(self._names)}"
        return result
