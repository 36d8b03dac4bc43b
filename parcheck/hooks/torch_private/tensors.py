"""What a tensor is, and what its memory holds."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C
tree_map = _pytree.tree_map


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether tensors of this type pass operations on to others inside them, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def local_tensor(dtensor: Any) -> torch.Tensor:
    """As to_local, without a step in autograd's graph."""
    return dtensor._local_tensor


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values can be read: it is not traced, batched by vmap, or being captured."""
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    traced = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
    return not traced and _C._functorch.peek_interpreter_stack() is None


def version(tensor: torch.Tensor) -> int | None:
    """Rises with every write through the tensor or a view of its base."""
    return None if tensor.is_inference() else tensor._version


@functools.cache
def cpu_junk_fill() -> ctypes.c_bool:
    """The CPU allocator's switch for filling new memory: with NaN, or 1.7e308 as float64."""
    return ctypes.c_bool.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_cpu_allocator_do_junk_fill")
