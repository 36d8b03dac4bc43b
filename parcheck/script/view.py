"""A private view of the working folder, in which a run of the script reads and writes.

The view is a folder of links to the real entries. A link is replaced by a copy before a write.
"""

from __future__ import annotations

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

# Compiled libraries write without passing through Python. So the view starts with real folders, and
# copies of small files, for as many entries as take no noticeable time.
_ENTRIES_AHEAD = 2000
_COPIED_AHEAD = 1 << 16  # bytes


def make_view(real: Path, private: Path) -> None:
    """The view stands at the same path under `private`, so that `..` leads where it did."""
    here = private
    for folder, name in zip(reversed(real.parents), real.parts[1:], strict=True):
        with suppress(OSError):
            for sibling in os.listdir(folder):
                if sibling != name:
                    (here / sibling).symlink_to(folder / sibling)
        here /= name
        here.mkdir()
    waiting, entries = deque([(real, here)]), 0
    while waiting:
        source, view = waiting.popleft()
        found = list(os.scandir(source))
        entries += len(found)
        for entry in found:
            ahead = entries < _ENTRIES_AHEAD and os.access(entry, os.R_OK)
            ahead &= not (entry.name.startswith(".") or private.is_relative_to(entry.path))
            if ahead and entry.is_dir(follow_symlinks=False) and _is_small(entry.path):
                (view / entry.name).mkdir()
                waiting.append((Path(entry.path), view / entry.name))
            elif ahead and entry.is_file() and entry.stat().st_size < _COPIED_AHEAD:
                shutil.copy2(entry, view / entry.name)
            else:
                (view / entry.name).symlink_to(entry.path)


def _is_small(folder: str) -> bool:
    with os.scandir(folder) as entries:
        return all(count < _ENTRIES_AHEAD for count, _ in enumerate(entries))
