"""The dtypes in which the kernels compute."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast casts a matmul's inputs: it does not reach a hand-written backward."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(t if t.dtype == torch.float64 else t.to(dtype) for t in tensors)
