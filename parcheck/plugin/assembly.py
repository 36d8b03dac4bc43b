"""Which of the plugin's parts a pytest process gets, and what is refused before it collects."""

from __future__ import annotations

import pytest

from parcheck.errors import UsageError
from parcheck.plugin.controller import Controller
from parcheck.plugin.launcher import Launcher
from parcheck.plugin.options import Settings
from parcheck.plugin.recording import Recording


def assemble(config: pytest.Config, settings: Settings) -> None:
    from_command = config.getoption("parcheck_command")
    if from_command and settings.out is None:
        settings.out = config.invocation_params.dir / "reports"
    if config.getoption("parcheck_audit") and not settings.watch:
        raise UsageError("an audit injects its faults through the watcher: drop --no-watch")
    launcher = Launcher(config)
    config.add_cleanup(launcher.close)
    if settings.world or settings.device == "cuda":
        launcher.placement.require_room(max(settings.world, default=1))
    register = config.pluginmanager.register
    register(launcher, "parcheck-launcher")
    register(Controller(config, launcher), "parcheck-controller")
    if hasattr(config, "workerinput") or config.getoption("collectonly"):
        return
    recording = Recording(config, launcher)
    register(recording, "parcheck-recording")
    if from_command:
        from parcheck.plugin.display import Display

        register(Display(config, recording), "parcheck-display")
