"""Takes the fork server, and then each rank, into its part of the sandbox."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from typing import Any

from parcheck import codec
from parcheck.containment import overlays
from parcheck.containment.rules import Admission, Method
from parcheck.containment.view import View
from parcheck.script.rank import mounts, uploads
from parcheck.script.rank.folder import Redirection

_redirection: Redirection | None = None  # a forked rank has the server's, with its patches


def enter_server(admission: Any) -> None:
    """Call this before the script's libraries are imported, as they keep what they find."""
    enter(codec.decode(Admission, admission))


def enter(admission: Admission) -> None:
    global _redirection
    rules, view = admission.rules, View(admission.rules, admission.run)
    sys.dont_write_bytecode = True
    os.environ.update(admission.environment)
    if _redirection is None:
        _redirection = Redirection(view)
        mounts.hide_seams()
        uploads.install(rules)
    uploads.switch_off_loggers()
    _redirection.view = view
    if rules.method is not Method.OVERLAYS:
        # Compiled code and other programs follow these two into the view.
        tempfile.tempdir = os.environ["TMPDIR"] = view.to_read(os.path.dirname(rules.folder))
        os.environ["PWD"] = view.to_read(admission.working_folder)
        os.chdir(os.environ["PWD"])
    elif admission.run:
        overlays.change_root(overlays.RUN)
        os.chdir(admission.working_folder)
    if admission.run:
        _shorten_socket_paths()


def _shorten_socket_paths() -> None:
    """A socket's path may have 107 bytes. With a longer one, a DataLoader waits for ever.

    Workers inherit this setting, however they are started.
    """
    folder = os.open(tempfile.gettempdir(), os.O_RDONLY)
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = f"/proc/{os.getpid()}/fd/{folder}"
