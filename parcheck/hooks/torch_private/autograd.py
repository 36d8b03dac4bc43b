"""What autograd is doing, and its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from parcheck.hooks.patches import wrap

_C: Any = torch._C
ENGINE_FRAME = "_engine_run_backward"


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def in_custom_forward() -> bool:
    """Whether an autograd.Function's forward is running, which turns forward gradients off."""
    return not _C._is_fwd_grad_enabled()


def current_node() -> Any:
    return _C._current_autograd_node()


def autograd_node() -> tuple[int, bool]:
    """The number of the node that is running in backward (True), or else of the newest."""
    if (node := current_node()) is not None:
        return node._sequence_nr(), True
    return _C._autograd._get_sequence_nr() - 1, False


def function_of(node: Any) -> type:
    """The autograd.Function whose backward this node runs."""
    return node._forward_cls


def gradient_hooks(tensor: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those that see its gradient, and those that run once it has been accumulated."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((hooks[0] or {}).values()), list((hooks[1] or {}).values())


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def ends_recomputation(error: Exception) -> bool:
    """Checkpointing raises this from inside an operation once it has all that backward needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def wrap_backward(around: Callable[..., Any]) -> None:
    for module in (torch.autograd, torch.autograd.graph):
        wrap(module, ENGINE_FRAME, around)


def enter_in_backward(mode: Any) -> None:
    """A function mode is off while it handles `backward`, and so for recomputed and custom code."""

    def around(run: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return run(*args, **kwargs)

    wrap(torch.autograd, ENGINE_FRAME, around)
