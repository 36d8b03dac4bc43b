"""What the modules show as they run: the size of their outputs, their precision, their peers."""

from __future__ import annotations

import time

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from parcheck.engines.base import is_a
from parcheck.hooks import torch_private
from parcheck.judge.case import coarsest, dtype_name
from parcheck.layouts import dtensor
from parcheck.script.rank.data import note_peers, tensors_in
from parcheck.script.rank.models import Models, numbers
from parcheck.script.recording import INPUT, ScriptRecording


class ModuleNotes:
    """Sums the magnitudes of each module's outputs, which no layout changes, and notes more."""

    def __init__(self, models: Models, recording: ScriptRecording):
        self._models, self._recording = models, recording
        self._sums: dict[str, tuple[Tensor, int]] = {}
        self._called: set[int] = set()
        self._used: set[str] = set()
        self._modal: dict[str, nn.Module] = {}  # those that behave otherwise in eval mode
        # This runs before FSDP's own hook, so a weight that is still a DTensor is split for good.
        register_module_forward_hook(lambda module, *_: self._note_peers(module))

    def clear(self) -> None:
        self._sums = {}

    def magnitudes(self) -> dict[str, tuple[float, int]]:
        self._recording.used = sorted(self._used)
        totals = numbers([total for total, _ in self._sums.values()])
        pairs = zip(self._sums.items(), totals, strict=True)
        return {name: (total, size) for (name, (_, size)), total in pairs}

    def in_eval_mode(self) -> list[str]:
        return [name for name, module in self._modal.items() if not module.training]

    def note_start(self, module: nn.Module, device: torch.device) -> None:
        """Time a model's first result, which the stages of a pipeline get in their order."""
        recording, top = self._recording, self._models.top(module)
        if top is not None and top not in recording.models and _has_weights(module):
            if device.type == "cuda" and (recording.neighbours or recording.links):
                torch.cuda.current_stream().synchronize()  # its input may be under way
            recording.models[top] = time.monotonic()

    def note_autocast(self, device: torch.device) -> None:
        if torch.is_autocast_enabled(device.type):
            self._note_dtype(torch.get_autocast_dtype(device.type))

    def _note_dtype(self, dtype: torch.dtype) -> None:
        self._recording.dtype = dtype_name(coarsest(dtype, getattr(torch, self._recording.dtype)))

    def note(self, module: nn.Module, args: object, result: object, counts: bool) -> None:
        """Note a call that has ended. It `counts` unless it is one without gradients."""
        name, recording = self._models.name(module), self._recording
        if name is None:
            return
        if id(module) not in self._called:
            self._called.add(id(module))
            self._used.update(self._models.held_with(module))
            if is_a(module, "_BatchNorm") or (is_a(module, "_DropoutNd") and module.p):
                self._modal[name] = module
            if is_a(module, "_BatchNorm") and module.training and not is_a(module, "SyncBatchNorm"):
                recording.batch_norms.append(name)
        output = _first_float(result)
        if output is None or not counts:
            return
        if output.element_size() > 1:
            self._note_dtype(output.dtype)
        if _has_weights(module, recurse=False) and (given := _first_float(args)) is not None:
            self._add(name + INPUT, given)
        self._add(name, output)

    def _add(self, name: str, tensor: Tensor) -> None:
        if not any(each.is_partial() for each in getattr(tensor, "placements", ())):
            with torch.no_grad(), torch_private.no_torch_function():
                local = dtensor.local(tensor.detach())
                local = local if local.element_size() > 1 else local.float()
                rows = local.abs().sum(-1, dtype=_wide(local))
                total, size = self._sums.get(name, (0, 0))
                self._sums[name] = (total + rows.double().sum(), size + local.numel())

    def _note_peers(self, module: nn.Module) -> None:
        if torch.compiler.is_compiling() or id(module) in self._called:
            return
        for weight in module.parameters(recurse=False):
            note_peers(self._recording, weight, lambda placement: not placement.is_replicate())


def _has_weights(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None


def _first_float(value: object) -> Tensor | None:
    return next(
        (each for each in tensors_in(value) if each.is_floating_point() and each.dim()), None
    )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
