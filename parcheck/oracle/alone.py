"""The oracle sees one device, so that a module which asks about its world can be both sides."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_ANSWERS: dict[Any, Any] = {
    dist.is_initialized: lambda: False,
    dist.get_world_size: lambda group=None: 1,
    dist.get_rank: lambda group=None: 0,
}
_VARIABLES = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "RANK": "0"}


@contextmanager
def alone() -> Iterator[None]:
    """The functions' code is swapped and not their names, which may have been imported already."""
    codes = {function: function.__code__ for function in _ANSWERS}
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        for function, answer in _ANSWERS.items():
            function.__code__ = answer.__code__
        os.environ.update({name: _VARIABLES[name] for name in variables})
        yield
    finally:
        for function, code in codes.items():
            function.__code__ = code
        os.environ.update(variables)
