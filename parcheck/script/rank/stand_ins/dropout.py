"""Dropout: its rates are noted, and it is switched off where two runs cannot share its masks."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parcheck.hooks import torch_private
from parcheck.script.recording import ScriptRecording

_DROPOUTS = {
    "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout",
    "feature_alpha_dropout",
}  # fmt: skip
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The place and the keyword of each function's rate.
_RATES = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    **dict.fromkeys(_RECURRENT, (5, "dropout")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


class DropoutSwitch(TorchFunctionMode):
    """torch.compile traces this mode, so it is written in what dynamo can follow."""

    def __init__(self, is_on: bool, recording: ScriptRecording):
        super().__init__()
        self.is_on, self._rates = is_on, recording.dropout_rates

    def install(self) -> None:
        self.__enter__()
        torch_private.enter_in_backward(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _RATES:
            return func(*args, **kwargs)
        place, keyword = _RATES[name]
        if name in _RECURRENT and not isinstance(args[3], bool):  # a packed sequence's sizes
            place += 1
        rate = args[place] if len(args) > place else kwargs.get(keyword, 0)
        if not rate or kwargs.get("training") is False:
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._rates.add(float(rate))
        if self.is_on:
            return func(*args, **kwargs)
        if name in _DROPOUTS:  # a new tensor, as the script may go on to write to it
            return args[0] if kwargs.get("inplace") else args[0].clone()
        if len(args) > place:
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return func(*args, **{**kwargs, keyword: 0.0})
