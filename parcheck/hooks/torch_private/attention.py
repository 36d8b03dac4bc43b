"""torch's fused attention, for the oracle's substitutes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
SDPA = _C._nn.scaled_dot_product_attention  # whatever a library has put in its place


def flex_attention_op() -> Any:
    """None until something has imported it."""
    module = sys.modules.get("torch._higher_order_ops.flex_attention")
    return getattr(module, "flex_attention", None)


def for_each_score(function: Callable[..., Any], *args: torch.Tensor) -> torch.Tensor:
    """Apply a score_mod or mask_mod of flex_attention to all the indices given."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(function, prefix=(0,) * (len(args) - 4))(*args)


def causal_bias_type() -> Any:
    """For isinstance. Importing its module would import dynamo."""
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())


def has_fused_attention(**arguments: Any) -> bool:
    """Whether scaled_dot_product_attention would keep the scores out of memory."""
    if isinstance(arguments.get("attn_mask"), causal_bias_type()):
        return arguments["query"].is_cuda and arguments["query"].dtype != torch.float64
    return torch._fused_sdp_choice(**arguments) != _C._SDPBackend.MATH.value
