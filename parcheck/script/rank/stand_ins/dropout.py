"""Dropout: its masks are handed from the ranks to one rank, or else it is switched off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parcheck.hashing import digest
from parcheck.hooks import torch_private
from parcheck.layouts import dtensor
from parcheck.script.recording import Habit, ScriptRecording

HandOver = Callable[[Tensor, Tensor], Tensor]
"""Records a mask and the values that it is for, and returns the one to use."""

_LARGEST_SAMPLE = 1 << 18  # in values. Beyond, the masks would dwarf the rest of a recording
_MASKED = {"dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"}
_DROPOUTS = _MASKED | {"alpha_dropout", "feature_alpha_dropout"}
_ATTENTION = "scaled_dot_product_attention"
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The place and the keyword of each function's rate.
_RATES = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    **dict.fromkeys(_RECURRENT, (5, "dropout")),
    _ATTENTION: (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


class DropoutSwitch(TorchFunctionMode):
    """torch.compile traces this mode, so it is written in what dynamo can follow."""

    def __init__(self, is_on: bool, hand_over: HandOver | None, recording: ScriptRecording):
        super().__init__()
        self.is_on, self._rates, self._habits = is_on, recording.dropout_rates, recording.habits
        self._hand_over = hand_over
        self._given: dict[str, Tensor] = {}  # by the generator's state, for a recomputation
        self._states: set[str] = set()  # those from which forward passes have drawn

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
        if torch.compiler.is_compiling():
            return self._drop(func, name, place, rate, args, kwargs)
        self._rates.add(float(rate))
        devices = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        device = next(devices, torch.device("cpu"))  # torch.fx passes proxies
        state = generator_state(device)
        result = self._drop(func, name, place, rate, args, kwargs)
        if not torch_private.in_backward():
            self._states.add(state)
        elif state not in self._states and generator_state(device) != state:  # not from a cache
            self._habits.add(Habit.REDRAWS)
        return result

    def _drop(self, func: Any, name: str, place: int, rate: float, args: Any, kwargs: Any) -> Any:
        keyword = _RATES[name][1]
        if self.is_on and self._hand_over is None:
            return func(*args, **kwargs)
        if self.is_on and not torch.compiler.is_compiling():
            if name in _MASKED and _can_hand_over(args[0]) and rate < 1:
                dropped = args[0] * self._mask(func, args[0], rate) / (1 - rate)
                return args[0].copy_(dropped) if kwargs.get("inplace") else dropped
            is_attention = name == _ATTENTION and 3 <= len(args) <= place
            if is_attention and _can_hand_over(args[0], args[1].shape[-2] / args[1].shape[-1]):
                return self._attention(func, rate, *args, **{**kwargs, keyword: 0.0})
            self._habits.add(Habit.DROPS_UNSEEN)
        if name in _DROPOUTS:  # a new tensor, as the script may go on to write to it
            return args[0] if kwargs.get("inplace") else args[0].clone()
        if len(args) > place:
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return func(*args, **{**kwargs, keyword: 0.0})

    def _mask(self, dropout: Callable[..., Tensor], like: Tensor, rate: float) -> Tensor:
        assert self._hand_over is not None
        state = generator_state(like.device)
        drawn = dropout(torch.ones_like(like), rate, True) != 0
        if torch_private.in_backward():
            return self._given.get(state, drawn)
        if (mask := self._hand_over(drawn, like)) is not drawn:
            self._given[state] = mask
        return mask

    def _attention(
        self, attention: Callable[..., Tensor], rate: float, *args: Tensor, **kwargs: Any
    ) -> Tensor:
        """Attention to an identity matrix gives its probabilities, which no kernel shows."""
        query, key, value, *rest = args
        length = key.shape[-2]
        identity = torch.eye(length, dtype=value.dtype, device=value.device)
        shares = attention(query, key, identity.expand(*key.shape[:-1], length), *rest, **kwargs)
        if kwargs.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return shares * self._mask(torch.dropout, shares, rate) / (1 - rate) @ value


def _can_hand_over(tensor: Tensor, times: float = 1) -> bool:
    is_plain = not (dtensor.is_dtensor(tensor) or tensor.is_nested)
    return is_plain and tensor.dim() > 0 and tensor.shape[1:].numel() * times <= _LARGEST_SAMPLE


def generator_state(device: torch.device) -> str:
    return digest(torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state())
