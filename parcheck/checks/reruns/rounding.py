"""Finds where a rerun rounds to 16 bits or makes a discrete choice, and undoes one or the other."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parcheck.diagnose.from_reruns.operations import site_of
from parcheck.diagnose.from_reruns.requests import Change
from parcheck.layouts import trees
from parcheck.oracle.precision import at_least

_CHOICES = {"topk", "argmax", "argmin", "argsort", "gt", "ge", "lt", "le"}


class RerunPrecision(TorchFunctionMode):
    """`earlier` are the choices of the last wide rerun, which `change` may ask to make again."""

    def __init__(self, change: Change, earlier: Sequence[Tensor]):
        super().__init__()
        self._change = change
        self._earlier: Iterator[Tensor] = iter(earlier if change.same_choices else ())
        self.choices: list[Tensor] = []
        self.casts: dict[str, None] = {}  # the lines at which 16-bit values are first made

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        change, kwargs = self._change, kwargs or {}
        with ExitStack() as stack:
            if change.wide or (change.wide_at and change.wide_at == site_of(sys._getframe())):
                stack.enter_context(at_least(torch.float32))
                for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    stack.enter_context(torch.autocast(device, enabled=False))
            result = func(*args, **kwargs)
        # `type_as` and its like take only their first argument's values.
        source = next(iter(trees.leaves(args).values()), None)
        if _is_narrow(result) and not _is_narrow(source):
            self.casts[site_of(sys._getframe())] = None
        name = getattr(func, "__name__", "").strip("_")
        if name not in _CHOICES or type(source) is not Tensor or not source.is_floating_point():
            return result
        self.choices.append((result[1] if name == "topk" else result).clone())
        if (chosen := next(self._earlier, None)) is None:
            return result
        if name != "topk":
            return chosen
        dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        return type(result)((source.gather(dim, chosen), chosen))


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
