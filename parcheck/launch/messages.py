"""What the controller and its ranks say to each other.

A program adds messages of its own by subclassing `Job` and `Result`, in a module of parcheck that
loads no torch. The fork server's messages are in `server`, and those of torchrun in `agent`.
"""

from __future__ import annotations

import json
import pkgutil
from functools import cache
from typing import Any

from msgspec import Struct

from parcheck import codec
from parcheck.results import Comparison


class Message(Struct, omit_defaults=True):
    """It travels as a line of JSON: the name of its class, then its fields."""


def pack(message: Message) -> bytes:
    name = f"{type(message).__module__}:{type(message).__name__}"
    return json.dumps([name, codec.to_plain(message)]).encode()


def unpack(line: bytes | bytearray) -> Message:
    name, fields = json.loads(line)
    return codec.decode(_class_named(name), fields)


@cache
def _class_named(name: str) -> type[Message]:
    cls = pkgutil.resolve_name(name) if name.startswith("parcheck.") else None
    if not (isinstance(cls, type) and issubclass(cls, Message)):
        raise codec.DecodeError(f"{name} is not one of parcheck's messages")
    return cls


# How a rank starts


class Program(Struct):
    """What every rank of a pool runs."""

    entry: str  # "module:function". It is called with the Rank, and ends by calling its `leave`
    cwd: str
    path: list[str]  # sys.path
    capture: bool = True  # stdout and stderr go to files, and come back with each result
    preload: list[str] = []
    init_group: bool = True  # False for a program that makes the default group itself
    arguments: dict[str, Any] = {}  # a Struct of the program's own, through `codec`


class DefaultGroup(Struct, frozen=True):
    """How the ranks make their default process group."""

    backend: str = ""  # as for init_process_group; by default NCCL on CUDA and gloo on the CPU
    # True: it gets device_id=. False: NCCL connects at the first call, as it does outside parcheck.
    # None: no device_id=, but connected beforehand, so that no test depends on being the first.
    eager: bool | None = None

    def backend_for(self, device: str) -> str:
        """The backend that serves tensors on "cpu" or "cuda"; empty if there is none."""
        if ":" in self.backend:
            return dict(pair.split(":") for pair in self.backend.split(",")).get(device, "")
        if device == "cpu":
            return "" if self.backend == "nccl" else "gloo"
        return self.backend or "nccl"


class RankSpec(Message):
    """One rank's identity."""

    program: Program
    rank: int
    world: int
    gpu: int | None  # among those visible in `environment`; None on the CPU
    environment: dict[str, str]
    folder: str  # private to the pool
    run_folder: str  # shared by all the pools of the run
    shares_gpu: bool = False
    group: DefaultGroup = DefaultGroup()
    notices: list[str] = []  # what the user should know of how this rank was started


# From the controller


class Job(Message, kw_only=True):
    """A piece of work for all the ranks of a pool. Each answers with a `Result` that is `done`."""

    group_count: int = 0  # set by the supervisor: where the names of new process groups go on from


class Stop(Message):
    """There are no more jobs."""


# From a rank


class Error(Struct, omit_defaults=True):
    """An exception on a rank."""

    type: str
    summary: str  # the type and the message
    cause: str
    frames: list[tuple[str, int]]  # file and line: ranks with equal frames are reported together
    stack: str  # the user's own frames, with their source
    ours: bool  # a Mismatch or a UsageError, whose message is the whole story
    traceback: str = ""
    tensors: list[str] = []  # of a Mismatch, the comparisons that failed
    line: str = ""  # of a Mismatch, where the diagnosis points
    phase: str = "call"  # or pytest's "setup" or "teardown"
    expected: str | None = None  # the reason, if the test is marked as expected to fail so


class Raised(Message):
    """Sent the moment that the rank's code raises: the first to raise is the likely culprit."""

    at: float


class Result(Message, kw_only=True):
    """How a job went. A rank that fails sends one early, ahead of a clean-up that may block."""

    errors: list[Error] = []
    skipped: str | None = None  # the reason
    comparisons: list[Comparison] = []
    # `Rank.finish` fills in the rest.
    done: bool = False
    group_count: int = 0
    stdout: str = ""
    stderr: str = ""
    notices: list[str] = []


class SearchBegan(Message):
    """A check has failed, and the rank is about to run things again to find the cause.

    If the job goes wrong before `SearchEnded`, or `seconds` pass, this mismatch is its failure.
    """

    message: str
    cause: str
    seconds: float


class SearchEnded(Message):
    pass


class Paused(Message):
    """The rank waits for the user, as in a debugger. No time passes until it has `Resumed`."""


class Resumed(Message):
    pass


class Stopped(Message):
    """The answer to `Stop`."""

    error: str = ""  # what went wrong as the rank wound up


class Ended(Message):
    """The rank is gone. This comes from whoever noticed, on its behalf."""

    how: str  # "was killed by SIGSEGV"
