"""What a contained script may do, as the command, the warden and the ranks tell each other."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct


class Method(Enum):
    """How a script is contained, from the best to the worst."""

    OVERLAYS = "user namespaces"
    LANDLOCK = "Landlock"
    PYTHON = "Python alone"


class Permissions(Struct, frozen=True):
    """What the user has allowed on the command line."""

    writable: tuple[str, ...] = ()
    network: bool = False
    uncontained: bool = False


class Rules(Struct):
    """The same for the fork server and for every run. No path here passes through a link."""

    method: Method
    permissions: Permissions
    folder: str  # the sandbox's temporary folder
    caches: list[str]  # what is added to these is kept for good
    lasting: list[str]  # what is written to these lasts from one run to the next
    listeners: list[tuple[int, int]]  # the port and inode of each server that was there before

    @property
    def shared(self) -> str:
        """The folder in which the ranks leave their output and their recordings."""
        return f"{self.folder}/ranks"

    @property
    def writable(self) -> list[str]:
        """Where writes are real."""
        return [self.shared, *self.permissions.writable]

    @property
    def root(self) -> str:
        """Where the fork server's root is mounted. It lies beside the folder, and not within it,
        so that no removal of that folder can reach real files through a mount."""
        return f"{self.folder}.root"

    @property
    def cache_layer(self) -> str:
        """The folder that takes the writes to caches, in every run."""
        return f"{self.folder}/caches"

    def layer(self, run: int) -> str:
        """The folder that takes a run's writes, each at its real path. Run 0 is the fork server."""
        return f"{self.folder}/{run}"


class Admission(Struct):
    """What a rank needs to enter its run."""

    rules: Rules
    run: int
    working_folder: str
    environment: dict[str, str]


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """Those of the paths that lie within no other."""
    found: list[str] = []
    for path in sorted(paths):
        if not is_within(path, found):
            found.append(path)
    return found
