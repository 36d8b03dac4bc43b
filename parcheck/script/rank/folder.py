"""Sends Python's file operations through a run's view of the files."""

from __future__ import annotations

import builtins
import ctypes
import importlib.util
import io
import os
import stat
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors.torch
import torch

from parcheck.containment.view import View
from parcheck.hooks.patches import when_imported, wrap
from parcheck.script.rank.mounts import anchored

_FOR_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Path(NamedTuple):
    """An argument that is a path, and what the function does there."""

    position: int
    keyword: str
    writes: bool = True
    follows: bool = True  # a link at the path's end
    keeps: bool = True  # what was there matters
    start: str = "dir_fd"  # the keyword of the descriptor that it may be relative to


_READ = _Path(0, "path", writes=False)
_ENTRY = _Path(0, "path", follows=False, keeps=False)
_SOURCE = _Path(0, "src", follows=False, keeps=False, start="src_dir_fd")
_TARGET = _Path(1, "dst", follows=False, keeps=False, start="dst_dir_fd")
_SAVED = _Path(1, "f", keeps=False)
# Where overlays take the writes, only the few stand-ins are in the way, and only of these.
_CHANGING_CONTENT = dict.fromkeys(("truncate", "chmod", "chown", "utime"), (_Path(0, "path"),))
_OTHERS = {
    **dict.fromkeys(("stat", "listdir", "scandir", "access", "chdir", "listxattr"), (_READ,)),
    **dict.fromkeys(("lstat", "readlink", "getxattr"), (_READ._replace(follows=False),)),
    **dict.fromkeys(("mkdir", "mkfifo", "remove", "unlink"), (_ENTRY,)),
    "setxattr": (_Path(0, "path"),),
    "rmdir": (_ENTRY._replace(keeps=True),),
    "symlink": (_TARGET._replace(start="dir_fd"),),
    "link": (_SOURCE._replace(keeps=True), _TARGET),
    "rename": (_SOURCE, _TARGET),
    "replace": (_SOURCE, _TARGET),
}


class Redirection:
    """Patches the file functions of Python, and those of compiled code that scripts save with."""

    def __init__(self, view: View):
        self.view = view
        for name, paths in (_CHANGING_CONTENT | (_OTHERS if view.root else {})).items():
            wrap(os, name, self._around(*paths))
        wrap(os, "open", self._os_open)
        wrap(io, "open", self._open, builtins)
        wrap(torch.serialization, "save", self._around(_SAVED), torch)
        wrap(torch.jit, "save", self._around(_SAVED))
        wrap(safetensors.torch, "serialize_file", self._around(_SAVED._replace(keyword="filename")))
        when_imported("sqlite3", lambda m: wrap(m, "connect", self._database))
        if view.root:
            wrap(os, "scandir", self._scandir)
            self._redirect_compiled_code()

    def _redirect_compiled_code(self) -> None:
        reads = self._around(_Path(0, "filename", writes=False))
        wrap(safetensors, "safe_open", reads, safetensors.torch)
        wrap(torch.serialization, "load", self._around(_Path(0, "f", writes=False)), torch)
        wrap(torch.jit, "load", self._around(_Path(0, "f", writes=False)))
        saves = self._around(_SAVED._replace(keyword="path"))
        when_imported("tokenizers", lambda module: wrap(module.Tokenizer, "save", saves))
        # What a script compiles, it hands to a compiler and then loads.
        wrap(subprocess.Popen, "__init__", self._start_program)
        wrap(ctypes.CDLL, "__init__", self._around(_Path(1, "name", writes=False)))
        loads = self._around(_Path(1, "location", writes=False))
        wrap(importlib.util, "spec_from_file_location", loads)

    def _around(self, *paths: _Path) -> Callable[..., Any]:
        return lambda original, *args, **kwargs: self._call(original, paths, args, kwargs)

    def _open(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
        path = _Path(0, "file", writes=bool(set(mode) & set("wax+")), keeps="w" not in mode)
        has_opener = kwargs.get("opener") is not None  # which gives the path its own meaning
        return self._call(original, () if has_opener else (path,), args, kwargs)

    def _os_open(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
        writes, follows = bool(flags & _FOR_WRITING), not flags & os.O_NOFOLLOW
        keeps = bool(flags & os.O_EXCL or not flags & os.O_TRUNC or not flags & os.O_CREAT)
        return self._call(original, (_Path(0, "path", writes, follows, keeps),), args, kwargs)

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        entries = original(path)
        return entries if self.view.is_busy else _Listing(entries, "." if path is None else path)

    def _start_program(
        self, original: Any, process: Any, args: Any, *rest: Any, **kwargs: Any
    ) -> None:
        """Give a program the view's place for each absolute path among its arguments."""

        def placed(word: Any) -> Any:
            is_path = isinstance(word, str | os.PathLike) and os.path.isabs(word)
            return self._place(word, _READ._replace(follows=False), {}) if is_path else word

        if isinstance(args, list | tuple):
            args = [*args[:1], *map(placed, args[1:])]
        original(process, args, *rest, **kwargs | {"cwd": placed(kwargs.get("cwd"))})

    def _database(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("database")
        is_file = name not in ("", ":memory:") and not kwargs.get("uri")
        return self._call(original, (_Path(0, "database"),) if is_file else (), args, kwargs)

    def _call(self, original: Any, paths: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = list(args)
        for path in () if self.view.is_busy else paths:
            if path.position < len(arguments):
                arguments[path.position] = self._place(arguments[path.position], path, kwargs)
            elif path.keyword in kwargs:
                kwargs[path.keyword] = self._place(kwargs[path.keyword], path, kwargs)
        return original(*arguments, **kwargs)

    def _place(self, given: Any, path: _Path, kwargs: dict[str, Any]) -> Any:
        """What to pass in place of an argument. It stays as it was given if that leads there."""
        if not isinstance(given, str | bytes | os.PathLike) or not (path.writes or self.view.root):
            return given
        if not (name := os.fsdecode(given)):
            return given
        if kwargs.get(path.start) is not None:
            name = anchored(name, kwargs[path.start])
        follows = path.follows and kwargs.get("follow_symlinks", True)
        if path.writes:
            place = self.view.to_write(name, follows, path.keeps)
        else:
            place = self.view.to_read(name, follows)
        if self.view.are_same(name, place, follows):
            return given
        return os.fsencode(place) if isinstance(given, bytes) else place


class _Listing:
    """What `os.scandir` gives, with each stand-in showing as the entry that it stands for."""

    def __init__(self, entries: Any, folder: Any):
        self._entries, self._folder = entries, folder
        self.close = entries.close

    def __next__(self) -> Any:
        entry = next(self._entries)
        if isinstance(self._folder, int):
            return _Entry(entry.name, entry.name, self._folder) if entry.is_symlink() else entry
        path = os.path.join(self._folder, entry.name)
        return _Entry(entry.name, path, None) if entry.is_symlink() or entry.path != path else entry

    def __iter__(self) -> _Listing:
        return self

    __enter__ = __iter__

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass
class _Entry:
    """An `os.DirEntry` that asks the view."""

    name: Any
    path: Any
    _folder: int | None

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._folder, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(follow_symlinks=False))

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def __fspath__(self) -> Any:
        return self.path

    def _mode(self, follow_symlinks: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow_symlinks).st_mode
        except FileNotFoundError:
            return 0
