"""The oracle sees one device, so that a module which asks about its world can be both sides."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F

from parcheck.hooks import patches, torch_private

_ANSWERS: dict[Any, Any] = {
    dist.is_initialized: lambda: False,
    dist.get_world_size: lambda group=None: 1,
    dist.get_rank: lambda group=None: 0,
}
_VARIABLES = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "RANK": "0"}


@contextmanager
def alone() -> Iterator[None]:
    """Make torch.distributed and the environment report a world of one.

    The functions' code is swapped and not their names, which may have been imported already.
    """
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    with ExitStack() as stack:
        for function, answer in _ANSWERS.items():
            stack.callback(patches.replace(function, "__code__", answer.__code__).undo)
        # context_parallel, for one, replaces it for the whole process.
        stack.callback(patches.replace(F, "scaled_dot_product_attention", torch_private.SDPA).undo)
        stack.callback(os.environ.update, variables)
        os.environ.update({name: _VARIABLES[name] for name in variables})
        yield
