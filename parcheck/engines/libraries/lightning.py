"""Lightning's Trainer and Fabric."""

from __future__ import annotations

from typing import Any

from parcheck.engines.base import Engine, ScriptHooks
from parcheck.errors import CannotTell
from parcheck.hooks import patches


class Lightning(Engine):
    wrappers = ("_FabricModule", "LightningModule")
    wrapped_as = ("_forward_module", "_original_module")
    slow_imports = ("lightning", "pytorch_lightning")

    def patch(self, script: ScriptHooks) -> None:
        def set_up(original: patches.Original, *args: Any, **kwargs: Any) -> None:
            """Tell Lightning the world, which it does not take from the environment."""
            if script.device.type == "cpu" and kwargs.get("accelerator") in ("gpu", "cuda"):
                kwargs["accelerator"] = script.real_device("cuda")
            if kwargs.get("devices") != script.world:
                script.note("Lightning's devices= was set to the world.")
            original(*args, **kwargs | {"devices": script.world})

        def launch(original: patches.Original, fabric: Any, *args: Any, **kwargs: Any) -> None:
            """Launch Fabric, which a script that is meant for `fabric run` leaves to that."""
            set_up(original, fabric, *args, **kwargs)
            if any(way in str(kwargs.get("strategy")) for way in ("spawn", "fork")):
                script.refuse(CannotTell.own_processes())
            fabric.launch()

        for package in ("lightning.pytorch", "pytorch_lightning"):
            patches.when_imported(package, lambda m: patches.wrap(m.Trainer, "__init__", set_up))
        for package in ("lightning.fabric", "lightning_fabric"):
            # It reads the rank as it is imported, which may have been before there were ranks.
            patches.when_imported(
                f"{package}.utilities.rank_zero",
                lambda m: patches.replace(m.rank_zero_only, "rank", script.rank),
            )
            patches.when_imported(package, lambda m: patches.wrap(m.Fabric, "__init__", launch))
