"""Which of the plugin's parts a pytest process gets. Loaded at the first sign of a dist test."""

from __future__ import annotations

import pytest

from parcheck.errors import UsageError
from parcheck.plugin import stash
from parcheck.plugin.controller import Controller
from parcheck.plugin.launcher import Launcher
from parcheck.plugin.recording import ResultKeeper
from parcheck.plugin.repeats import RepeatedFailures
from parcheck.plugin.weak import WeakStatus


def assemble(config: pytest.Config) -> Launcher:
    settings = config.stash[stash.SETTINGS]
    from_command = config.getoption("parcheck_command")
    if from_command and settings.out is None:
        settings.out = config.invocation_params.dir / "reports"
    if config.getoption("parcheck_audit") and not settings.watch:
        raise UsageError("an audit injects its faults through the watcher: drop --no-watch")
    launcher = Launcher(config)
    config.add_cleanup(launcher.close)
    launcher.refuse_what_cannot_run()
    if from_command:
        launcher.join_if_launched()
    register = config.pluginmanager.register
    register(launcher, "parcheck-launcher")
    register(Controller(config, launcher), "parcheck-controller")
    if not hasattr(config, "workerinput") and not config.getoption("collectonly"):
        recording = ResultKeeper(config, launcher)
        register(recording, "parcheck-recording")
        register(WeakStatus(), "parcheck-weak")
        register(RepeatedFailures(), "parcheck-repeats")
        if from_command:
            from parcheck.plugin.display import Display

            register(Display(config, recording), "parcheck-display")
    return launcher
