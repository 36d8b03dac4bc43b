"""Parameters cut on one dimension, as `torch.chunk` cuts: the last pieces may be short or empty."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcheck.kernels.agreement import warn_of_unequal_seeds
from parcheck.kernels.sharded_init.deferred import Deferred, Deferring
from parcheck.kernels.sharded_init.recipe import Piece

Model = TypeVar("Model", bound=nn.Module)


class Sharding(NamedTuple):
    """A parameter's `.sharding`: its full shape, and the dimension that is cut, if one is."""

    shape: tuple[int, ...]
    dim: int | None

    @classmethod
    def of(cls, shape: tuple[int, ...], dim: int | None) -> Sharding:
        if dim is not None and not -len(shape) <= dim < len(shape):
            raise ValueError(f"cannot shard a parameter of shape {tuple(shape)} on dim {dim}")
        return cls(tuple(shape), None if dim is None else dim % len(shape))

    def span(self, dim: int, rank: int, world: int) -> tuple[int, int]:
        """The start and the length of a rank's piece along `dim`."""
        size = self.shape[dim]
        if dim != self.dim:
            return 0, size
        chunk = -(-size // world)
        start = min(rank * chunk, size)
        return start, min(chunk, size - start)

    def local_shape(self, rank: int, world: int) -> list[int]:
        return [self.span(dim, rank, world)[1] for dim in range(len(self.shape))]

    def cut(self, tensor: Tensor, rank: int, world: int) -> Tensor:
        if self.dim is None:
            return tensor
        return tensor.narrow(self.dim, *self.span(self.dim, rank, world))


def build_sharded(
    build: Callable[[], Model],
    dim: int | Callable[[str], int | None] = 0,
    *,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> Model:
    """This rank's shard of `build().to(device, dtype)`, bit for bit, without allocating the rest.

    `build` makes the model on the CPU, and every rank must be seeded alike. `dim` is the dimension
    to cut, or a function from a parameter's name to it, with None to replicate. Buffers and scalars
    are replicated, and tied parameters stay one object. No tensor is communicated.
    """
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    warn_of_unequal_seeds(group)
    with Deferring():
        model = build()

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    built: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter not in built:
            wanted = dim(name) if callable(dim) else dim
            sharding = Sharding.of(parameter.shape, wanted if parameter.dim() else None)
            shard = placed(_shard_of(parameter.detach(), sharding, rank, world))
            built[parameter] = nn.Parameter(shard, parameter.requires_grad)
            vars(built[parameter])["sharding"] = sharding
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, built[parameter])
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, placed(_real(buffer)))
        for name, value in list(vars(module).items()):
            if isinstance(value, Deferred):
                setattr(module, name, value.real_tensor())
    return model


def _real(tensor: Tensor) -> Tensor:
    return tensor.real_tensor() if isinstance(tensor, Deferred) else tensor


def _shard_of(tensor: Tensor, sharding: Sharding, rank: int, world: int) -> Tensor:
    if isinstance(tensor, Deferred) and tensor.is_pending:
        dim = sharding.dim or 0
        start, length = sharding.span(dim, rank, world)
        inner = math.prod(tensor.shape[dim + 1 :])
        piece = Piece(tensor.shape[dim] * inner, start * inner, length * inner)
        return tensor.recipe.make(piece).view(sharding.local_shape(rank, world))
    return sharding.cut(_real(tensor), rank, world).clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def reshard(
    parameter: nn.Parameter, dim: int | None, group: dist.ProcessGroup | None = None
) -> None:
    """Shard a parameter and its gradient on `dim`, or replicate them if it is None.

    It works in place, so ties hold. A parameter with no `.sharding` is taken to be replicated.
    """
    source = getattr(parameter, "sharding", Sharding(tuple(parameter.shape), None))
    target = Sharding.of(source.shape, dim)
    held = source.local_shape(dist.get_rank(group), dist.get_world_size(group))
    if held != list(parameter.shape):
        raise ValueError(
            f"this rank's piece of {source} would have shape {tuple(held)}, not "
            f"{tuple(parameter.shape)}: pass the group that the parameter was sharded over"
        )
    if target != source:
        gradient, parameter.grad = parameter.grad, None
        parameter.data = _move(parameter.data, source, target, group)
        if gradient is not None:
            parameter.grad = _move(gradient, source, target, group)
    vars(parameter)["sharding"] = target


def _move(
    local: Tensor, source: Sharding, target: Sharding, group: dist.ProcessGroup | None
) -> Tensor:
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    if source.dim is None:
        return target.cut(local, rank, world).clone(memory_format=torch.contiguous_format)
    outgoing = [target.cut(local, peer, world).reshape(-1) for peer in range(world)]
    outline = torch.empty(target.local_shape(rank, world), device="meta")
    shapes = [source.cut(outline, peer, world).shape for peer in range(world)]
    counts = [shape.numel() for shape in shapes]
    received = local.new_empty(sum(counts))
    dist.all_to_all_single(
        received, torch.cat(outgoing), counts, [len(piece) for piece in outgoing], group=group
    )
    pieces = zip(received.split(counts), shapes, strict=True)
    return torch.cat([piece.view(shape) for piece, shape in pieces], source.dim)
