"""One way to vary a test, and what a test's inputs offer to vary. Knows no torch."""

from __future__ import annotations

import math
import re

from msgspec import Struct, field

from parcheck.errors import UsageError

KINDS = ("sizes", "values", "worlds")
VALUES = {
    "repeated": "integers that all repeat their least value, so that some rank gets none",
    "repeated-high": "integers that all repeat their largest value, so that some rank gets none",
    "masked": "no unmasked token in the first shard",
    "large": "large values",
    "negative": "values that are all negative",
    "very-negative": "values that are all far below zero",
    "by-shard": "values of another size in each shard",
    "strided": "inputs that are slices of wider tensors",
    "strided-gradient": "a grad_output that is a slice of a wider tensor",
    "transposed": "inputs whose dimensions lie in memory in the opposite order",
    "transposed-gradient": "a grad_output whose dimensions lie in memory in the opposite order",
    "expanded-gradient": "a grad_output that is one value expanded, as that of a sum is",
}
_LARGEST_WORLD = 1024


class Variation(Struct, frozen=True):
    """The defaults leave the test as it was written."""

    mesh: tuple[int, ...] = ()  # the size of each of the test's axes
    lengths: tuple[tuple[int, int], ...] = ()  # every dimension of the first length gets the second
    values: str = ""  # a key of VALUES
    draw: int = 0  # added to the seed
    in_float64: bool = False  # a control, which is never a finding and so has no spelling

    def __str__(self) -> str:
        words = [f"world={'x'.join(map(str, self.mesh))}"] if self.mesh else []
        words += [f"{old}={new}" for old, new in self.lengths]
        if self.values:
            words.append(f"values={self.values}")
        if self.draw or not words:
            words.append(f"draw={self.draw}")
        return ",".join(words)

    def describe(self) -> str:
        words = [f"world {'x'.join(map(str, self.mesh))}"] if self.mesh else []
        words += [f"lengths of {old} cut to {new}" for old, new in self.lengths]
        if self.values:
            words.append(VALUES[self.values])
        if self.draw:
            words.append("other random values")
        return ", ".join(words) or "the test as written"

    @classmethod
    def parse(cls, text: str) -> Variation:
        mesh, lengths, values, draw = (), [], "", 0
        for part in filter(None, re.sub(r"\s", "", text.lower()).split(",")):
            key, _, value = part.partition("=")
            if key == "world" and re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3})*", value, re.ASCII):
                mesh = tuple(map(int, value.split("x")))  # type: ignore[assignment]
            elif key == "values" and value in VALUES:
                values = value
            elif key == "draw" and re.fullmatch(r"\d{1,9}", value, re.ASCII):
                draw = int(value)
            elif re.fullmatch(r"\d{1,12}=[1-9]\d{0,11}", part, re.ASCII) and int(value) <= int(key):
                lengths.append((int(key), int(value)))
            else:
                raise UsageError(
                    f"{part!r} is no part of a variation. Write it as in "
                    f"world=2x3,48=47,values=large,draw=1, with values from {', '.join(VALUES)}"
                )
        if math.prod(mesh) > _LARGEST_WORLD:
            raise UsageError(f"a variation's world is at most {_LARGEST_WORLD}")
        return cls(mesh, tuple(lengths), values, draw)


class InputOutline(Struct):
    """What the checks of one test were given."""

    # Each length that can be cut, and over how many ranks it is split: 1 if it is not.
    lengths: dict[int, int] = field(default_factory=dict)
    values: set[str] = field(default_factory=set)  # the keys of VALUES that would change something
