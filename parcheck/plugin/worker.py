"""A rank as a pytest worker: it collects the test and runs its fixtures, so nothing is pickled."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from parcheck import codec
from parcheck.checks import scope
from parcheck.errors import Mismatch, UsageError
from parcheck.explore.variation import Variation
from parcheck.hooks import sync_batch_norm
from parcheck.launch import exceptions
from parcheck.launch.messages import Result
from parcheck.launch.rank import Rank
from parcheck.launch.state import ProcessChanges, ProcessState
from parcheck.plugin import marker, pytest_private, rank_reports, stash
from parcheck.plugin.context import Context
from parcheck.plugin.debugger import RankDebugger
from parcheck.plugin.messages import (
    DestroyGroups,
    Prepare,
    PytestArguments,
    RecordGoldens,
    RunResult,
    RunTest,
)
from parcheck.plugin.worker_session import WorkerSession
from parcheck.results import Comparison
from parcheck.watch import faults, poison, recorder

GPU_SECONDS = 0.5  # for the GPU to finish its work after a failure


class Worker:
    """Does the controller's jobs, as a plugin of the rank's own pytest session."""

    _job: RunTest

    def __init__(self, rank: Rank, post_mortem: bool):
        self._rank = rank
        self._modules: dict[str, ProcessChanges] = {}
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._fixtures: dict[Any, ProcessChanges] = {}  # the live ones that are wider than a test
        self._collection_errors: list[str] = []
        self._debugger = RankDebugger(rank, post_mortem)
        self._gpu_is_stuck = False
        # Of the test at hand:
        self._seed = 0
        self._scope = scope.Scope()
        self._result = RunResult()
        self._unrecorded: list[Comparison] = []  # of a check whose search has not ended
        self._folders = Counter[str]()

    def serve(self, session: pytest.Session, collectors: dict[str, pytest.Collector]) -> str:
        """Returns the traceback of a fixture that failed as the rank wound up, if one did."""
        self._session, self._collectors = session, collectors
        self._settings = session.config.stash[stash.SETTINGS]
        self._state = ProcessState(self._rank.device)
        self._debugger.install()
        if self._rank.device.type == "cpu":
            sync_batch_norm.synchronise_on_cpu()
        if self._settings.watch:
            recorder.install(
                self._rank.folder,
                guard_async=self._settings.guard_async,
                guard_streams=self._settings.guard_streams,
            )
        for job in self._rank.jobs():
            match job:
                case Prepare():
                    self._rank.finish(self._prepare(job))
                case RunTest():
                    self._rank.finish(self._run(job))
                case RecordGoldens():
                    self._rank.finish(self._record_goldens())
                case DestroyGroups():
                    self._rank.finish(self._destroy_groups())
        try:
            pytest_private.tear_down_towards(session, None)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc()
        return ""

    def _prepare(self, job: Prepare) -> Result:
        self._state.set_flags([])
        with self._state.recording() as mesh:
            if job.axes:
                self._rank.mesh(job.axes)
        self._state.adopt(mesh)
        if (path := job.path) not in self._modules:
            self._state.seed(self._settings.seed)
            with self._state.recording() as self._modules[path], warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the controller has shown them
                items = list(self._session.genitems(self._collectors[path]))
                config = self._session.config
                config.hook.pytest_collection_modifyitems(
                    session=self._session, config=config, items=list(items)
                )
            self._items |= {(path, *rank_reports.names_of(item)): item for item in items}
        return Result()

    def _run(self, job: RunTest) -> RunResult:
        item = self._items.get((job.path, *job.names))
        variant = marker.variant_of(item, self._settings) if item else None
        if item is None or variant is None:
            recorder.begin()
            recorder.end(failed=False)  # so that the watcher frees the peers that wait for it
            return RunResult(collection_errors=self._collection_errors)
        variation = job.variation or Variation()
        if variation.mesh:
            axes = tuple(zip(variant.axes, variation.mesh, strict=True)) if variant.mesh else ()
            variant = replace(variant, world=self._rank.world, mesh=axes)
        if variation.in_float64:
            variant = replace(variant, dtype="float64")
        seed = self._settings.seed + variation.draw
        self._seed = seed + (self._rank.rank if variant.rng == "per_rank" else 0)
        self._job, self._result, self._unrecorded = job, RunResult(), []
        self._folders.clear()
        item.location = job.location
        self._enter(item, variant, seed)
        recorder.begin(pytest_private.code_of(item), backend=variant.backend, eager=variant.eager)
        with scope.entered(self._scope):
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=self._following(item))
            except pytest.exit.Exception as stop:
                self._announce_raise()
                self._result.exit = (stop.msg, stop.returncode)
        recorder.end(failed=self._rank.has_raised)
        del item.stash[stash.CONTEXT]
        self._scope.mesh = lambda: None
        self._clean_up()
        return self._result_so_far()

    def _record_goldens(self) -> Result:
        from parcheck.goldens.store import record

        try:
            record(self._scope.pending_goldens or {})
        except UsageError as error:
            return Result(notices=[str(error)])
        return Result()

    def _enter(self, item: pytest.Item, variant: marker.Variant, seed: int) -> None:
        rank, settings, job = self._rank, self._settings, self._job
        dtype = getattr(torch, variant.dtype)
        context = item.stash[stash.CONTEXT] = Context(
            rank.rank, rank.world, rank.device, dtype, seed, variant.axes, rank.mesh
        )
        self._scope = scope.Scope(
            nodeid=item.nodeid,
            test=job.test,
            rerun=job.rerun,
            seed=seed,
            variation=job.variation,
            dtype=variant.dtype,
            worlds=variant.worlds,
            mesh=lambda: context.mesh,
            golden_dir=settings.golden_dir,
            run_dir=Path(rank.spec.run_folder),
            search=settings.search,
            searching=self._searching,
            update_golden=settings.update_golden and not job.audit,
            pending_goldens={} if settings.update_golden else None,
            dump_dir=Path(job.dumps) if job.dumps and not job.audit else None,
        )
        pytest_private.redirect_temporary_folders(item.config, Path(job.temp), self._make_folder)

    @contextmanager
    def _searching(
        self, mismatch: Mismatch, comparisons: list[Comparison], seconds: float
    ) -> Iterator[None]:
        """The failed check's records go ahead too, and stay if the search never ends."""
        self._unrecorded = comparisons
        self._rank.link.send(self._result_so_far())
        with self._rank.searching(mismatch, seconds):
            yield
        self._unrecorded = []

    def _following(self, item: pytest.Item) -> Any:
        """The node whose fixtures stay up. Only its place in the tree matters."""
        if self._job.following is None:
            return None
        path, *names = self._job.following
        node = self._items.get((path, *names)) or self._collectors[path]
        return item.parent if node is item else node

    def _clean_up(self) -> None:
        """Also notes in the result whether this process is fit for another test."""
        if self._gpu_is_stuck or (
            self._rank.has_raised and not self._rank.is_idle_within(GPU_SECONDS)
        ):
            return
        try:
            self._rank.synchronize()
        except RuntimeError as error:  # a kernel failed, and the CUDA context with it
            self._result.errors.append(exceptions.describe(error))
            return
        if self._rank.has_raised:
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)  # pytest leaves the test's frames there
        self._state.clear_caches()
        self._rank.release_gpu_memory()
        leftovers = self._leftover_groups()
        self._result.reusable = self._state.can_recover(leftovers)
        self._result.has_leftover_groups = bool(leftovers)

    def _leftover_groups(self) -> list[Any]:
        return self._state.leftover_groups([*self._modules.values(), *self._fixtures.values()])

    def _destroy_groups(self) -> RunResult:
        self._state.set_flags([])
        return RunResult(reusable=self._state.destroy(self._leftover_groups()))

    def _result_so_far(self) -> RunResult:
        recorded = self._scope.comparisons
        self._result.outline = self._scope.outline if self._scope.variation else None
        known = {(c.check, c.step, c.name) for c in recorded}
        self._result.comparisons = recorded + [
            c for c in self._unrecorded if (c.check, c.step, c.name) not in known
        ]
        return self._result

    def _announce_raise(self) -> None:
        self._rank.announce_raise()
        recorder.end(failed=True)

    def _make_folder(self, basename: str, numbered: bool = True) -> Path:
        """tmp_path_factory.mktemp, with the same answer on every rank."""
        count = self._folders[basename]
        self._folders[basename] += 1
        name = f"{basename}{self._job.serial}_{count}" if numbered else basename
        folder = Path(self._job.temp, name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def _reset(self) -> None:
        self._state.set_flags([self._modules[self._job.path], *self._fixtures.values()])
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
        with faults.audited(self._job.audit) as self._result.audited, poison.on_cpu():
            try:
                return (yield)
            except KeyboardInterrupt as interrupt:  # Ctrl-C never comes here: the test raised it
                raise RuntimeError("the rank was interrupted") from interrupt
            except RuntimeError as error:
                if self._rank.spec.shares_gpu and "multicast support" in str(error):
                    pytest.skip("multicast needs a GPU for each rank, and these ranks share one")
                raise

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
        if rank_reports.is_failure(call):
            self._announce_raise()  # before the traceback is drawn, which takes a while
            if not self._rank.is_idle_within(GPU_SECONDS):
                # Showing a tensor's values would wait for the GPU. This rank runs no more tests.
                vars(item.config.option).update(tbstyle="short", showlocals=False, fulltrace=False)
                self._gpu_is_stuck = True
        report = yield
        errors = self._result.errors
        earlier = len(errors)
        rank_reports.add_outcome(self._result, report, call)
        if self._rank.rank == 0 or not rank_reports.is_bare_pass(report):
            rank_reports.add_report(self._result, item.config, report)
        if errors[earlier:]:  # by now unittest's failures are in `call` too
            self._announce_raise()
            if report.failed and not (self._job.audit or self._scope.is_varied):
                self._debugger.after_failure(call, report)
            if not earlier:
                self._rank.link.send(self._result_so_far())
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._result.warnings.append(rank_reports.describe_warning(warning_message))


def main(rank: Rank) -> None:
    arguments = codec.decode(PytestArguments, rank.spec.program.arguments)
    WorkerSession(rank, arguments, Worker(rank, arguments.post_mortem)).run()
