"""FullyShardedDataParallel, the first FSDP. Each unit's parameters are spans of one flat buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.engines.base import Engine, Placed, ScriptHooks, Slot, Weight, is_a
from parcheck.hooks import patches
from parcheck.layouts import Placement
from parcheck.layouts.cuts import Elements

_WRAPPER = "FullyShardedDataParallel"

FlatParameter = Any


class Fsdp1(Engine):
    wrappers = (_WRAPPER,)
    wrapped_as = ("_fsdp_wrapped_module",)

    def parallelism(self, module: nn.Module) -> str:
        return "FSDP1" if is_a(module, _WRAPPER) else ""

    def weights(self, root: nn.Module) -> Iterator[Slot]:
        for unit in (module for module in root.modules() if is_a(module, _WRAPPER)):
            if (flat := getattr(unit, "_flat_param", None)) is None:
                continue
            spans = {}
            for index, info in enumerate(flat._param_infos):
                spans[info.module, info.param_name] = span = _Span(flat, index)
                yield Slot(info.module, info.param_name, span)
            for tied in flat._shared_param_infos:
                span = spans[tied.prim_module, tied.prim_param_name]
                yield Slot(tied.module, tied.param_name, span)

    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        return kind.__name__ != _WRAPPER  # it counts passes, and keeps its gradients apart

    def patch(self, script: ScriptHooks) -> None:
        def set_up(original: patches.Original, *args: Any, **kwargs: Any) -> None:
            """Name the rank's own device: FSDP accepts a CPU only if it is given one."""
            given = patches.named_arguments(original, args, kwargs)
            if script.device.type == "cpu" or given.get("device_id") is not None:
                wanted = "cuda" if given.get("device_id") is None else given["device_id"]
                given["device_id"] = torch.device(script.real_device(wanted))
            if script.device.type == "cpu":
                given["cpu_offload"] = None
            original(**given)

        def clip(original: patches.Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return script.clip(list(model.parameters()), partial(original, model, *args, **kwargs))

        def patch_wrapper(fsdp: ModuleType) -> None:
            patches.wrap(getattr(fsdp, _WRAPPER), "__init__", set_up)
            patches.wrap(getattr(fsdp, _WRAPPER), "clip_grad_norm_", clip)

        patches.when_imported("torch.distributed.fsdp", patch_wrapper)


class _Span(Weight):
    """One of the user's parameters. With `use_orig_params` it has a tensor of its own too."""

    is_placed = True

    def __init__(self, flat: FlatParameter, index: int):
        self._flat, self._has_own_tensor = flat, flat._params is not None
        super().__init__(flat._params[index] if self._has_own_tensor else flat)
        self.key, self.shape = (id(flat), index), tuple(flat._shapes[index])
        shard = flat._shard_param_infos[index]
        start, length = shard.offset_in_shard or 0, shard.numel_in_shard or 0
        self._in_shard = slice(start, start + length)
        elements = Elements(((shard.intra_param_start_idx or 0, length),), (length,))
        self._placement = Placement(self.shape).cut(elements)
        if length == math.prod(self.shape):
            self._placement = Placement(self.shape)

    def read(self) -> Placed:
        return self._placed(self._shard)

    def gradient(self) -> Placed | None:
        gradient = self.own_gradient()
        return None if gradient is None else self._placed(gradient)

    def own_gradient(self) -> Tensor | None:
        gradient = super().own_gradient()
        return gradient if gradient is None or self._has_own_tensor else gradient[self._in_shard]

    def write(self, full: Tensor) -> None:
        self._shard.copy_(full.flatten())

    def write_gradient(self, full: Tensor | None) -> None:
        if self._has_own_tensor:
            super().write_gradient(None if full is None else full.view(self.tensor.shape))
        elif full is not None:
            if self._flat.grad is None:
                self._flat.grad = torch.zeros_like(self._flat)
            self._flat.grad[self._in_shard] = full.flatten()

    @property
    def _shard(self) -> Tensor:
        """This rank's elements. After a forward pass the flat parameter itself may be gathered."""
        return getattr(self._flat, "_local_shard", self._flat.data)[self._in_shard]

    def _placed(self, values: Tensor) -> Placed:
        return Placed(values.reshape(self._placement.shape), self._placement, "FSDP's flat shards")
