"""Keeps loggers and pushes to a hub off, and has Python's sockets stay within the run.

A few steps that are run several times are nothing to log or publish, even with --network.
"""

from __future__ import annotations

import errno
import functools
import inspect
import os
import re
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from parcheck.containment import network, refusals
from parcheck.containment.rules import Rules
from parcheck.hooks.patches import when_imported, wrap

_OFFLINE = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}
# An argument wins over a variable. By module and function: the arguments that are overruled.
_TRACKIO_SERVERS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
_OVERRULED: dict[tuple[str, str], dict[str, Any]] = {
    ("clearml", "Task.set_offline"): {"offline_mode": True},
    ("comet_ml", "start"): {"online": False},
    ("comet_ml", "Experiment.__init__"): {"disabled": True},
    ("neptune", "Run.__init__"): {"mode": "debug"},
    ("neptune_scale", "Run.__init__"): {"mode": "disabled"},
    ("swanlab", "init"): {"mode": "disabled"},
    ("trackio", "init"): dict.fromkeys(_TRACKIO_SERVERS),
    ("wandb", "init"): {"mode": "disabled"},
}
_SKIPPED = [
    ("comet_ml", "login"),
    ("dagshub", "init"),
    ("huggingface_hub.repocard", "RepoCard.validate"),
    ("swanlab", "login"),
    ("wandb", "login"),
]
_LOGGERS = {"aim", "dagshub", "mlflow", *(module for module, _ in _OVERRULED)}
# How the names start of the methods that change something on the Hugging Face Hub.
_HUB_CHANGE = re.compile(
    r"(add|batch|copy|create|delete|duplicate|merge|move|permanently|preupload|super|update|upload)_"
)


def switch_off_loggers() -> None:
    os.environ.update(_OFFLINE)
    for name in _TRACKIO_SERVERS:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)


def install(rules: Rules) -> None:
    for (module, name), values in _OVERRULED.items():
        _wrap_when_imported(module, name, functools.partial(_overrule, values))
    for module, name in _SKIPPED:
        _wrap_when_imported(module, name, lambda *_, **__: True)
    for name in ("get_tracking_uri", "_resolve_tracking_uri"):
        _wrap_when_imported("mlflow.tracking._tracking_service.utils", name, _local_store)
    when_imported("huggingface_hub.hf_api", _skip_pushes)
    for name in ("getaddrinfo", "gethostbyname"):
        wrap(socket, name, functools.partial(_look_up, rules))
    for name in ("connect", "connect_ex", "sendto"):
        wrap(socket.socket, name, functools.partial(_reach, rules))


def _wrap_when_imported(module: str, name: str, around: Callable[..., Any]) -> None:
    def patch(owner: Any) -> None:
        *path, last = name.split(".")
        for step in path:
            owner = getattr(owner, step, None)
        if hasattr(owner, last):  # or it is another release, or the script's own module
            wrap(owner, last, around)

    when_imported(module, patch)


def _overrule(values: dict[str, Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    switch_off_loggers()  # the script may have set the variables since
    names = list(inspect.signature(original).parameters)
    given = [values.get(name, arg) for name, arg in zip(names, args, strict=False)]
    named = {name: value for name, value in values.items() if name in names[len(args) :]}
    return original(*given, *args[len(given) :], **kwargs | named)


def _local_store(original: Any, *args: Any, **kwargs: Any) -> str:
    """MLflow has no offline mode, but can log to a folder."""
    uri = str(original(*args, **kwargs))
    is_local = uri.startswith(("file:", "sqlite:", "/", "."))
    return uri if is_local else f"file://{tempfile.gettempdir()}/parcheck-mlruns"


def _skip_pushes(hub: Any) -> None:
    def skip(original: Any, api: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = original.__name__ == "create_repo"
        name = str(args[0] if args and is_new else kwargs.get("repo_id", "model"))
        url = f"{api.endpoint}/{name if '/' in name else f'user/{name}'}"
        result = hub.RepoUrl(url, api.endpoint)
        if not is_new:
            result = hub.CommitInfo(f"{hub.constants.ENDPOINT}/user/model/commit/0", "", "", "0")
        future: Future[Any] = Future()
        future.set_result(result)
        return future if kwargs.get("run_as_future") else result

    for name in [name for name in vars(hub.HfApi) if _HUB_CHANGE.match(name)]:
        wrap(hub.HfApi, name, skip)
        if hasattr(hub, name):  # the module's functions are methods that were bound before
            setattr(hub, name, getattr(hub.api, name))


def _look_up(rules: Rules, original: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(host or "")
    if not network.is_address(name) and _is_refused(rules, name, 0):
        refusals.record(rules, refusals.Denied.CONNECTION, name)
        raise socket.gaierror(socket.EAI_NONAME, f"parcheck allows no connection to {name}")
    return original(host, *args, **kwargs)


def _reach(rules: Rules, original: Any, sender: socket.socket, *args: Any) -> Any:
    if sender.family in (socket.AF_INET, socket.AF_INET6):
        host, port = os.fsdecode(args[-1][0]), args[-1][1]
        if _is_refused(rules, host, port):
            if sender.type == socket.SOCK_STREAM:  # the others mostly seek the machine's address
                refusals.record(rules, refusals.Denied.CONNECTION, f"{host}:{port}")
            if original.__name__ == "connect_ex":
                return errno.ENETUNREACH
            raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
    return original(sender, *args)


def _is_refused(rules: Rules, host: str, port: int) -> bool:
    if not network.is_outside(rules, host, port):
        return False
    if logger := _calling_logger():  # an OSError would be tried again, for minutes
        raise RuntimeError(f"parcheck keeps {logger} from reaching {host}")
    return not rules.permissions.network


def _calling_logger() -> str:
    """The logger whose code led here, if that is so since the script's own code last ran."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _LOGGERS or package == "__main__":
            return "" if package == "__main__" else package
    return ""
