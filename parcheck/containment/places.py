"""Where a script is likely to write, as far as that can be told before it runs."""

from __future__ import annotations

import os
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from parcheck.containment.rules import is_within

_MOST_ENTRIES = 2000  # that are looked at below one place: a folder of data must cost no time
_QUOTED_PATH = re.compile(r"""["']((?:/|~/|\.\./)[^"'\s{\0]+)""")


class Terrain(Struct):
    """What the command can see of the files, and a user namespace cannot."""

    working_folder: str
    places: list[str]
    # Entries of another owner or group that lie in the way of a write. A user namespace knows only
    # the user's own ids, so an overlay cannot copy them into its layer.
    foreign: list[str]

    def leads_through(self, folder: str) -> bool:
        return any(is_within(place, [folder]) for place in self.places)

    def entries_of(self, folder: str) -> list[str]:
        """A folder's entries. Of one that may not be listed, those on the way to a place."""
        try:
            names = set(os.listdir(folder))
        except OSError:
            within = (place for place in self.places if is_within(place, [folder]))
            names = {name for place in within for name in Path(place).relative_to(folder).parts[:1]}
        return [os.path.join(folder, name) for name in sorted(names)]


class NamedPaths(NamedTuple):
    """The paths that a script's command line and its source may mean."""

    arguments: list[str]
    constants: list[str]


def named_in(words: Iterable[str], source: str) -> NamedPaths:
    values = [word.rpartition("=")[2] for word in words]
    arguments = [value for value in values if "/" in value or os.path.lexists(value)]
    return NamedPaths(resolved(arguments), resolved(_QUOTED_PATH.findall(source)))


def usual() -> list[str]:
    """Where any script may write."""
    return resolved([".", "~", tempfile.gettempdir(), "/tmp", "/var/tmp"])


def resolved(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(os.path.expanduser(path)) for path in paths))


def survey(named: NamedPaths) -> Terrain:
    tops = [*resolved([".", ".."]), *named.arguments, *named.constants]
    places = [*tops, *usual(), *resolved(filter(os.path.isabs, os.environ.values()))]
    if os.geteuid() == 0:
        return Terrain(os.getcwd(), places, [])
    candidates = {*places, *(path for top in tops for path in _entries_below(top))}
    writable = {Path(path) for path in candidates if _may_write(path)}
    on_the_way = {each for path in writable for each in (path, *path.parents)}
    foreign = {each for path in filter(_is_foreign, on_the_way) for each in (path, *path.parents)}
    return Terrain(os.getcwd(), places, [str(path) for path in sorted(foreign)])


def _entries_below(top: str) -> Iterator[str]:
    """The first of them, the nearest first, through links to folders too."""
    waiting, left = deque([top]), _MOST_ENTRIES
    while waiting and left:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in islice(entries, min(left, _MOST_ENTRIES // 4)):
                left -= 1
                path = os.path.realpath(entry) if entry.is_symlink() else entry.path
                if entry.is_dir():
                    waiting.append(path)
                yield path


def _may_write(path: str) -> bool:
    """Whether the user may change this entry, or create it."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK)


def _is_foreign(path: Path) -> bool:
    with suppress(OSError):
        entry = path.lstat()
        return (entry.st_uid, entry.st_gid) != (os.geteuid(), os.getegid())
    return False
