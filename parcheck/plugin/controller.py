"""pytest's own process: it sends each dist test to the ranks and reports for them."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from parcheck import codec
from parcheck.errors import UsageError
from parcheck.explore.variation import Variation
from parcheck.launch import LaunchError
from parcheck.launch.failure import Failure, failure_of
from parcheck.launch.pools import PoolKind
from parcheck.launch.supervisor import Attempt
from parcheck.plugin import marker, pytest_private, reporting, stash
from parcheck.plugin.exploring import Ending, explore
from parcheck.plugin.lanes import Lanes
from parcheck.plugin.launcher import Launcher
from parcheck.plugin.marker import Variant
from parcheck.plugin.recording import CELL
from parcheck.plugin.runner import Runner
from parcheck.results import Audit, Cause, Cell

_NO_RERUNS = (
    "pytest-rerunfailures does not apply to dist tests: they are seeded, so a failure that comes "
    "and goes is a race, which a rerun would hide"
)


class Controller:
    def __init__(self, config: pytest.Config, launcher: Launcher):
        self._config = config
        self._settings = config.stash[stash.SETTINGS]
        self._launcher = launcher
        self._variants: dict[pytest.Item, Variant] = {}  # the tests that need ranks
        self._following: dict[pytest.Item, pytest.Item] = {}  # the next test on the same ranks
        self._last: pytest.Item | None = None
        self._to_start: list[PoolKind] = []  # as the first test begins
        self._lanes = Lanes()
        self._may_overlap = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if (variant := marker.variant_of(item, self._settings)) is None:
                continue
            self._launcher.join_if_launched()
            if reason := self._launcher.why_skip(variant):
                item.add_marker(pytest.mark.skip(reason=reason))
            if not pytest_private.is_settled_by_marks(item):
                self._variants[item] = variant
        if not self._variants or self._config.getoption("collectonly"):
            return
        kinds = {item: self._launcher.kind(variant) for item, variant in self._variants.items()}
        worlds = {variant.world for variant in self._variants.values()}
        files = list(dict.fromkeys(str(item.path) for item in self._variants))
        self._pools = self._launcher.pools(files, worlds)
        self._runner = Runner(self._config, self._pools, self._launcher.kind)
        distinct = list(dict.fromkeys(kinds.values()))
        if len(distinct) > 1 and not self._pools.fit(distinct):
            # Finish with one pool before starting the next.
            session.items.sort(
                key=lambda item: distinct.index(kinds[item]) if item in kinds else -1
            )
        latest: dict[PoolKind, pytest.Item] = {}
        for item in session.items:
            if variant := self._variants.get(item):
                self._last = item
                if not variant.fresh:
                    if kinds[item] in latest:
                        self._following[latest[kinds[item]]] = item
                    latest[kinds[item]] = item
        self._to_start = list(latest)
        self._may_overlap = len(distinct) > 1 and self._launcher.may_overlap(distinct)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Ranks leave before pytest-cov gathers their data, also when -x ends the run."""
        try:
            return (yield)
        finally:
            if self._last and isinstance(sys.exception(), KeyboardInterrupt):
                self._lanes.close(self._pools.interrupt)
            elif self._last:
                self._lanes.close(None)
                self._pools.retire_all()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        if (variant := self._variants.get(item)) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if nextitem is None:  # under -n, the tests that follow are other workers'
            self._following.pop(item, None)
        cell = self._launcher.cell(item, variant)
        start = time.time()
        attempt, failure = self._run(item, variant, cell)
        if self._config.getoption("parcheck_tries") and attempt.results:
            attempt, failure = self._explore(item, variant, cell, (attempt, failure))
            attempt.seconds = time.time() - start
        failure = reporting.fill(cell, item, failure, attempt)
        if _asks_for_reruns(item):
            reporting.notify(item, _NO_RERUNS)
        if self._config.getoption("parcheck_audit") and cell.status in ("pass", "weak"):
            cell.audit = self._audit(item, variant, cell)
        local = pytest.CallInfo.from_call(
            lambda: pytest_private.tear_down_towards(item.session, nextitem), "teardown"
        )
        for report in reporting.reports(item, cell, failure, attempt, start, local):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if item is self._last or nextitem is None:
            self._pools.retire_all()
        elif not variant.fresh and item not in self._following:
            self._pools.retire(self._launcher.kind(variant))
        if stop := self._pools.broken():
            pytest.exit(f"the run cannot go on: {stop}", pytest.ExitCode.INTERNAL_ERROR)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Reached by a dist test only when a marker skips it."""
        report = yield
        if report.when == "teardown" and (variant := marker.variant_of(item, self._settings)):
            setattr(report, CELL, codec.to_plain(self._launcher.cell(item, variant)))
        return report

    def _run(
        self, item: pytest.Item, variant: Variant, cell: Cell
    ) -> tuple[Attempt, Failure | None]:
        # An audit or an exploration runs the test again, on the same fixtures.
        explores = bool(self._config.getoption("parcheck_tries"))
        again = explores or self._config.getoption("parcheck_audit")
        following = item if again else self._following.get(item)
        try:
            kinds, self._to_start = self._to_start, []
            self._pools.start_ahead(kinds)
            if self._may_overlap and variant.overlap and item not in self._lanes.attempts:
                self._run_ahead(item)
            if ahead := self._lanes.attempts.pop(item, None):
                attempt = ahead.result()
            else:
                variation = Variation() if explores else None
                attempt = self._runner.run(item, variant, cell, following, variation=variation)
        except UsageError as error:
            return Attempt(variant.world), Failure(Cause.USAGE, str(error), phase="setup")
        except LaunchError as error:
            return Attempt(variant.world), Failure(Cause.CRASH, str(error), phase="setup")
        except pytest.fail.Exception as error:  # pytest-timeout, from its signal handler
            return Attempt(variant.world), Failure(Cause.TIMEOUT, str(error))
        results = reporting.run_results(attempt)
        for rank, result in results.items():
            if result.exit:
                pytest.exit(*result.exit)
            if result.collection_errors is not None:
                why = "\n".join(result.collection_errors) or (
                    "Its name must be the same in every process: give its parameters ids=."
                )
                headline = f"rank {rank} could not collect this test"
                return attempt, Failure(Cause.USAGE, headline, f"{headline}\n{why}", "setup")
        # One rank that fails as expected is enough, even for a strict xfail.
        passes = (
            Failure(Cause.ASSERTION, r.unexpected_pass)
            for r in results.values()
            if r.unexpected_pass
        )
        return attempt, failure_of(attempt) or next(passes, None)

    def _run_ahead(self, first: pytest.Item) -> None:
        """Start this test and those after it, up to the first one that must run alone."""
        items = first.session.items
        for item in items[items.index(first) :]:
            variant = self._variants.get(item)
            if variant is None or variant.fresh or not variant.overlap:
                return
            cell, following = self._launcher.cell(item, variant), self._following.get(item)
            run = partial(self._runner.run, item, variant, cell, following)
            self._lanes.add(item, self._launcher.kind(variant), run)

    def _explore(
        self, item: pytest.Item, variant: Variant, cell: Cell, first: tuple[Attempt, Failure | None]
    ) -> tuple[Attempt, Failure | None]:
        def run(other: Variant, cell: Cell, variation: Variation) -> Attempt:
            return self._runner.run(item, other, cell, item, variation=variation)

        return explore(item, variant, cell, Ending(*first), run)

    def _audit(self, item: pytest.Item, variant: Variant, cell: Cell) -> Audit:
        from parcheck.plugin.audit import Audited, audit

        def rerun(fault: dict[str, Any]) -> tuple[bool, list[Audited]]:
            attempt = self._runner.run(item, variant, cell, item, fault)
            results = reporting.run_results(attempt).values()
            ran = all(result.skipped is None for result in results)
            passed = ran and failure_of(attempt) is None
            return passed, [result.audited or {} for result in results]

        limit = self._config.getoption("parcheck_audit_faults")
        return audit(rerun, nodeid=item.nodeid, seed=self._settings.seed, limit=limit)


def _asks_for_reruns(item: pytest.Item) -> bool:
    if not item.config.pluginmanager.hasplugin("rerunfailures"):
        return False
    by_option = item.config.getoption("reruns") or item.config.getini("reruns")
    return bool(by_option or item.get_closest_marker("flaky"))
