"""Stacked RNNs a layer at a time, so that the dropout between the layers can be replayed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STACKS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def by_layer(
    dropout: Callable[[Tensor, float], Tensor], function: Any, x: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Call one of `STACKS`, with its arguments in order, as torch's modules do."""
    if kwargs:
        return function(x, *args, **kwargs)
    is_packed = isinstance(args[2], list | tuple)
    lengths, rest = (args[:1], args[1:]) if is_packed else ((), args)
    start, weights, has_biases, layers, rate, is_training, is_bidirectional, *batch_first = rest
    if layers == 1 or not (rate and is_training):
        return function(x, *args)

    def time_first(tensor: Tensor) -> Tensor:  # in which order torch draws its masks
        return tensor.transpose(0, 1) if any(batch_first) else tensor

    x, count, finals = time_first(x), len(weights) // layers, []
    options = has_biases, 1, 0.0, is_training, is_bidirectional, *([] if is_packed else [False])
    for layer in range(layers):
        if isinstance(start, Tensor):
            own: Any = start.chunk(layers)[layer]
        else:
            own = [each.chunk(layers)[layer] for each in start]
        own_weights = weights[layer * count : (layer + 1) * count]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            x = dropout(x, rate) if layer else x
            x, *final = function(x, *lengths, own, own_weights, *options)
        finals.append(final)
    return time_first(x), *map(torch.cat, zip(*finals, strict=True))
