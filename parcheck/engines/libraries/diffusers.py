"""Hugging Face's diffusers, whose average of the weights is no module."""

from __future__ import annotations

from typing import Any

from torch import nn

from parcheck.engines.base import Engine, ScriptHooks
from parcheck.hooks import patches


class EMAModel(nn.Module):
    """Shows an average's tensors as weights. They are the same memory."""

    def __init__(self, average: Any):
        super().__init__()
        self.shadow_params = nn.ParameterList()
        self.show(average)

    def show(self, average: Any) -> None:
        shown = (nn.Parameter(each, requires_grad=False) for each in average.shadow_params)
        self.shadow_params = nn.ParameterList(shown)


class Diffusers(Engine):
    def patch(self, script: ScriptHooks) -> None:
        holders: dict[int, EMAModel] = {}  # any module that is alive is compared

        def then_show(original: patches.Original, average: Any, *args: Any, **kw: Any) -> None:
            original(average, *args, **kw)
            if id(average) in holders:
                holders[id(average)].show(average)
            else:
                holders[id(average)] = EMAModel(average)

        def patch_average(module: Any) -> None:
            for name in ("__init__", "to", "load_state_dict"):  # each makes new tensors
                patches.wrap(module.EMAModel, name, then_show)

        patches.when_imported("diffusers.training_utils", patch_average)
