"""Hugging Face's accelerate, and the `Trainer` that is built on it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from parcheck.engines.base import Engine, ScriptHooks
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

        patches.when_imported(
            "accelerate.scheduler",
            lambda module: patches.wrap(module.AcceleratedScheduler, "step", step),
        )
        if script.device.type == "cpu":
            patches.when_imported(
                "accelerate.state",
                lambda module: patches.wrap(module.PartialState, "__init__", on_cpu),
            )
            patches.when_imported("transformers.training_args", _accept_gpu_dtypes)


def _accept_gpu_dtypes(training_args: ModuleType) -> None:
    """Without a GPU, Trainer would refuse bf16=True and tf32=True."""
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        if hasattr(training_args, name):
            patches.replace(training_args, name, lambda: True)
