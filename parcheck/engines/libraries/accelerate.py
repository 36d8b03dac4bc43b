"""Hugging Face's accelerate, and the `Trainer` that is built on it."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from parcheck.engines.base import Engine, ScriptHooks
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import patches


class Accelerate(Engine):
    slow_imports = (
        "accelerate",
        "datasets",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.trainer",
    )

    def patch(self, script: ScriptHooks) -> None:
        def step(original: patches.Original, *args: Any, **kwargs: Any) -> None:
            script.schedules_by_batch()
            original(*args, **kwargs)

        def on_cpu(original: patches.Original, state: object, cpu: bool = False, **kw: Any) -> None:
            """Without a GPU, each rank runs on its own unless accelerate is told to use the CPU."""
            original(state, cpu or script.world > 1, **kw)

        def keep_plugins(original: patches.Original, *args: Any, **kwargs: Any) -> None:
            """On a CPU, accelerate drops these for DDP without a word."""
            original(*args, **kwargs)
            for name in ("FSDP", "DeepSpeed"):
                is_set = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"
                is_wanted = is_set or kwargs.get(f"{name.lower()}_plugin") is not None
                if is_wanted and script.world > 1 and args[0].distributed_type != name.upper():
                    words = f"accelerate runs {name} on GPUs alone, and would run DDP in its place."
                    script.refuse(CannotTell(Reason.NEEDS_GPUS, words))

        def patch_states(state: ModuleType) -> None:
            patches.wrap(state.PartialState, "__init__", on_cpu)
            patches.wrap(state.AcceleratorState, "__init__", keep_plugins)

        patches.when_imported(
            "accelerate.scheduler",
            lambda module: patches.wrap(module.AcceleratedScheduler, "step", step),
        )
        if script.device.type == "cpu":
            patches.when_imported("accelerate.state", patch_states)
            patches.when_imported("transformers.training_args", _accept_gpu_dtypes)


def _accept_gpu_dtypes(training_args: ModuleType) -> None:
    """Without a GPU, Trainer would refuse bf16=True and tf32=True."""
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        if hasattr(training_args, name):
            patches.replace(training_args, name, lambda: True)
