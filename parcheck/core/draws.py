"""The random draws and discrete choices that a rank made in one pass: plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Event:
    """One draw or choice on one rank. `outcome` has a row for each row of `values`."""

    kind: str
    values: Tensor
    outcome: Tensor
    line: str
    is_draw: bool = False
    is_dropout: bool = False
    parameters: list[float] = field(default_factory=list)  # of a draw's distribution
    state: str = ""  # a digest of the generator before a draw from it
    recomputed: bool = False  # a draw in the backward pass, which must repeat an earlier one


@dataclass
class Recording:
    """One rank's pass."""

    rank: int = 0
    events: list[Event] = field(default_factory=list)
    is_whole: bool = True  # or else some draws were too large to keep
    drew_unseen: bool = False  # random numbers were also drawn in a way that was not recorded
