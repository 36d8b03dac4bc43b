"""What the controller and a rank that runs pytest say to each other."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field

from parcheck.explore.variation import InputOutline, Variation
from parcheck.launch.messages import Job, Result


class PytestArguments(Struct):
    """How a rank starts its own pytest session."""

    args: list[str]  # the controller's command line
    root: list[str]  # the flags that pin the rootdir and the configuration file
    plugins: list[str]
    files: list[str]  # those with dist tests
    post_mortem: bool  # --pdb
    seeds: dict[str, int | str]  # the values of other plugins' seed options
    coverage: dict[str, Any] | None  # keywords for coverage.Coverage


class Prepare(Job):
    """Import a test module and make a mesh's groups, outside any test's time."""

    path: str
    axes: dict[str, int]


class RunTest(Job):
    path: str
    names: list[str]  # the test's place in its file
    location: tuple[str, int | None, str]  # pytest's, which each rank would parse the source for
    following: list[str] | None  # the next test's path and names: shared fixtures stay up
    serial: int  # numbers the test's temporary folders
    temp: str
    test: str  # this and `rerun` are as in Cell
    rerun: str
    dumps: str | None  # the folder, under --dump
    audit: dict[str, Any] | None  # the fault to inject
    variation: Variation | None = None  # under `parcheck explore`


class RecordGoldens(Job):
    """Those that the last test made, now that it has passed on every rank."""


class DestroyGroups(Job):
    """Those that the last test left, now that every rank has finished with them."""


class RankWarning(Struct, frozen=True):
    text: str
    module: str  # where its category is defined
    category: str
    file: str
    line: int


class RunResult(Result):
    """The answer to `RunTest`, and to `DestroyGroups`."""

    reports: list[dict[str, Any]] = field(default_factory=list)  # as pytest serialises them
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    warnings: list[RankWarning] = field(default_factory=list)
    unexpected_pass: str = ""  # pytest's words, if the test passed against a strict xfail
    audited: dict[str, Any] | None = None  # the collectives that an audit saw
    outline: InputOutline | None = None  # of the checks' inputs, under `parcheck explore`
    reusable: bool = False  # whether the process is fit for another test
    has_leftover_groups: bool = False
    exit: tuple[str, int | None] | None = None  # the arguments of a call of pytest.exit
    collection_errors: list[str] | None = None  # a list, if the rank could not find the test
