"""What the catalogue's cases are built from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcheck import randomize
from parcheck.catalogue import CORRECT

M = TypeVar("M", bound=nn.Module)
Decorator = Callable[[Callable[..., None]], Callable[..., None]]

WIDTH = 24  # divides over 2, 3, 4, 6 and 8 ranks


def bug(cause: str, **where: Any) -> Decorator:
    """The test takes `faulty`. `where` pins the world or the mesh that the fault needs."""
    twins = pytest.mark.parametrize("faulty", [True, False], ids=[cause, CORRECT])
    return lambda test: twins(_on_ranks(where)(test))


def sound(**where: Any) -> Decorator:
    """Code that looks suspect, and is right."""
    once = pytest.mark.parametrize((), [()], ids=[CORRECT])
    return lambda test: once(_on_ranks(where)(test))


def _on_ranks(where: dict[str, Any]) -> Any:
    return pytest.mark.dist_test(**{"world": [2, 4], "dtype": ["float32", "bfloat16"]} | where)


def placed(ctx: Any, module: M) -> M:
    return randomize(module).to(ctx.device, ctx.dtype)


def constant(ctx: Any, *shape: int) -> Tensor:
    values: Tensor = ctx.randn(*shape, requires_grad=False)
    return values


def sum_gradients(module: nn.Module, group: Any = None, divisor: float = 1) -> None:
    for weight in module.parameters():
        assert weight.grad is not None
        dist.all_reduce(weight.grad, group=group)
        weight.grad /= divisor


def average_gradients(module: nn.Module) -> None:
    sum_gradients(module, divisor=dist.get_world_size())


def passed_on(tensor: Tensor) -> Tensor:
    """One step round the ring: the previous rank's tensor."""
    rank, world = dist.get_rank(), dist.get_world_size()
    received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    sending = dist.P2POp(dist.isend, tensor.contiguous(), (rank + 1) % world)
    receiving = dist.P2POp(dist.irecv, received, (rank - 1) % world)
    for work in dist.batch_isend_irecv([sending, receiving]):
        work.wait()
    return received
