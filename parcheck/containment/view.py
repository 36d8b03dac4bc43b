"""A run's view of the files, for what the kernel does not redirect.

The layer starts as a tree of stand-ins for the real entries. Before Python writes to a path, the
stand-ins along it give way: a folder's to a folder of stand-ins, and a file's to a copy.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from parcheck.containment import layers, overlays
from parcheck.containment.gate import SHARED_MEMORY
from parcheck.containment.rules import Method, Rules, is_within

_MARK = "/./."  # of a stand-in, where there are no overlays
_KERNELS = ("/dev", "/proc", "/sys")
_MOST_LINKS = 40
# Compiled code and other programs write without asking the view. So it starts with folders of its
# own, and copies of small files, for as many entries as take no noticeable time.
_ENTRIES_AHEAD = 2000


class View:
    """Turns the paths that a script names into those that it is to use."""

    def __init__(self, rules: Rules, run: int):
        self._lock = f"{rules.shared}/view.lock"
        self._thread = threading.local()
        self._real = [*_KERNELS, *rules.writable]
        if rules.method is Method.OVERLAYS:  # the layer is the root, and has few stand-ins
            self.root, self._mark, self._roots = "", overlays.REAL, [overlays.REAL]
            self._lasting: dict[str, str] = {}
        else:
            self.root, self._mark = rules.layer(run), _MARK
            self._roots = [self.root, rules.layer(0), rules.cache_layer]
            self._real += [rules.folder, *rules.caches]
            self._lasting = dict.fromkeys(rules.lasting, rules.cache_layer)

    @property
    def is_busy(self) -> bool:
        """Whether this thread's file operations are the view's own."""
        return getattr(self._thread, "is_busy", False)

    def to_read(self, path: str, follow: bool = True) -> str:
        with self._busy():
            return self._resolve(path, follow)[1]

    def to_write(self, path: str, follow: bool = True, keep: bool = True) -> str:
        """Where to change an entry. With `keep` it becomes the layer's own, content and all."""
        with self._busy():
            name, place = self._resolve(path, follow)
            if self._is_real(name):
                return place
            root = self._root_of(name)
            with open(self._lock, "w") as lock:  # the ranks share the view
                fcntl.flock(lock, fcntl.LOCK_EX)
                for folder in reversed(Path(name).parents):
                    self._own(root + str(folder))
                if keep:
                    self._own(root + name)
                elif follow and self._original(root + name) and os.path.isfile(root + name):
                    os.unlink(root + name)
            return root + name

    def are_same(self, path: str, place: str, follow: bool) -> bool:
        """Whether the kernel takes a path to the place that the view has for it."""

        def resolved(name: str) -> str:
            folder, last = os.path.split(name.rstrip("/") or "/")
            if follow or last in ("", ".", ".."):
                return os.path.realpath(name)
            return os.path.join(os.path.realpath(folder), last)

        with self._busy():
            return path == place or resolved(path) == resolved(place)

    def reach(self, folder: str) -> str:
        """Make a real folder the layer's own, with those above it. Returns its place."""
        root, path = self._root_of(folder), Path(folder)
        os.makedirs(root, exist_ok=True)
        for each in [*reversed(path.parents), path]:
            place = root + str(each)
            if self._original(place):
                os.unlink(place)
            layers.make_like(str(each), root)
            with suppress(OSError):  # it may be entered, but not listed
                self._fill(place, str(each))
        return root + folder

    def fill_ahead(self, folder: str) -> None:
        """Make the nearest folders and small files within a folder the layer's own."""
        waiting, left = deque([self.root + folder]), _ENTRIES_AHEAD
        while waiting:
            for entry in list(islice(os.scandir(waiting.popleft()), _ENTRIES_AHEAD)):
                if self._is_real(entry.path.removeprefix(self.root)) or entry.name.startswith("."):
                    continue
                with suppress(OSError):
                    original = self._original(entry.path)
                    if original and (cost := _cost_of_owning(original, left)) <= left:
                        left -= cost
                        self._own(entry.path)
                    if stat.S_ISDIR(os.lstat(entry.path).st_mode):
                        waiting.append(entry.path)

    def _resolve(self, path: str, follow: bool) -> tuple[str, str]:
        """An entry's name, which passes through no link, and the place where the entry is."""
        waiting = self._parts(os.path.join(os.getcwd(), path) if path[:1] != "/" else path)
        trail, links = [("", self.root)], 0
        while waiting:
            part = waiting.pop()
            if part == "..":
                trail = trail[:-1] or trail
                continue
            name, place = f"{trail[-1][0]}/{part}", f"{trail[-1][1]}/{part}"
            if self._is_real(name):
                place = name
            elif name in self._lasting or name == SHARED_MEMORY:
                place = self._root_of(name) + name
            place = self._original(place) or place
            target = _target_of(place) if waiting or follow else ""
            if not target or is_within(name, ["/proc"]):  # whose links lead to no path
                trail.append((name, place))
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            trail = trail[:1] if target.startswith("/") else trail
            waiting += self._parts(target)
        name, place = trail[-1]
        return name or "/", place.removeprefix(_MARK) or "/"

    def _parts(self, path: str) -> list[str]:
        """The parts of a path as the script would have spelt it, the last first."""
        for root in self._roots:
            if is_within(path, [root]):
                path = path.removeprefix(root)
        return [part for part in reversed(path.split("/")) if part not in ("", ".")]

    def _is_real(self, name: str) -> bool:
        if is_within(name, [SHARED_MEMORY]):  # the one folder of /dev that can hold a user's files
            return is_within(name, self._real[len(_KERNELS) :])
        return is_within(name, self._real)

    def _root_of(self, name: str) -> str:
        roots = (root for folder, root in self._lasting.items() if is_within(name, [folder]))
        return next(roots, self.root)

    def _original(self, place: str) -> str:
        """The real entry, if a stand-in is in this place."""
        target = _target_of(place)
        return target if target.startswith(f"{self._mark}/") else ""

    def _own(self, place: str) -> None:
        if not (original := self._original(place)):
            return
        draft = f"{os.path.dirname(place)}/.parcheck-draft"
        mode, times = os.lstat(original).st_mode, os.stat(os.path.dirname(place))
        if stat.S_ISDIR(mode):
            os.listdir(original)  # if that is forbidden, no draft is left
            os.mkdir(draft)
            self._fill(draft, original.removeprefix(self._mark))
            shutil.copystat(original, draft)
            os.chmod(draft, stat.S_IMODE(mode) | stat.S_IRWXU)
            os.unlink(place)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            shutil.copy2(original, draft, follow_symlinks=False)
        else:
            return
        os.rename(draft, place)
        os.utime(os.path.dirname(place), ns=(times.st_atime_ns, times.st_mtime_ns))

    def _fill(self, place: str, folder: str) -> None:
        for name in os.listdir(self._mark + folder):
            with suppress(FileExistsError):
                os.symlink(self._mark + os.path.join(folder, name), f"{place}/{name}")

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._thread.is_busy = True
        try:
            yield
        finally:
            self._thread.is_busy = False


def _target_of(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def _cost_of_owning(path: str, most: int) -> int:
    """How many entries that would make, or just above `most` if that is too many or too large."""
    entry = os.lstat(path)
    if stat.S_ISDIR(entry.st_mode):
        with os.scandir(path) as entries:
            return 1 + len(list(islice(entries, most)))
    return 1 if entry.st_size < layers.SMALL_BYTES else most + 1
