"""Try variations of one test until one fails in silence, confirm it, and shrink it."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Generic, Literal, TypeVar

from msgspec.structs import replace

from parcheck.explore.variation import VALUES, InputOutline, Variation
from parcheck.results import Cause

T = TypeVar("T")
_WORLDS = (3, 2, 4)  # 3 first: few sizes divide by it, and a rank's two neighbours differ
_MOST_SHRINKS = 16
_MOST_SLOW_SHRINKS = 3  # that end in a deadlock: each takes seconds, and a new pool of ranks


@dataclass
class Trial(Generic[T]):
    """What one variation did.

    `dropped`: the oracle or a layout does not take it. `imprecise`: its error is shown to be
    rounding. `slight`: its error is small, but not shown to be.
    """

    result: Literal["passed", "dropped", "loud", "imprecise", "slight", "silent"]
    cause: str = ""
    words: str = ""
    outline: InputOutline = field(default_factory=InputOutline)
    details: T | None = None


@dataclass
class Explorer(Generic[T]):
    """Searches one test's variations, each tried by `run`. `mesh` has the test's own axes."""

    run: Callable[[Variation], Trial[T]]
    mesh: tuple[int, ...]
    outline: InputOutline
    kinds: Collection[str]
    tries: int
    seed: str
    tried: dict[Variation, Trial[T]] = field(default_factory=dict)

    def find(self) -> Variation | None:
        for variation in self._variations():
            if len(self.tried) >= self.tries:
                break
            if self._trial(variation).result == "silent" and self._is_confirmed(variation):
                return variation
        return None

    def shrink(self, found: Variation) -> Variation:
        """The smallest world and lengths that still fail, but never losing a named cause."""
        start = len(self.tried)

        def keeps(smaller: Variation) -> bool:
            later = list(self.tried.values())[start:]
            slow = sum(each.cause == Cause.DEADLOCK for each in later)
            if smaller not in self.tried and (
                len(later) >= min(self.tries, _MOST_SHRINKS) or slow >= _MOST_SLOW_SHRINKS
            ):
                return False
            trial, named = self._trial(smaller), self._trial(found).cause != Cause.UNEXPLAINED
            return trial.result == "silent" and (trial.cause != Cause.UNEXPLAINED or not named)

        mesh = found.mesh or self.mesh
        smallest = tuple(min(size, 2) for size in mesh)
        candidate = replace(found, mesh=() if smallest == self.mesh else smallest)
        if smallest != mesh and keeps(candidate):
            found, mesh = candidate, smallest
        # Ranks that ended in a deadlock have reported nothing.
        for length in sorted(self._trial(found).outline.lengths or self.outline.lengths)[::-1]:
            now, world = dict(found.lengths).get(length, length), math.prod(mesh)
            for shorter in sorted({world, world + 1, 2 * world, 2 * world + 1, now // 4, now // 2}):
                lengths = tuple((dict(found.lengths) | {length: shorter}).items())
                if 1 < shorter < now and keeps(candidate := replace(found, lengths=lengths)):
                    found = candidate
                    break
        return found

    def condition(self, found: Variation) -> str:
        """What it takes, as far as the variations that were tried can tell."""
        if found.values:
            return f"with {VALUES[found.values]}"
        if not found.lengths:
            world = "x".join(map(str, found.mesh))
            return f"at world {world}" if found.mesh else "with other random values"
        if len(self.mesh) == 1:
            for old, new in found.lengths:
                if self._fails_on_remainders(old):
                    return f"whenever the length (now {old}) does not divide by the world"
                if new < math.prod(found.mesh or self.mesh):
                    return f"when the length (now {old}) is {new}, below the world"
        return "when " + " and ".join(f"a length of {old} is {new}" for old, new in found.lengths)

    def _fails_on_remainders(self, length: int) -> bool:
        """Whether the trials failed just where this length did not divide by the world."""
        failures = set()
        for each, trial in {Variation(): Trial[T]("passed"), **self.tried}.items():
            if each.values or trial.result not in ("passed", "silent"):
                continue
            now, world = dict(each.lengths).get(length, length), math.prod(each.mesh or self.mesh)
            if bool(now % world) != (trial.result == "silent"):
                return False
            if trial.result == "silent":
                failures.add((now, world))
        return len(failures) > 1

    def _trial(self, variation: Variation) -> Trial[T]:
        if variation not in self.tried:
            self.tried[variation] = self.run(variation)
        return self.tried[variation]

    def _is_confirmed(self, variation: Variation) -> bool:
        """Whether it fails on other values too. A mere change of seed gets a few chances."""
        draws = range(variation.draw + 1, variation.draw + (4 if variation.draw else 2))
        return any(self._trial(replace(variation, draw=n)).result == "silent" for n in draws)

    def _variations(self) -> Iterator[Variation]:
        """List the variations. Kinds take turns, likeliest first, so that few tries cover all."""
        values = [Variation(values=kind) for kind in VALUES if kind in self.outline.values]
        by_kind = {
            "sizes": list(self._sizes()),
            "values": [*values, Variation(draw=1), Variation(draw=2)],
            "worlds": [Variation(mesh=mesh) for mesh in self._meshes()],
        }
        chosen = [each for kind, each in by_kind.items() if kind in self.kinds]
        yield from (each for turn in zip_longest(*chosen) for each in turn if each is not None)
        # Then pairs: a fault may need both a third rank and a remainder.
        pairs = [
            Variation(a.mesh or b.mesh, a.lengths or b.lengths, a.values or b.values)
            for at, first in enumerate(chosen)
            for second in chosen[at + 1 :]
            for a in first
            for b in second
            if not (a.draw or b.draw)
        ]
        yield from random.Random(self.seed).sample(pairs, len(pairs))

    def _sizes(self) -> Iterator[Variation]:
        lengths, world = self.outline.lengths, math.prod(self.mesh)
        # Split lengths first. Where nothing is split, the code under test may do the cutting.
        order = sorted(lengths, key=lambda length: (lengths[length] == 1, -length))
        choices = [
            [(n, new) for new in dict.fromkeys([n - 1, ranks - 1, 1, ranks + 1]) if 0 < new < n]
            for n in order
            for ranks in [lengths[n] if lengths[n] > 1 else world]
        ]
        for turn in zip_longest(*choices):
            yield from (Variation(lengths=(each,)) for each in turn if each is not None)

    def _meshes(self) -> list[tuple[int, ...]]:
        if len(self.mesh) == 1:
            return [(world,) for world in _WORLDS if (world,) != self.mesh]
        # Axes of unequal sizes show where one is taken for another.
        grown = [(*self.mesh[:at], 3, *self.mesh[at + 1 :]) for at in range(len(self.mesh))]
        return [mesh for mesh in dict.fromkeys([self.mesh[::-1], *grown]) if mesh != self.mesh]
