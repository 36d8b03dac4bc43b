"""A tensor kept as the steps that initialise it, from which any piece of it can be made.

torch's CPU generator cannot skip ahead. So a random step is replayed whole, a chunk at a time, and
a rank keeps the elements that are its own: it spends the full tensor's time, but not its memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# normal_ works in blocks of 16 and draws again for a ragged end. Chunks give the same bits as one
# call if each is a multiple of 16, but the last, which must be no shorter than 16.
CHUNK = 2**15


class Piece(NamedTuple):
    """Of every `period` elements of the flat tensor, the `width` that begin at `offset`."""

    period: int
    offset: int
    width: int

    def before(self, index: int) -> int:
        """How many of the elements before `index` are in the piece."""
        periods, rest = divmod(index, self.period)
        return periods * self.width + min(max(rest - self.offset, 0), self.width)

    def select(self, chunk: Tensor, start: int) -> Tensor:
        place = torch.arange(start, start + len(chunk), device="cpu").remainder_(self.period)
        return chunk[(place >= self.offset) & (place < self.offset + self.width)]


@dataclass(frozen=True)
class InitStep:
    """An in-place operation on the flat elements from `start` to `stop`."""

    start: int
    stop: int
    apply: Callable[..., Tensor]
    random_state: Tensor | None = None  # of the generator before it, if it draws

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> Iterator[tuple[int, Tensor]]:
        start = self.start
        while start < self.stop:
            length = CHUNK if self.stop - start >= CHUNK + 16 else self.stop - start
            chunk = torch.empty(length, dtype=dtype, device="cpu")
            yield start, self.apply(chunk, generator=generator)
            start += length


@dataclass
class Recipe:
    numel: int
    dtype: torch.dtype
    steps: list[InitStep] = field(default_factory=list)
    made: Tensor | None = None
    """The flat tensor, once something has needed all of it. The steps are then out of date."""

    def add(self, step: InitStep, overwrites: bool) -> None:
        if overwrites and step.stop - step.start == self.numel:
            self.steps.clear()
        self.steps.append(step)

    def whole(self) -> Tensor:
        if self.made is None:
            self.made = self.make(Piece(self.numel, 0, self.numel))
        return self.made

    def make(self, piece: Piece) -> Tensor:
        """The elements of `piece`, flat."""
        values = torch.zeros(piece.before(self.numel), dtype=self.dtype, device="cpu")
        for step in self.steps:
            if step.random_state is None:
                step.apply(values[piece.before(step.start) : piece.before(step.stop)])
                continue
            generator = torch.Generator().set_state(step.random_state)
            for start, chunk in step.draw(self.dtype, generator):
                own = values[piece.before(start) : piece.before(start + len(chunk))]
                if len(own):
                    own.copy_(chunk if len(own) == len(chunk) else piece.select(chunk, start))
        return values
