"""torch's generators during a run of the oracle, which may draw nothing that is not replayed."""

from __future__ import annotations

from collections.abc import Iterator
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
    """

    def __init__(self, seed: int):
        self._seed = _FIRST_SEED + seed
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
        try:
            yield
            self._inspect()
        finally:
            self._state = random_state()[:1]
            set_random_state(before)

    def ticket(self) -> str:
        self._inspect()
        ticket = state_digest([torch.get_rng_state()])
        torch.rand((), device="cpu", dtype=torch.float32)
        self._known.add(state_digest(random_state()))
        return ticket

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
