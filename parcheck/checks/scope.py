"""What the checks know of the test that calls them, and where they leave their records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parcheck.errors import Mismatch
from parcheck.explore.variation import InputOutline, Variation
from parcheck.results import Comparison

Searching = Callable[[Mismatch, list[Comparison], float], AbstractContextManager[None]]


@dataclass
class Scope:
    """One test on one rank. Outside pytest the defaults apply and nothing is kept."""

    nodeid: str = ""
    test: str = ""  # as in Cell
    rerun: str = ""  # the command that runs this cell again
    seed: int = 0
    dtype: str = ""
    worlds: tuple[int, ...] = ()  # every world at which this run has the test
    mesh: Callable[[], Any] = lambda: None  # a function: a mesh is built only when asked for
    golden_dir: Path = Path("golden")
    update_golden: bool = False
    # The golden files to record if the whole test passes, and where each waits. None: at once.
    pending_goldens: dict[Path, Path] | None = None
    dump_dir: Path | None = None
    run_dir: Path | None = None  # temporary, and shared by every rank and worker of this run
    search: bool = True  # whether a failed check may run anything again to find the cause
    # `with searching(mismatch, comparisons, seconds):` goes around that search. If a rank crashes,
    # hangs or raises inside, or the seconds pass, the test is reported as this mismatch.
    searching: Searching = lambda mismatch, comparisons, seconds: nullcontext()
    variation: Variation | None = None  # under `parcheck explore`, which reads the outline
    outline: InputOutline = field(default_factory=InputOutline)

    # A check's first rank records it, so a test's records are those of all its ranks, joined.
    comparisons: list[Comparison] = field(default_factory=list)
    checks: int = 0

    @property
    def is_varied(self) -> bool:
        return self.variation not in (None, Variation())


_active: list[Scope] = []


def current() -> Scope:
    return _active[-1] if _active else Scope()


@contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    _active.append(scope)
    try:
        yield scope
    finally:
        _active.pop()
