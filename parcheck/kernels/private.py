"""Every use that the kernels make of torch's private names: look here first on a new release.

scaled_dot_product_attention hides the log-sum-exp that ring attention merges by, so this calls the
fused kernels beneath it. All tensors are contiguous, with as many key heads as query heads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

aten = torch.ops.aten

# For sharded init's tensors with no memory.
TO_COPY = aten._to_copy.default
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl

Backward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]
"""(grad, query, key, value, out, lse) to the gradients of query, key and value."""

Attended = tuple[Tensor, Tensor, Backward]
"""The output, its (batch, heads, rows) log-sum-exp, and a backward that keeps no large tensor."""

Kernel = Callable[[Tensor, Tensor, Tensor, bool, float], Attended]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Kernel | None:
    """The kernel that scaled_dot_product_attention would train with, if that is a fused one."""
    # Some kernels run forward at head sizes at which they cannot run backward.
    with torch.enable_grad():
        trained = query if query.is_inference() else query.detach().requires_grad_()
        choice = torch._fused_sdp_choice(trained, key, value, is_causal=causal)
    kernels: dict[tuple[str, int], Kernel] = {
        ("cpu", SDPBackend.FLASH_ATTENTION.value): _cpu_flash,
        ("cuda", SDPBackend.FLASH_ATTENTION.value): _flash,
        ("cuda", SDPBackend.CUDNN_ATTENTION.value): _cudnn,
        ("cuda", SDPBackend.EFFICIENT_ATTENTION.value): _efficient,
    }
    return kernels.get((query.device.type, choice))


def _cpu_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    options = {"dropout_p": 0.0, "is_causal": causal, "scale": scale}
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
    return out, lse, partial(aten._scaled_dot_product_flash_attention_for_cpu_backward, **options)


def _flash(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    out, lse, *state, _ = aten._scaled_dot_product_flash_attention(
        query, key, value, 0.0, causal, scale=scale
    )
    *lengths, seed, offset = state

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, 0.0, causal, seed, offset, scale=scale
        )

    return out, lse, backward


def _cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    out, lse, *state, _ = aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, 0.0, causal, scale=scale
    )
    *lengths, seed, offset = state
    lse_shape = lse.shape  # with a trailing 1 in some releases

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        *others, lse = tensors
        return aten._scaled_dot_product_cudnn_attention_backward(
            *others, lse.view(lse_shape), seed, offset, None, *lengths, 0.0, causal, scale=scale
        )

    return out, lse.reshape(query.shape[:3]), backward


def _efficient(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Attended:
    out, lse, seed, offset = aten._scaled_dot_product_efficient_attention(
        query, key, value, None, True, 0.0, causal, scale=scale
    )
    rows = query.size(2)
    padding = lse.size(2) - rows

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        *inputs, out, lse = tensors
        # The kernel ignores the stride of out's rows, and reads lse 32 rows at a time.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        lse = F.pad(lse, (0, padding), value=torch.inf)
        wanted = [True, True, True, False]
        return aten._scaled_dot_product_efficient_attention_backward(
            *inputs, None, out, lse, seed, offset, 0.0, wanted, causal, scale=scale
        )[:3]

    return out, lse[:, :, :rows], backward
