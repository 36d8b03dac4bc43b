"""DTensor, and so torch's tensor parallelism and FSDP2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parcheck.engines.base import Engine, Placed, Weight, is_a
from parcheck.layouts import Grid, Replicate, dtensor


class DTensors(Engine):
    def settle(self, module: Any) -> None:
        if is_a(module, "FSDPModule"):  # a forward pass with no backward leaves a root gathered
            module.reshard()

    def parallelism(self, module: Any) -> str:
        return "FSDP2" if is_a(module, "FSDPModule") else ""

    def weight(self, tensor: Tensor) -> Weight | None:
        return _DTensorWeight(tensor) if dtensor.is_dtensor(tensor) else None

    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        # FSDP2 gathers the real weights in hooks of its own, but is as before after a pass.
        return in_place or kind.__name__ != "FSDPModule"


class _DTensorWeight(Weight):
    is_placed = True

    def read(self) -> Placed:
        return _placed(self.tensor)

    def gradient(self) -> Placed | None:
        return None if self.tensor.grad is None else _placed(self.tensor.grad)

    def write(self, full: Tensor) -> None:
        dtensor.local(self.tensor.data).copy_(full)

    def write_gradient(self, full: Tensor | None) -> None:
        if full is None:
            self.tensor.grad = None
            return
        if self.tensor.grad is None:
            self.tensor.grad = torch.zeros_like(self.tensor)
        dtensor.local(self.tensor.grad.data).copy_(full)


def _placed(tensor: Tensor) -> Placed:
    """Place a shard by the DTensor's own mesh, with copies of it on any ranks outside that."""
    grid, rank = Grid.of(world=torch.distributed.get_world_size()), torch.distributed.get_rank()
    placement, layout = dtensor.place(tensor, Replicate(), tensor.shape, grid, rank)
    return Placed(dtensor.local(tensor.detach()), placement, layout)
