"""Step into a few of torch's functions, and let all others through."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parcheck.hooks import dynamo, torch_private

Handler = Callable[..., Any]
"""Called as `handler(function, *args, **kwargs)` in place of the function."""

# A mode is off inside the function that it was handed, and these have much going on inside.
_COMPOSITE = {
    F.multi_head_attention_forward,
    F.gumbel_softmax,
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
}


class Interception(TorchFunctionMode):
    """Hands calls of torch's functions to their `handlers`, and all other calls to `default`.

    It stays on in a backward pass, and so do the modes that were entered before it. Code that
    torch.compile traces is left as it is, so its calls go unseen.
    """

    def __init__(self, handlers: Mapping[Any, Handler], default: Handler | None = None):
        super().__init__()
        self._handlers, self._default = handlers, default

    @dynamo.only_inlined
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            if handler := self._handlers.get(func):
                return handler(func, *args, **kwargs)
            if func in _COMPOSITE and set(types) <= {Tensor}:
                with self:
                    return _opened(func)(*args, **kwargs)
            if self._default is not None:
                return self._default(func, *args, **kwargs)
        return func(*args, **kwargs)


def noting_tensors(recent: deque[Tensor]) -> Handler:
    """Make a handler that passes calls on, and puts the tensor of each in front of `recent`."""

    def pass_on(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if args and isinstance(args[0], Tensor):
            recent.appendleft(args[0])
        return function(*args, **kwargs)

    return pass_on


def _opened(function: Any) -> Callable[..., Any]:
    """A copy that runs its own body, where the original would hand itself to the mode again."""
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = FunctionType(
        function.__code__, function.__globals__ | never, None, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def aside() -> Iterator[None]:
    """Hide our own arithmetic, in the midst of the user's, from modes, autograd and autocast."""
    with torch_private.no_modes(), torch.no_grad(), without_autocast():
        yield
