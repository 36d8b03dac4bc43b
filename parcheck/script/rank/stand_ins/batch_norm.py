"""BatchNorm at one rank, as several ranks compute it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.hooks import patches
from parcheck.hooks.patches import wrap


def normalise_by_rank(shares: Callable[[], list[int]]) -> None:
    """At one rank: normalise each rank's rows on their own, as BatchNorm does on several."""

    is_synchronised = False

    def around(original: patches.Original, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = shares()
        if is_synchronised or len(rows) < 2 or len(input) % sum(rows):
            return original(input, *args, **kwargs)
        parts = input.split([count * len(input) // sum(rows) for count in rows])
        return torch.cat([original(part, *args, **kwargs) for part in parts])

    def together(original: patches.Original, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal is_synchronised
        is_synchronised = True
        try:
            return original(*args, **kwargs)
        finally:
            is_synchronised = False

    wrap(torch, "batch_norm", around)
    wrap(nn.SyncBatchNorm, "forward", together)
