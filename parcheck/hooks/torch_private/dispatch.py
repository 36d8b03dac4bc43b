"""Seeing every operation, through a mode or through a dispatch key of our own."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils import _python_dispatch

from parcheck.hooks.torch_private.autograd import current_node, has_saved_tensor_hooks
from parcheck.hooks.torch_private.operators import custom_op_names

_C: Any = torch._C
no_torch_function = _C.DisableTorchFunction
# A dispatch key above autograd for which torch has no kernels.
_OPERATION_KEY = "DeferredInit"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first operation would spend seconds importing dynamo


@contextmanager
def no_modes() -> Iterator[None]:
    popped = (
        _python_dispatch._disable_current_modes if _C._len_torch_dispatch_stack() else nullcontext
    )
    with _C.DisableTorchFunction(), popped():
        yield


@functools.cache
def _operation_keys() -> tuple[Any, Any]:
    key = _C._dispatch_key_parse(_OPERATION_KEY)
    return key, _C.DispatchKeySet(key)


def claim_operation_key() -> Any:
    """Let every op pass through the key, for as long as the result is kept."""
    include_operation_key(False)
    _ = current_node(), has_saved_tensor_hooks(), custom_op_names(), _keys_below_operation_key()
    key, operators = _operation_keys()[0], importlib.import_module("torch._ops")
    operators._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in operators._higher_order_ops.values():
        operator.fallthrough(key)
    library = _C._dispatch_library("IMPL", "_", "")
    library.fallback_fallthrough(_OPERATION_KEY)
    return library


def intercept_operations(namespace: str, kernels: dict[str, Callable[..., Any]]) -> Any:
    """Put a kernel `(keys, *args)` on the key for each op, for as long as the result is kept."""
    library, key = _C._dispatch_library("IMPL", namespace, ""), _operation_keys()[0]
    for name, kernel in kernels.items():
        library.impl(name, key, kernel, True)
    return library


def include_operation_key(included: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(_operation_keys()[0], included)


def has_operation_key() -> bool:
    key = _operation_keys()[0]
    is_included = _C._dispatch_tls_is_dispatch_key_included(key)
    return bool(is_included and not _C._dispatch_tls_is_dispatch_key_excluded(key))


def without_operation_key() -> Any:
    return _C._ExcludeDispatchKeyGuard(_operation_keys()[1])


@functools.cache
def _keys_below_operation_key() -> Any:
    return _C._dispatch_keyset_full_after(_operation_keys()[0])


def below_operation_key(keys: Any) -> Any:
    return keys & _keys_below_operation_key()
