"""Roots that look like the real one, and in which every write goes to a layer that is thrown away.

A user namespace may put no overlay on a folder that has a mount below it, and `/` always has. The
layer therefore holds a likeness of each such folder, and overlays go on the folders within.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import struct
from contextlib import suppress
from pathlib import Path

from parcheck.containment import caches, layers, linux, namespaces
from parcheck.containment.places import Terrain
from parcheck.containment.rules import Rules, is_within, outermost
from parcheck.containment.walls import Walls

REAL = "/.parcheck-real"  # in every root: the real files, read-only
RUN = "/.parcheck-run"  # in the fork server's root: the root of the run at hand

_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
_DETACH = 2
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_KERNELS = ("/dev", "/proc", "/sys")
_SHARED_MEMORY = "/dev/shm"
_MOST_OVERLAYS = 100  # side by side, as in a /home of thousands; the rest are linked to


class Overlays(Walls):
    """The warden's work where there are user namespaces."""

    def __init__(self, rules: Rules, terrain: Terrain):
        self._rules = rules
        self._root = rules.root
        self._cache_layer = rules.cache_layer
        self._caches = outermost(rules.caches + rules.lasting)
        self._mounts = _mount_points()
        namespaces.enter(own_network=not rules.permissions.network)
        _mount("/", flags=_PRIVATE | _RECURSIVE)
        os.mkdir(self._root, 0o700)
        os.mkdir(rules.layer(0))
        self._build(self._root, rules.layer(0), terrain)
        for cache in self._caches:
            os.makedirs(self._cache_layer + cache)
            with suppress(OSError):
                os.makedirs(self._root + cache, exist_ok=True)
                self._cover(cache, self._root, self._cache_layer, terrain)
        self._let_through(self._root)

    def confine(self) -> None:
        change_root(self._root)
        namespaces.limit_programs()

    def begin(self, run: int, terrain: Terrain) -> None:
        layer, root = self._rules.layer(run), self._root + RUN
        layers.copy(self._rules.layer(0), layer)
        self._build(root, layer, terrain)
        for cache in self._caches:
            with suppress(OSError):
                _bind(self._root + cache, root + cache)
        self._let_through(root)

    def end(self, run: int) -> None:
        _unmount(self._root + RUN)

    def close(self, keep_caches: bool) -> None:
        _unmount(self._root)
        for cache in outermost(self._rules.caches) if keep_caches else ():
            caches.add_new_files(self._cache_layer + cache, cache)

    def _build(self, root: str, layer: str, terrain: Terrain) -> None:
        for name in (*_KERNELS, REAL, RUN):
            os.makedirs(layer + name, exist_ok=True)
        self._cover("/", root, layer, terrain)
        _mount(root, flags=_UNBINDABLE)  # or a bind of the real files would take it along
        _bind("/", root + REAL, read_only=True)
        for folder in _KERNELS:  # devices can be written to all the same
            _bind(folder, root + folder, read_only=folder != "/proc")
        if os.path.isdir(_SHARED_MEMORY) and not os.path.islink(_SHARED_MEMORY):
            memory = f"{layer}.memory"  # for batches and collectives, a disk is too slow
            os.mkdir(memory)
            _mount(memory, "tmpfs", "tmpfs")
            os.makedirs(f"{memory}/layer{_SHARED_MEMORY}")
            self._cover(_SHARED_MEMORY, root, f"{memory}/layer", terrain)
            _unmount(memory)

    def _let_through(self, root: str) -> None:
        for service in filter(os.path.isdir, layers.SERVICES):  # an overlay hides its sockets
            with suppress(OSError):
                _bind(service, root + service, read_only=True)
        for path in outermost(self._rules.writable):
            if os.path.islink(root + path):  # a large file beside a mount
                os.unlink(root + path)
                Path(root + path).touch()
            _bind(path, root + path)

    def _cover(self, top: str, root: str, layer: str, terrain: Terrain) -> None:
        """Show the real folder `top` under `root`, with its writes going to `layer`."""
        trees = self._lay_out(top, layer, terrain) if os.path.isdir(top) else []
        layers.take_over([path for path in terrain.foreign if is_within(path, trees)], layer, REAL)
        _mount(root + top, layer + top, flags=_BIND)
        for tree in trees:
            try:
                _overlay(tree, layer, root)
            except OSError as error:
                if is_within(terrain.working_folder, [tree]):
                    raise OSError(f"no overlay on {tree} with its layer in TMPDIR") from error
                with suppress(OSError):  # a file system that takes none, or is out of reach
                    _bind(tree, root + tree, read_only=True)

    def _lay_out(self, folder: str, layer: str, terrain: Terrain) -> list[str]:
        """Make the likenesses in the layer. Returns the folders that are to get an overlay."""
        if not any(mount != folder and is_within(mount, [folder]) for mount in self._mounts):
            return [folder]
        trees: list[str] = []
        for path in terrain.entries_of(folder):
            with suppress(OSError):
                is_wanted = len(trees) < _MOST_OVERLAYS or terrain.leads_through(path)
                if path in _KERNELS or os.path.islink(layer + path):
                    continue
                if stat.S_ISDIR(os.lstat(path).st_mode) and is_wanted:
                    layers.make_like(path, layer)
                    trees += self._lay_out(path, layer, terrain)
                elif not os.path.lexists(layer + path):
                    layers.stand_in(path, layer, REAL)
        return trees


def change_root(root: str) -> None:
    working_folder = os.getcwd()
    os.chroot(root)
    os.chdir(working_folder)


def _overlay(tree: str, layer: str, root: str) -> None:
    work = f"{layer}.work/{os.urandom(8).hex()}"
    os.makedirs(work)
    shutil.copymode(tree, layer + tree)
    folders = {"lowerdir": tree, "upperdir": layer + tree, "workdir": work}
    options = [name + "=" + re.sub(r"([\\,:])", r"\\\1", path) for name, path in folders.items()]
    # Unless it is volatile, unmounting it waits for the whole disk to be synchronised.
    _mount(root + tree, "overlay", "overlay", data=",".join([*options, "userxattr,volatile"]))


def _bind(source: str, target: str, read_only: bool = False) -> None:
    _mount(target, source, flags=_BIND | _RECURSIVE)
    if read_only:
        change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        try:
            linux.call("syscall", _MOUNT_SETATTR, _AT_CWD, target, _AT_RECURSIVE, change, 32)
        except OSError:
            _unmount(target)
            raise


def _mount(target: str, source: str = "", kind: str = "", flags: int = 0, data: str = "") -> None:
    linux.call("mount", source or None, target, kind or None, flags, data or None)


def _unmount(target: str) -> None:
    """Take away every mount at this path, with those below."""
    with suppress(OSError):
        while True:
            linux.call("umount2", target, _DETACH)


def _mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    paths = (line.split(b" ")[4] for line in lines)
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), p)) for p in paths]
