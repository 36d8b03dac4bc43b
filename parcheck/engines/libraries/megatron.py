"""Megatron-core. Its checkpoints' metadata says which shard of which weight each tensor is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.engines.base import Engine, Placed, ScriptHooks, Slot, Weight, is_a, parameters_under
from parcheck.hooks import patches
from parcheck.layouts import Placement
from parcheck.layouts.cuts import Slices

ShardedTensor = Any
_MODEL = "LanguageModule"


class Megatron(Engine):
    wrappers = ("Float16Module",)
    calls_cuda = ("megatron/core",)
    slow_imports = ("megatron.core",)

    def parallelism(self, module: nn.Module) -> str:
        return "Megatron" if is_a(module, _MODEL) else ""

    def weights(self, root: nn.Module) -> Iterator[Slot]:
        for model in (module for module in root.modules() if is_a(module, _MODEL)):
            parts = _parts_by_memory(model)
            for module, attribute, tensor in parameters_under(model):
                own = parts.get(tensor.data_ptr(), ())
                if sum(part.data.numel() for part in own) == tensor.numel() > 0:
                    yield Slot(module, attribute, _MegatronWeight(tensor, own))

    def patch(self, script: ScriptHooks) -> None:
        def backward(_: object, output: Tensor, gradient: Tensor | None) -> None:
            torch.autograd.backward(output, gradient)

        def patch_schedules(schedules: ModuleType) -> None:
            """It frees a stage's output early, and then has to call autograd's engine itself."""
            patches.wrap(schedules, "deallocate_output_tensor", lambda *_, **__: None)
            patches.wrap(schedules, "custom_backward", backward)

        def clip(original: patches.Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
            script.clip(tensors, partial(original, tensors, *args, **kwargs))

        patches.when_imported("megatron.core.pipeline_parallel.schedules", patch_schedules)
        patches.when_imported(
            "megatron.core.optimizer.optimizer",
            lambda module: patches.wrap(module, "clip_grad_by_total_norm_fp32", clip),
        )
        if script.device.type == "cpu":
            patches.when_imported("megatron.core.tensor_parallel.random", _draw_on_cpu)


def _draw_on_cpu(random: ModuleType) -> None:
    """Its tracker keeps a state of CUDA's generator for each kind of weight."""

    def seeded(original: patches.Original, tracker: Any, name: str, seed: int) -> None:
        original(tracker, name, seed)
        with torch.random.fork_rng([]):
            tracker.states_[name] = torch.manual_seed(seed).get_state()

    patches.wrap(random.CudaRNGStatesTracker, "add", seeded)
    patches.wrap(random, "_set_cuda_rng_state", lambda _, state, **__: torch.set_rng_state(state))


def _parts_by_memory(model: Any) -> dict[int, list[ShardedTensor]]:
    """Find each tensor's entries by its address, as their keys are no parameters' names."""
    found = defaultdict(list)
    for entry in model.sharded_state_dict().values():
        if is_a(entry, "ShardedTensor"):
            found[entry.data.data_ptr()] = [entry]
        elif is_a(entry, "ShardedTensorFactory") and isinstance(parts := entry.build(), list):
            found[entry.data.data_ptr()] = parts  # the gate and the up projection
    return found


class _MegatronWeight(Weight):
    is_placed = True

    def __init__(self, tensor: Tensor, parts: Sequence[ShardedTensor]):
        super().__init__(tensor)
        first, outer = parts[0], parts[0].prepend_axis_num  # axes that count layers and experts
        self.label = f"{first.key} {first.global_offset[:outer]}"
        self.shape = tuple(first.global_shape[outer:])
        self._placement, self._layout = Placement(self.shape), "Replicate()"
        for dim, length in enumerate(self.shape):
            if tensor.shape[dim] != length:
                spans = {(p.global_offset[outer + dim], p.local_shape[dim]): 0 for p in parts}
                self._placement = self._placement.cut(Slices(dim, tuple(spans)))
                self._layout = f"Packed({dim}, {len(spans)})" if len(spans) > 1 else f"Shard({dim})"

    def read(self) -> Placed:
        return Placed(self.tensor.detach(), self._placement, self._layout)

    def gradient(self) -> Placed | None:
        gradient = self.own_gradient()
        return None if gradient is None else Placed(gradient, self._placement, self._layout)

    def write(self, full: Tensor) -> None:
        super().write(full)
        if (master := getattr(self.tensor, "main_param", None)) is not None:
            master.data.copy_(full.view_as(master))
