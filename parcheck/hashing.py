"""A tensor's raw bytes, and the hash by which equal tensors are recognised."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

_BLOCK, _BLOCKS_AT_ONCE = 4096, 4096


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's memory as flat uint8. It is a view if the tensor is contiguous."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)  # one element keeps any stride


def digest(tensor: Tensor) -> str:
    """Hex digits that are equal for tensors of the same shape, dtype, bits and kind of device."""
    data = bytes_of(tensor)
    if data.device.type != "cpu" and len(data) > 16 * _BLOCK:
        data = bytes_of(_fold(data))
    hashed = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    hashed.update(data.cpu().numpy().data)
    return hashed.hexdigest()


def _fold(data: Tensor) -> Tensor:
    """A random linear hash of each block, so that a GPU tensor need not be copied to the host."""
    sums = []
    for part in data.split(4 * _BLOCK * _BLOCKS_AT_ONCE):
        words = F.pad(part, (0, -len(part) % (4 * _BLOCK))).view(torch.int32).view(-1, _BLOCK)
        sums.append((words * _multipliers(data.device)).sum(1))
    return torch.cat(sums)


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_BLOCK,), generator=generator, device="cpu") * 2 + 1).to(device)
