"""What the command line asks for, and the sandbox for it. Nothing here waits for torch."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from parcheck import codec
from parcheck.containment import places
from parcheck.containment.rules import Permissions
from parcheck.containment.sandbox import Sandbox
from parcheck.launch.server import Interpreter
from parcheck.script.sides.commit import Checkout

PROGRAM = "parcheck.script.rank.program"
_ENTER_SANDBOX = "parcheck.script.rank.contained:enter_server"


@dataclass
class Request:
    target: str
    is_module: bool
    arguments: list[str]
    one_rank_arguments: list[str]
    world: int
    steps: int
    seed: int
    timeout: float
    batches: str = ""
    local_batch_norm: bool = False
    preload: tuple[str, ...] = ()
    permissions: Permissions = field(default_factory=Permissions)
    ignore: tuple[str, ...] = ()
    layouts: str = ""
    checkout: Checkout | None = None  # of the oracle's commit
    python: Interpreter | None = None  # the oracle's

    @property
    def is_change(self) -> bool:
        """Whether the oracle is the script before a change, rather than at a smaller world."""
        return self.world == 1 or bool(self.checkout or self.python)

    @cached_property
    def named_places(self) -> places.NamedPaths:
        """The paths that the script's arguments and constants name, where it may want to write."""
        source = ""
        with suppress(OSError):  # a module may lie outside the working folder
            file = f"{self.target.replace('.', '/')}.py" if self.is_module else self.target
            source = Path(file).read_text(errors="replace")
        return places.named_in([self.target, *self.arguments, *self.one_rank_arguments], source)


class Sandboxes(NamedTuple):
    """They are one, unless the oracle has a Python of its own."""

    tested: Sandbox
    oracle: Sandbox
    recordings: str  # a folder that both can write to


@contextmanager
def open_sandboxes(request: Request) -> Iterator[Sandboxes]:
    """Start the fork servers. They import torch while this process does."""
    with ExitStack() as stack:
        tested = oracle = stack.enter_context(closing(_open(request, request.permissions)))
        recordings = tempfile.mkdtemp(prefix="recordings-", dir=tested.server.folder)
        if request.python:
            writable = (*request.permissions.writable, recordings)
            permissions = structs.replace(request.permissions, writable=writable)
            oracle = stack.enter_context(closing(_open(request, permissions, request.python)))
        yield Sandboxes(tested, oracle, recordings)


def _open(request: Request, permissions: Permissions, python: Interpreter | None = None) -> Sandbox:
    sandbox = Sandbox(permissions, request.named_places, python)
    sandbox.server.preload([PROGRAM, "torch._dynamo"], required=True)
    sandbox.server.preload(["torch.distributed.fsdp"])
    sandbox.server.invoke(_ENTER_SANDBOX, codec.to_plain(sandbox.admission()))
    # What is preloaded would be the working tree's code on both sides.
    sandbox.server.preload(() if request.checkout else request.preload, required=True)
    return sandbox
