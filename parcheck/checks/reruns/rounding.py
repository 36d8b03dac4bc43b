"""Finds the lines at which a rerun rounds to 16 bits, and undoes that rounding on request."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parcheck.diagnose.from_reruns.operations import site_of
from parcheck.diagnose.from_reruns.requests import Change
from parcheck.hooks.interception import Interception, without_autocast
from parcheck.layouts import trees
from parcheck.oracle.precision import HALVES, at_least


def watching_casts(change: Change, casts: dict[str, None]) -> Interception:
    """A mode that widens what `change` asks for, and adds to `casts` each line that narrows."""

    def handle(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if change.wide or (change.wide_at and change.wide_at == site_of(sys._getframe())):
            with at_least(torch.float32), without_autocast():
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        # `type_as` and its like take only their first argument's values.
        source = next(iter(trees.leaves(args).values()), None)
        if _is_narrow(result) and not _is_narrow(source):
            casts[site_of(sys._getframe())] = None
        return result

    return Interception({}, handle)


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALVES
