"""What the command line asks for, and the sandbox for it. Nothing here waits for torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from parcheck import codec
from parcheck.containment import places
from parcheck.containment.rules import Permissions
from parcheck.containment.sandbox import Sandbox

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

    @cached_property
    def named_places(self) -> places.NamedPaths:
        """The paths that the script's arguments and constants name, where it may want to write."""
        source = ""
        with suppress(OSError):  # a module may lie outside the working folder
            file = f"{self.target.replace('.', '/')}.py" if self.is_module else self.target
            source = Path(file).read_text(errors="replace")
        return places.named_in([self.target, *self.arguments, *self.one_rank_arguments], source)


def open_sandbox(request: Request) -> Sandbox:
    """Start the fork server in its sandbox. It imports torch while this process does."""
    sandbox = Sandbox(request.permissions, request.named_places)
    sandbox.server.preload([PROGRAM, "torch._dynamo"], required=True)
    sandbox.server.preload(["torch.distributed.fsdp"])
    sandbox.server.invoke(_ENTER_SANDBOX, codec.to_plain(sandbox.admission()))
    sandbox.server.preload(request.preload, required=True)
    return sandbox
