"""What the warden asks of each way to contain a script."""

from __future__ import annotations

from collections.abc import Sequence

from parcheck.containment.places import Terrain


class Walls:
    """Making them, `confine` and `watch` raise OSError if the machine does not allow this way."""

    listeners: Sequence[int] = ()  # descriptors at which the kernel's questions arrive

    def confine(self) -> None:
        """Restrict this process, the warden's child, which is about to become the fork server."""

    def watch(self, server: int) -> None:
        """Start to watch over that child."""

    def serve(self, listener: int) -> None:
        """Answer the question that has arrived."""

    def begin(self, run: int, terrain: Terrain) -> None:
        """Prepare a run's layer, which starts with what the fork server's imports wrote."""

    def end(self, run: int) -> None:
        """Let go of a run's layer, which is then removed."""

    def close(self, keep_caches: bool) -> None:
        """Clear up, after every contained process has ended."""
