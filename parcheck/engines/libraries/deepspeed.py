"""DeepSpeed, at any ZeRO stage. It shows whole master weights and whole gradients."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from parcheck.engines.base import (
    LARGEST_LOSS_SCALE,
    Engine,
    Placed,
    ScriptHooks,
    Slot,
    Weight,
    is_a,
    parameters_under,
)
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import patches

DeepSpeedEngine = Any  # the first result of deepspeed.initialize


class DeepSpeed(Engine):
    wrappers = ("DeepSpeedEngine",)
    slow_imports = ("deepspeed",)

    def parallelism(self, module: Any) -> str:
        is_engine = is_a(module, "DeepSpeedEngine")
        return f"DeepSpeed ZeRO {module.zero_optimization_stage():d}" if is_engine else ""

    def weights(self, root: nn.Module) -> Iterator[Slot]:
        engines = [module for module in root.modules() if is_a(module, "DeepSpeedEngine")]
        for engine in engines:
            _prepare(engine)
        trained = {id(parameter) for engine in engines for parameter in engine.parameters()}
        for module, attribute, parameter in parameters_under(root):
            if id(parameter) in trained or hasattr(parameter, "ds_shape"):  # as after zero.Init
                yield Slot(module, attribute, ZeroWeight(parameter))

    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        return not kind.__module__.startswith("deepspeed")  # it counts passes

    def patch(self, script: ScriptHooks) -> None:
        if script.device.type == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"

        def step(
            original: patches.Original, engine: DeepSpeedEngine, *args: Any, **kw: Any
        ) -> None:
            """DeepSpeed clips, steps its own optimizer on flat buffers and steps its scheduler."""
            trained = [each for each in engine.module.parameters() if each.requires_grad]
            script.step(engine.optimizer, trained, partial(original, engine, *args, **kw))
            if not engine.was_step_applied():
                script.refuse(CannotTell.overflow(LARGEST_LOSS_SCALE))

        patches.when_imported(
            "deepspeed.runtime.engine",
            lambda module: patches.wrap(module.DeepSpeedEngine, "_take_model_step", step),
        )
        # On a CPU it would spend a minute compiling an all-reduce that only inference uses.
        patches.when_imported(
            "deepspeed.comm.torch",
            lambda module: patches.replace(module, "build_shm_op", lambda: None),
        )


def _prepare(engine: DeepSpeedEngine) -> None:
    """Refuse a script's engine if it cannot be followed, and keep it from skipping steps."""
    if engine.pipeline_parallelism:
        raise CannotTell(Reason.PIPELINE, "the engine is a pipeline. Test it with check_training.")
    is_narrow = engine.fp16_enabled() or engine.bfloat16_enabled()
    if is_narrow and engine.optimizer and not engine.zero_optimization():
        raise CannotTell(
            Reason.HIDDEN_MASTERS,
            "a 16-bit DeepSpeed engine without ZeRO does not show its master weights. "
            "Use ZeRO stage 1 or above, or float32.",
        )
    if scaler := getattr(engine.optimizer, "loss_scaler", None):
        scaler.cur_scale = min(scaler.cur_scale, LARGEST_LOSS_SCALE)


class ZeroWeight(Weight):
    has_master = True
    tensor: Any

    def __init__(self, tensor: Tensor):
        super().__init__(tensor)
        self.shape = tuple(getattr(tensor, "ds_shape", tensor.shape))

    def read(self) -> Placed:
        from deepspeed.utils import safe_get_full_fp32_param

        master = None if self.is_frozen else safe_get_full_fp32_param(self.tensor)
        return Placed.whole(self.computing() if master is None else master)

    def computing(self) -> Tensor:
        """Gather the weight that the model computes with. Stage 3 shards the frozen ones too."""
        from deepspeed import zero

        with zero.GatheredParameters([self.tensor]):
            return self.tensor.detach().clone()

    def gradient(self) -> Placed | None:
        from deepspeed.utils import safe_get_full_grad

        gradient = None if self.is_frozen else safe_get_full_grad(self.tensor)
        return None if gradient is None else Placed.whole(gradient)

    def write(self, full: Tensor) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        if not self.is_frozen:
            safe_set_full_fp32_param(self.tensor, full.to(self.tensor.device))
        if hasattr(self.tensor, "ds_tensor"):
            self.tensor.ds_tensor.data[: full.numel()].copy_(full.flatten())
        if self.tensor.numel():  # stage 3 frees what it is not using
            super().write(full)

    def write_gradient(self, full: Tensor | None) -> None:
        from deepspeed.utils import safe_set_full_grad

        if full is not None:
            safe_set_full_grad(self.tensor, full.to(self.tensor.device))


def loss_scale(engine: DeepSpeedEngine) -> float:
    optimizer = engine.optimizer
    return getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1.0)
