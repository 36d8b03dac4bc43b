"""What the fork server imports unasked, so that each rank need not."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

import pytest

# Known to be safe to import before a fork.
_FORKABLE = {"torch", "parcheck", "numpy", "transformers", "safetensors", "hypothesis", "scipy"}
# torch imports its compiler, for a second or more, at the first optimizer, DTensor or checkpoint.
_NEEDS_COMPILER = re.compile(rb"optim|compile|checkpoint|_functional_coll|\.tensor\b[^(]|fsdp")


def of_plugins(config: pytest.Config) -> list[str]:
    """pytest and its installed plugins. One in a working folder is the user's code: not that."""
    packages = {
        plugin.__name__.partition(".")[0]
        for plugin, _ in config.pluginmanager.list_plugin_distinfo()
        if isinstance(plugin, ModuleType) and "site-packages" in (plugin.__file__ or "")
    }
    return _loaded_from({"_pytest", *packages})


def of_tests(files: Iterable[str]) -> list[str]:
    """What collecting the tests has imported of the heavy libraries, and what running them will."""
    if engines := sys.modules.get("parcheck.engines"):
        engines.every_engine()  # which a rank's first check would import
    modules = _loaded_from(_FORKABLE)
    if "parcheck.checks.forward_backward" in modules:
        modules.append("torch.fx.experimental.symbolic_shapes")  # by a backward with a gradient
    if {"torch.distributed.tensor", "parcheck.checks.training"}.intersection(modules) or any(
        _NEEDS_COMPILER.search(Path(file).read_bytes()) for file in files
    ):
        modules += ["torch._dynamo", "torch.distributed.tensor"]
    return modules


def _loaded_from(packages: Collection[str]) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]
