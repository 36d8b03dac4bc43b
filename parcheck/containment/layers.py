"""Layers: folders that take a run's writes, each at its real path.

A stand-in is a link in a layer that takes the place of a real entry. Its target starts with a mark,
which tells it from the links that the script makes.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress

SMALL_BYTES = 1 << 16  # a file below this is copied at once, for the sake of compiled code
# The daemons that a run may talk to: they look up users, and keep the GPU's driver loaded.
SERVICES = ("/run/nscd", "/run/systemd/userdb", "/var/lib/sss/pipes", "/run/nvidia-persistenced")


def make_like(folder: str, layer: str) -> None:
    """Make a folder in the layer that has the real one's mode and times, and is ours."""
    with suppress(FileExistsError):
        os.mkdir(layer + folder)
    with suppress(FileNotFoundError):
        real = os.stat(folder)
        os.chmod(layer + folder, stat.S_IMODE(real.st_mode) | stat.S_IRWXU)
        os.utime(layer + folder, ns=(real.st_atime_ns, real.st_mtime_ns))


def stand_in(path: str, layer: str, mark: str) -> None:
    """Put a copy of a link or of a small file in the layer, and a stand-in for anything larger."""
    real = os.lstat(path)
    is_small = stat.S_ISREG(real.st_mode) and real.st_size < SMALL_BYTES
    if stat.S_ISLNK(real.st_mode) or (is_small and os.access(path, os.R_OK)):
        shutil.copy2(path, layer + path, follow_symlinks=False)
    elif not stat.S_ISSOCK(real.st_mode):
        os.symlink(mark + path, layer + path)


def take_over(paths: Iterable[str], layer: str, mark: str) -> None:
    """Put these entries in the layer ahead of any write. Each comes after the folder it is in."""
    folders = []
    for path in paths:
        if not os.path.lexists(layer + path) and not os.path.islink(layer + os.path.dirname(path)):
            with suppress(OSError):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    make_like(path, layer)
                    folders.append(path)
                else:
                    stand_in(path, layer, mark)
    for folder in folders:  # a script may tell its newest checkpoint by these
        with suppress(OSError):
            real = os.stat(folder)
            os.utime(layer + folder, ns=(real.st_atime_ns, real.st_mtime_ns))


def copy(layer: str, to: str) -> None:
    """Start a layer with what another holds."""

    def copy_entry(source: str, target: str) -> None:
        if stat.S_ISREG(os.lstat(source).st_mode):
            shutil.copy2(source, target)
        else:  # such as an overlay's record of a deletion
            os.link(source, target)

    shutil.copytree(layer, to, symlinks=True, copy_function=copy_entry)


def remove(folder: str) -> None:
    """Remove a folder, even where the script or an overlay has taken away the right to."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
