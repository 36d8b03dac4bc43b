"""Flat shards: a tensor flattened, padded with zeros to a multiple of W, and cut into W rows."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def shard_length(tensor: Tensor, world: int) -> int:
    return -(-tensor.numel() // world)


def shard_of(tensor: Tensor, rank: int, world: int) -> Tensor:
    """A copy of one rank's shard."""
    length = shard_length(tensor, world)
    own = tensor.detach().reshape(-1)[rank * length : (rank + 1) * length]
    return torch.cat([own, own.new_zeros(length - len(own))])


class Bucket:
    """Tensors that travel in one collective, as a matrix whose row r has rank r's shard of each."""

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup | None):
        self.tensors = tensors
        self.group = group
        self.world = dist.get_world_size(group)
        self.lengths = [shard_length(tensor, self.world) for tensor in tensors]

    def pack(self, values: Sequence[Tensor | None]) -> Tensor:
        """The matrix of one value for each tensor, where None stands for zeros."""
        matrix = self.tensors[0].new_zeros(self.world, sum(self.lengths))
        for value, rows in zip(values, matrix.split(self.lengths, dim=1), strict=True):
            if value is not None and value.numel():
                flat = value.reshape(-1)
                whole_rows, rest = divmod(len(flat), rows.shape[1])
                rows[:whole_rows] = flat[: len(flat) - rest].view(whole_rows, rows.shape[1])
                if rest:
                    rows[whole_rows, :rest] = flat[-rest:]
        return matrix

    def unpack(self, matrix: Tensor) -> list[Tensor]:
        return [
            rows.reshape(-1)[: tensor.numel()].view(tensor.shape)
            for tensor, rows in zip(self.tensors, matrix.split(self.lengths, dim=1), strict=True)
        ]

    def gather(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """The full values of which every rank gives its shards."""
        row = torch.cat(list(shards))
        matrix = row.new_empty(self.world * len(row))
        _all_gather(matrix, row, group=self.group)
        return self.unpack(matrix.view(self.world, len(row)))


def fill_buckets(
    tensors: Iterable[Tensor], capacity: int, group: dist.ProcessGroup | None
) -> list[Bucket]:
    """Runs of one dtype and at most `capacity` bytes. A larger tensor travels alone."""
    runs: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not runs or tensor.dtype != runs[-1][0].dtype or size + tensor.nbytes > capacity:
            runs.append([])
            size = 0
        runs[-1].append(tensor)
        size += tensor.nbytes
    return [Bucket(run, group) for run in runs]
