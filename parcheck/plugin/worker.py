"""A rank as a pytest worker: it collects the test and runs its fixtures, so nothing is pickled."""

from __future__ import annotations

import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from parcheck import codec, torch_private
from parcheck.checks import scope
from parcheck.launch.link import Message
from parcheck.launch.rank import Rank
from parcheck.launch.state import Layer, ProcessState
from parcheck.plugin import accounts, marker, pytest_private, stash
from parcheck.plugin.context import Context
from parcheck.plugin.debugger import RankDebugger
from parcheck.plugin.worker_session import WorkerSession
from parcheck.watch import faults, recorder

GPU_SECONDS = 0.5  # for the GPU to finish its work after a failure


class Worker:
    """Answers the controller's jobs: prepare (a module, a mesh), run (a test), tidy and stop."""

    def __init__(self, rank: Rank):
        self._rank = rank
        self._modules: dict[str, Layer] = {}
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._fixtures: dict[Any, Layer] = {}  # the live ones that are wider than a test
        self._collection_errors: list[str] = []
        self._debugger = RankDebugger(rank)
        self._is_spoilt = False
        # Of the job at hand:
        self._job: Message = {}
        self._seed = 0
        self._scope = scope.Scope()
        self._reports: list[Message] = []
        self._warnings: list[Message] = []
        self._folders = Counter[str]()
        self._trace: Any = None
        self._has_raised = self._has_failed = False

    def serve(self, session: pytest.Session, collectors: dict[str, pytest.Collector]) -> str:
        """Returns the traceback of a fixture that failed as the rank wound up, if one did."""
        self._session, self._collectors = session, collectors
        self._settings = session.config.stash[stash.SETTINGS]
        self._state = ProcessState(self._rank.device)
        self._debugger.install()
        if self._settings.watch:
            recorder.install(self._rank.folder)
        jobs = {"prepare": self._prepare, "run": self._run, "tidy": self._tidy}
        while (job := self._rank.link.receive()) and job["kind"] != "stop":
            self._job, self._reports, self._warnings = job, [], []
            torch_private.set_group_count(max(job["group_count"], torch_private.group_count()))
            answer = jobs[job["kind"]](job)
            answer |= {"group_count": torch_private.group_count(), **self._rank.output()}
            self._rank.link.send({"kind": "done", **answer})
        try:
            pytest_private.tear_down_towards(session, None)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc()
        return ""

    def _prepare(self, job: Message) -> Message:
        self._state.set_flags([])
        with self._state.recording() as mesh:
            if job["axes"]:
                self._rank.mesh(job["axes"])
        self._state.adopt(mesh)
        if (path := job["path"]) not in self._modules:
            self._state.seed(self._settings.seed)
            with self._state.recording() as self._modules[path], warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the controller has shown them
                items = list(self._session.genitems(self._collectors[path]))
                config = self._session.config
                config.hook.pytest_collection_modifyitems(
                    session=self._session, config=config, items=list(items)
                )
            self._items |= {(path, *accounts.names_of(item)): item for item in items}
        return {"cuda_was_touched": self._rank.spec.get("cuda_was_touched")}

    def _run(self, job: Message) -> Message:
        item = self._items.get((job["path"], *job["names"]))
        case = marker.case_of(item, self._settings) if item else None
        if item is None or case is None:
            recorder.begin()
            recorder.end(failed=False)  # so that the watcher frees the peers that wait for it
            return {"missing": True, "collection_errors": self._collection_errors}
        self._seed = self._settings.seed + (self._rank.rank if case.rng == "per_rank" else 0)
        self._has_raised = self._has_failed = False
        self._trace = None
        self._folders.clear()
        self._enter(item, case)
        answer: Message = {}
        recorder.begin()
        with scope.entered(self._scope):
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=self._following(item))
            except pytest.exit.Exception as stop:
                self._announce_raise()
                answer["exit"] = [stop.msg, stop.returncode]
        recorder.end(failed=self._has_raised)
        del item.stash[stash.CONTEXT]
        self._scope.mesh = lambda: None
        answer |= self._clean_up()
        return answer | self._account() | {"warnings": self._warnings}

    def _enter(self, item: pytest.Item, case: marker.Case) -> None:
        rank, settings, job = self._rank, self._settings, self._job
        dtype = getattr(torch, case.dtype)
        context = item.stash[stash.CONTEXT] = Context(
            rank.rank, rank.world, rank.device, dtype, settings.seed, case.axes, rank.mesh
        )
        self._scope = scope.Scope(
            nodeid=item.nodeid,
            test=job["test"],
            rerun=job["rerun"],
            seed=settings.seed,
            dtype=case.dtype,
            worlds=case.worlds,
            mesh=lambda: context.mesh,
            golden_dir=settings.golden_dir,
            run_dir=Path(rank.spec["run_folder"]),
            update_golden=settings.update_golden and not job["audit"],
            dump_dir=Path(job["dumps"]) if job["dumps"] and not job["audit"] else None,
        )
        pytest_private.redirect_temporary_folders(item.config, Path(job["temp"]), self._make_folder)

    def _following(self, item: pytest.Item) -> Any:
        """The node whose fixtures stay up. Only its place in the tree matters."""
        if self._job["next"] is None:
            return None
        path, *names = self._job["next"]
        node = self._items.get((path, *names)) or self._collectors[path]
        return item.parent if node is item else node

    def _clean_up(self) -> Message:
        """Says whether this process is fit for another test, and whether it must tidy first."""
        if self._is_spoilt or (self._has_raised and not self._rank.is_idle_within(GPU_SECONDS)):
            return {"reusable": False}
        try:
            self._rank.synchronize()
        except RuntimeError as error:  # a kernel failed, and the CUDA context with it
            self._reports.append(accounts.of_error(error))
            return {"reusable": False}
        if self._has_raised:
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)  # pytest leaves the test's frames there
        self._state.clear_caches()
        self._rank.release_gpu_memory()
        strays = self._strays()
        return {"reusable": self._state.can_recover(strays), "untidy": bool(strays)}

    def _strays(self) -> list[Any]:
        return self._state.strays([*self._modules.values(), *self._fixtures.values()])

    def _tidy(self, job: Message) -> Message:
        self._state.set_flags([])
        self._state.destroy(self._strays())
        return {}

    def _account(self) -> Message:
        comparisons = [codec.encode(comparison) for comparison in self._scope.comparisons]
        return {"reports": self._reports, "comparisons": comparisons, "trace": self._trace}

    def _announce_raise(self) -> None:
        if not self._has_raised:
            self._has_raised = True
            self._rank.link.send({"kind": "raised", "at": time.time()})
            recorder.end(failed=True)

    def _make_folder(self, basename: str, numbered: bool = True) -> Path:
        """tmp_path_factory.mktemp, with the same answer on every rank."""
        count = self._folders[basename]
        self._folders[basename] += 1
        name = f"{basename}{self._job['serial']}_{count}" if numbered else basename
        folder = Path(self._job["temp"], name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def _reset(self) -> None:
        self._state.set_flags([self._modules[self._job["path"]], *self._fixtures.values()])
        self._state.seed(self._seed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        pytest_private.runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # The controller names the next test as best it can: under -n it may be another's.
        pytest_private.tear_down_towards(item.session, item)
        self._reset()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with faults.audited(self._job["audit"]) as self._trace:
            try:
                return (yield)
            except KeyboardInterrupt as interrupt:  # Ctrl-C never comes here: the test raised it
                raise RuntimeError("the rank was interrupted") from interrupt

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        """What a wide fixture does to the process lasts as long as the fixture."""
        if fixturedef.scope == "function":
            return (yield)
        fixturedef.addfinalizer(lambda: self._fixtures.pop(fixturedef, None))
        try:
            with self._state.recording() as self._fixtures[fixturedef]:
                return (yield)
        finally:
            self._state.seed(self._seed)  # a test draws the same values whether or not it is first

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if accounts.is_failure(call):
            self._announce_raise()  # before the traceback is drawn, which takes a while
            if not self._rank.is_idle_within(GPU_SECONDS):
                # Showing a tensor's values would wait for the GPU. This rank runs no more tests.
                vars(item.config.option).update(tbstyle="short", showlocals=False, fulltrace=False)
                self._is_spoilt = True
        report = yield
        account = accounts.of_phase(report, call)
        # Subtests come as calls before the test's own. Only their failures count.
        kept = [a for a in self._reports if a["when"] != report.when or "error" in a]
        self._reports = [*kept, account]
        if "error" in account:  # by now unittest's failures are in `call` too
            self._announce_raise()
            if report.failed and not self._job["audit"]:
                self._debugger.after_failure(call, report)
            if not self._has_failed:
                self._has_failed = True
                self._rank.link.send({"kind": "failed", **self._account()})
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(accounts.of_warning(warning_message))


def main(rank: Rank) -> None:
    WorkerSession(rank, Worker(rank)).run()
