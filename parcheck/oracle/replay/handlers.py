"""From torch's functions to draws and choices, for the ranks and for the oracle alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from parcheck.hooks import torch_private
from parcheck.hooks.interception import Handler, Interception, noting_tensors
from parcheck.oracle.precision import is_fp8
from parcheck.oracle.replay import choices, draws, fillings, recurrent

_READERS = choices.READERS | draws.READERS | fillings.READERS
_CASTS = set(choices.CASTS)
_RECENT = 3  # calls, among whose tensors a filling looks for its anchor

Call = Callable[[], Any]


class Listener:
    """Hears each draw and choice. `call()` makes it as written, by way of `fallback` handlers."""

    def on_draw(self, draw: draws.Draw, call: Call) -> Any:
        raise NotImplementedError

    def on_choice(self, choice: choices.Choice, call: Call) -> Any:
        raise NotImplementedError

    def interception(self, fallback: Mapping[Any, Handler]) -> Interception:
        recent = deque[Tensor](maxlen=_RECENT)
        handle = partial(self._handle, fallback, recent)
        by_layer = partial(recurrent.by_layer, partial(handle, F.dropout))
        handlers = dict.fromkeys(_READERS, handle) | dict.fromkeys(recurrent.STACKS, by_layer)
        return Interception({**fallback, **handlers}, noting_tensors(recent))

    def _handle(
        self,
        fallback: Mapping[Any, Handler],
        recent: Iterable[Tensor],
        function: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        inner = partial(fallback[function], function) if function in fallback else function
        try:
            with torch_private.no_torch_function():
                operation = _READERS[function](inner, *args, **kwargs)
                if isinstance(operation, fillings.Filling):
                    operation.find_anchor(recent)
        except (
            TypeError,
            ValueError,
            LookupError,
        ):  # a rare spelling, or an error for torch to word
            operation = None
        call = partial(inner, *args, **kwargs)
        if isinstance(operation, draws.Draw):
            operation.generator = kwargs.get("generator")
            return self.on_draw(operation, call)
        if isinstance(operation, choices.Choice):
            return self.on_choice(operation, call)
        result = call()
        if function in _CASTS and is_fp8(args[0].dtype) and _is_upcast(result):
            choices.round_gradient(result, args[0].dtype)
        return result


def _is_upcast(result: Any) -> bool:
    return isinstance(result, Tensor) and result.requires_grad and not is_fp8(result.dtype)
