"""Every use that the harness makes of torch's private names: look here first on a new release."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def default_store() -> dist.Store:
    return c10d._get_default_store()


def gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, **where: str) -> Any:
    """A bare gloo backend that listens on the `hostname` or `interface` given."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [
        backend.create_device(**where) if where else backend.create_default_device()
    ]
    options._timeout = timeout
    options._threads = 1
    return backend(store, rank, size, options)


def backward(roots: list[torch.Tensor], seeds: list[torch.Tensor]) -> None:
    """torch.autograd.backward, but function modes stay on for custom and recomputed code."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
