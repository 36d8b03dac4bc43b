"""What the modules show as they run: the size of their outputs, their precision, their peers."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from parcheck.engines.base import is_a
from parcheck.judge.case import coarsest, dtype_name
from parcheck.layouts import dtensor
from parcheck.script.rank.data import note_peers, tensors_in
from parcheck.script.rank.models import Models
from parcheck.script.recording import ScriptRecording


class ModuleNotes:
    """Sums the squares of each module's outputs, which no layout changes, and notes the rest."""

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

    def squares(self) -> dict[str, tuple[float, int]]:
        self._recording.used = sorted(self._used)
        totals = numbers([total for total, _ in self._sums.values()])
        pairs = zip(self._sums.items(), totals, strict=True)
        return {name: (total, size) for (name, (_, size)), total in pairs}

    def in_eval_mode(self) -> list[str]:
        return [name for name, module in self._modal.items() if not module.training]

    def note_autocast(self, device: torch.device) -> None:
        if torch.is_autocast_enabled(device.type):
            self._note_dtype(torch.get_autocast_dtype(device.type))

    def _note_dtype(self, dtype: torch.dtype) -> None:
        self._recording.dtype = dtype_name(coarsest(dtype, getattr(torch, self._recording.dtype)))

    def note(self, module: nn.Module, result: object) -> None:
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
        output = next((t for t in tensors_in(result) if t.is_floating_point() and t.dim()), None)
        if output is None or not torch.is_grad_enabled():
            return
        if output.element_size() > 1:
            self._note_dtype(output.dtype)
        if not any(each.is_partial() for each in getattr(output, "placements", ())):
            with torch.no_grad():
                local = dtensor.local(output.detach())
                rows = torch.linalg.vector_norm(local, dim=-1, dtype=_wide(local))
                total, size = self._sums.get(name, (0, 0))
                self._sums[name] = (total + rows.double().square().sum(), size + local.numel())

    def _note_peers(self, module: nn.Module) -> None:
        if torch.compiler.is_compiling() or id(module) in self._called:
            return
        for weight in module.parameters(recurse=False):
            note_peers(self._recording, weight, lambda placement: not placement.is_replicate())


def numbers(scalars: list[Tensor]) -> list[float]:
    """Fetch numbers in one transfer: on a shared GPU, each waits for the other ranks' turns."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
