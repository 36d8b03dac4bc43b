"""torch.distributed.pipelining."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from parcheck.engines.base import Engine, ScriptHooks
from parcheck.hooks import patches

# By torch's version, the methods in which a stage takes passes to learn its shapes.
_REHEARSALS = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")


class Pipelining(Engine):
    def patch(self, script: ScriptHooks) -> None:
        def rehearse(original: patches.Original, *args: Any, **kwargs: Any) -> Any:
            with script.unrecorded():
                return original(*args, **kwargs)

        def to_inputs(original: patches.Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
            """Zero-bubble schedules split backward in two, and take it by `autograd.grad`."""
            tensors = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
            return script.backward(tensors, partial(original, outputs, *args, **kwargs))

        def patch_stages(stage: ModuleType) -> None:
            patches.wrap(stage, "stage_backward_input", to_inputs)
            for name in filter(vars(stage.PipelineStage).__contains__, _REHEARSALS):
                patches.wrap(stage.PipelineStage, name, rehearse)

        patches.when_imported("torch.distributed.pipelining.stage", patch_stages)
