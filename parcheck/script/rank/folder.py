"""Keeps a rank's writes in its run's view of the working folder.

Whatever is about to be written is first replaced by a copy, and absolute paths into the real folder
lead to the view.
"""

from __future__ import annotations

import builtins
import fcntl
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch

from parcheck.script.rank.patching import wrap

_READS = ("stat", "lstat", "listdir", "scandir", "access", "chdir", "readlink")
_CHANGES_ENTRY = ("mkdir", "remove", "unlink")
_CHANGES_CONTENT = ("truncate", "chmod", "utime", "rmdir")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class View:
    """Sends this process's file operations to the view that `make_view` made."""

    def __init__(self, real: str, private: str):
        self._real, self._private = real.rstrip("/"), private
        self._view = private + self._real
        self._lock = os.path.join(private, ".parcheck-lock")
        self._thread = threading.local()

    def enter(self) -> None:
        os.chdir(self._view)
        os.environ["PWD"] = self._view
        for name in _READS:
            wrap(os, name, self._around(self._to_read))
        for name in _CHANGES_ENTRY:
            wrap(os, name, self._around(self._to_replace))
        for name in _CHANGES_CONTENT:
            wrap(os, name, self._around(self._to_write))
        for name in ("rename", "replace"):
            wrap(os, name, self._around(self._to_replace, self._to_replace))
        for name in ("symlink", "link"):
            wrap(os, name, self._around(self._to_read, self._to_replace))
        wrap(shutil, "rmtree", self._around(self._to_write))
        wrap(os, "open", self._os_open)
        wrap([io, builtins], "open", self._open)
        wrap(torch, "save", self._saving("f"))
        wrap(safetensors.torch, "save_file", self._saving("filename"))
        wrap(safetensors, "safe_open", self._around(self._to_read))

    def _around(self, *changes: Callable[[Any], Any]) -> Callable[..., Any]:
        def around(original: Any, *args: Any, **kwargs: Any) -> Any:
            if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")):
                return original(*args, **kwargs)
            paths = [change(path) for change, path in zip(changes, args, strict=False)]
            return original(*paths, *args[len(paths) :], **kwargs)

        return around

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            file = self._to_replace(file, overwrite=True)
        else:
            file = self._to_write(file) if set(mode) & set("ax+") else self._to_read(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        change = self._to_write if flags & _WRITE_FLAGS else self._to_read
        return self._around(change)(original, path, flags, *args, **kwargs)

    def _saving(self, keyword: str) -> Callable[..., Any]:
        def around(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
            file = args[0] if args else kwargs.pop(keyword)
            return original(value, self._to_replace(file, overwrite=True), *args[1:], **kwargs)

        return around

    def _inside(self, path: Any) -> list[str] | None:
        """The path's parts below the working folder, if that is where it leads."""
        if getattr(self._thread, "busy", False) or not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path)) + "/"
        for top in (self._view, self._real):
            if whole.startswith(top + "/"):
                return [part for part in whole[len(top) :].split("/") if part]
            if whole.startswith(os.path.dirname(self._private) + "/"):
                return None  # parcheck's own files, where the working folder holds those too
        return None

    def _to_read(self, path: Any) -> Any:
        parts = self._inside(path)
        if parts is None or not os.path.isabs(path) or os.fsdecode(path).endswith((".py", ".pyc")):
            return path
        return os.path.join(self._view, *parts)

    def _to_replace(self, path: Any, overwrite: bool = False) -> Any:
        """The path in the view, in a folder that is the view's own."""
        if (parts := self._inside(path)) is None:
            return path
        with self._alone():
            for count in range(1, len(parts)):
                self._own(parts[:count])
            if overwrite and self._is_ours(parts):
                os.unlink(os.path.join(self._view, *parts))
        return os.path.join(self._view, *parts) if os.path.isabs(path) else path

    def _to_write(self, path: Any) -> Any:
        if (parts := self._inside(path)) is None:
            return path
        path = self._to_replace(path)
        with self._alone():
            self._own(parts)
        return path

    def _is_ours(self, parts: list[str]) -> bool:
        """Whether it is a link that stands for the real entry, and not one that the script made."""
        link = os.path.join(self._view, *parts)
        return os.path.islink(link) and os.readlink(link).startswith(self._real + "/")

    def _own(self, parts: list[str]) -> None:
        if not self._is_ours(parts):
            return
        link = os.path.join(self._view, *parts)
        real, copy = os.readlink(link), f"{self._lock}-copy"
        if os.path.isdir(real):
            os.mkdir(copy)
            for name in os.listdir(real):
                os.symlink(os.path.join(real, name), os.path.join(copy, name))
        elif os.path.isfile(real):
            shutil.copy2(real, copy)
        else:
            return
        os.unlink(link)
        os.rename(copy, link)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """The ranks share the view, as they would share the folder."""
        self._thread.busy = True
        try:
            with open(self._lock, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        finally:
            self._thread.busy = False
