"""Lets Python rename, link and remove across the mounts that the overlays add.

They part one disk into several mounts, and an overlay cannot rename a real folder. Programs such as
`mv` copy in those cases by themselves.
"""

from __future__ import annotations

import errno
import functools
import os
import shutil
from collections.abc import Callable
from typing import Any

from parcheck.hooks.patches import wrap

_SEAMS = (errno.EXDEV, errno.EOVERFLOW, errno.EBUSY)


def hide_seams() -> None:
    for name, by_copying in (("rename", _move), ("replace", _move), ("link", _copy)):
        wrap(os, name, functools.partial(_or_else, by_copying))
    # A folder beside a mount is a mount itself, and so can only be emptied.
    wrap(os, "rmdir", functools.partial(_unless_an_empty_mount, errno.EBUSY))
    wrap(os, "mkdir", functools.partial(_unless_an_empty_mount, errno.EEXIST))


def anchored(path: Any, descriptor: int | None) -> str:
    """A path that means the same without the descriptor of the folder that it starts from."""
    folder = "" if descriptor is None else os.readlink(f"/proc/self/fd/{descriptor}")
    return os.path.join(folder, os.fsdecode(path))


def _or_else(
    by_copying: Callable[[str, str], None], original: Any, src: Any, dst: Any, **kwargs: Any
) -> None:
    try:
        original(src, dst, **kwargs)
    except OSError as error:
        if error.errno not in _SEAMS or os.fsdecode(src).endswith(".parcheck-draft"):
            raise
        by_copying(anchored(src, kwargs.get("src_dir_fd")), anchored(dst, kwargs.get("dst_dir_fd")))


def _move(source: str, target: str) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.lexists(target):
            os.rmdir(target)  # which fails, as a rename would, unless it is an empty folder
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        draft = f"{target}.{os.getpid()}.parcheck-draft"  # a rank may be waiting for the target
        _copy(source, draft)
        os.replace(draft, target)
        os.unlink(source)


def _copy(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    shutil.copy2(source, target, follow_symlinks=False)


def _unless_an_empty_mount(
    number: int, original: Any, path: Any, *args: Any, **kwargs: Any
) -> None:
    try:
        original(path, *args, **kwargs)
    except OSError as error:
        folder = anchored(path, kwargs.get("dir_fd"))
        if error.errno != number or not os.path.ismount(folder) or os.listdir(folder):
            raise
