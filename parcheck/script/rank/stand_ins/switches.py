"""What would make two runs of one script differ, switched off."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.engines.base import LARGEST_LOSS_SCALE
from parcheck.hooks import patches, sync_batch_norm, torch_private
from parcheck.hooks.interception import Interception
from parcheck.hooks.patches import named_arguments, wrap
from parcheck.launch import state

_KERNELS = torch.library.Library("aten", "IMPL")

Note = Callable[[str], None]


def install(note: Note, on_cpu: bool) -> None:
    def scaler(original: patches.Original, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, args, kwargs)
        if given.get("enabled", True) and not on_cpu:
            note(f"The loss scale started at {LARGEST_LOSS_SCALE:g}, so that no step is skipped.")
        given["init_scale"] = min(given.get("init_scale", math.inf), LARGEST_LOSS_SCALE)
        original(**given)

    wrap(torch.amp.GradScaler, "__init__", scaler)
    if on_cpu:
        sync_batch_norm.synchronise_on_cpu()
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            _KERNELS.impl("linalg_vector_norm", _vector_norm, "CPU")


def full_precision(note: Note, on_cpu: bool) -> None:
    """Switch off the fast sums, again at each step, as the script may have made its own choice."""
    state.full_precision()
    torch.backends.cudnn.benchmark = False  # each process would pick kernels of its own
    if not on_cpu:
        note("TF32 and 16-bit sums inside matmuls were switched off.")


def reseed(seed: int) -> None:
    """Draw from this seed, whatever seeds the script sets."""

    def seeded(original: patches.Original, *args: Any, **kwargs: Any) -> Any:
        return original(seed)

    wrap(torch, "manual_seed", seeded, torch.random)
    for name in ("manual_seed", "manual_seed_all"):
        wrap(torch.cuda, name, seeded)
    for module in (random, np.random):
        wrap(module, "seed", seeded)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    Interception({}, default=_with_default_generator).__enter__()


def _with_default_generator(function: patches.Original, *args: Any, **kwargs: Any) -> object:
    if "generator" in kwargs:
        kwargs["generator"] = None
    return function(*args, **kwargs)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Take a float32 norm in float64, so that both sides clip by the same factor.

    The CPU's own norm of a large embedding is 0.3% too small, and that of its shards by less.
    A GPU adds in a tree, and has no such error.
    """
    with torch_private.no_torch_function():
        real = (dtype or x.dtype).to_real()
        wide = torch.float64 if (dtype or x.dtype) == torch.float32 else dtype
        out = x.new_empty(0, dtype=wide.to_real() if wide else real)
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=wide, out=out).to(real)
