"""Reading and writing weights and gradients, wherever the script's library keeps them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parcheck.engines.libraries.deepspeed import ZeroWeight
from parcheck.layouts import dtensor
from parcheck.script import CannotTell
from parcheck.script.rank.switches import LOSS_SCALE


class Weights:
    """Plain tensors and DTensors. The writing is for one rank, whose piece is the whole."""

    def read(self, weight: Tensor) -> Tensor:
        return weight

    def write(self, weight: Tensor, value: Tensor) -> None:
        dtensor.local(weight.data).copy_(value)

    def gradient(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def write_gradient(self, weight: Tensor, value: Tensor | None) -> None:
        if value is None:
            weight.grad = None
        elif weight.grad is not None and weight.grad.is_sparse:
            weight.grad = value.to(weight.device).to_sparse(1)
        else:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dtensor.local(weight.grad.data).copy_(value)


class EngineWeights(Weights):
    """A DeepSpeed engine's master weights and whole gradients. All ranks must read together."""

    def __init__(self, engine: Any):
        if engine.pipeline_parallelism:
            raise CannotTell("the engine is a pipeline. Test it with check_training.")
        if (engine.fp16_enabled() or engine.bfloat16_enabled()) and not engine.zero_optimization():
            raise CannotTell(
                "a 16-bit DeepSpeed engine without ZeRO does not show its master weights. "
                "Use ZeRO stage 1 or above, or float32."
            )
        scaler = getattr(engine.optimizer, "loss_scaler", None)
        if scaler is not None:
            scaler.cur_scale = min(scaler.cur_scale, LOSS_SCALE)
        self.engine = engine

    def read(self, weight: Tensor) -> Tensor:
        return (
            ZeroWeight(weight).read().values if isinstance(weight, torch.nn.Parameter) else weight
        )

    def write(self, weight: Any, value: Tensor) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        if weight.requires_grad:
            safe_set_full_fp32_param(weight, value.to(weight.device))
        if hasattr(weight, "ds_tensor"):
            weight.ds_tensor.data[: value.numel()].copy_(value.flatten())
        if weight.numel():  # stage 3 frees what it is not using
            weight.data.copy_(value)

    def gradient(self, weight: Tensor) -> Tensor | None:
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(weight)

    def write_gradient(self, weight: Tensor, value: Tensor | None) -> None:
        from deepspeed.utils import safe_set_full_grad

        if value is not None:
            safe_set_full_grad(weight, value.to(weight.device))
