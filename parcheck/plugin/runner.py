"""Runs one test on a pool, and decides what becomes of the pool."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from parcheck.errors import UsageError
from parcheck.explore.variation import Variation
from parcheck.launch import machine
from parcheck.launch.failure import failure_of
from parcheck.launch.pool import Pool
from parcheck.launch.pools import PoolKind, Pools
from parcheck.launch.supervisor import Attempt, Supervisor
from parcheck.plugin import pytest_private, stash
from parcheck.plugin.debugger import Terminal
from parcheck.plugin.marker import Variant
from parcheck.plugin.messages import DestroyGroups, Prepare, RecordGoldens, RunTest
from parcheck.plugin.rank_reports import names_of
from parcheck.plugin.reporting import notify, run_results
from parcheck.results import Cell

# A test's default limit. Starting ranks and importing a module on them is not the test's time, and
# gets at least as much. It grows in proportion once more than _RANKS_A_CORE take turns at a core.
DEFAULT_SECONDS = 120.0
_RANKS_A_CORE = 16
DESTROY_SECONDS = 30.0  # for a test's leftover groups; past it the pool is replaced


class Runner:
    def __init__(self, config: pytest.Config, pools: Pools, kind_of: Callable[[Variant], PoolKind]):
        self._kind_of = kind_of
        self._config = config
        self._settings = config.stash[stash.SETTINGS]
        self._pools = pools
        self._serials = itertools.count()

    def run(
        self,
        item: pytest.Item,
        variant: Variant,
        cell: Cell,
        following: pytest.Item | None,
        audit: dict[str, Any] | None = None,
        variation: Variation | None = None,
    ) -> Attempt:
        """`following` is the next test for these ranks; with none, they finalise their fixtures."""
        pool = self._pools.take(self._kind_of(variant), variant.fresh)
        try:
            attempt = self._prepare(pool, item, variant)
            fit, reusable = False, not variant.fresh
            if attempt is None:
                job = self._job(pool, item, cell, None if variant.fresh else following, audit)
                job.variation = variation
                attempt, fit = self._attempt(pool, job, variant)
            if (
                fit
                and reusable
                and any(r.has_leftover_groups for r in run_results(attempt).values())
            ):
                destroyed = Supervisor(pool).run(DestroyGroups(), DESTROY_SECONDS)
                fit = destroyed.complete
                # A library that remembers a destroyed group would fail the next test with it.
                reusable = all(each.reusable for each in run_results(destroyed).values())
        except BaseException:
            self._pools.kill(pool)
            raise
        if fit and reusable:
            self._pools.keep(self._kind_of(variant), pool)
        elif fit:
            self._pools.stop(pool)
        else:
            self._pools.kill(pool)
        return attempt

    def _prepare(self, pool: Pool, item: pytest.Item, variant: Variant) -> Attempt | None:
        """Import the test's module and make its mesh's groups. Returns the attempt if it failed."""
        axes = variant.axes if len(variant.axes) > 1 else {}
        if (key := f"{item.path} {list(axes.values())}") in pool.prepared:
            return None
        supervisor = Supervisor(pool, on_message=Terminal(self._config))
        limit = max(variant.timeout or 0, _default_seconds(pool.world))
        attempt = supervisor.run(Prepare(str(item.path), axes), limit)
        pool.prepared.add(key)
        for notice in {notice for result in attempt.results.values() for notice in result.notices}:
            notify(item, notice)
        return None if attempt.complete and not attempt.raised else attempt

    def _job(
        self,
        pool: Pool,
        item: pytest.Item,
        cell: Cell,
        following: pytest.Item | None,
        audit: dict[str, Any] | None,
    ) -> RunTest:
        out = self._settings.out or self._config.invocation_params.dir / "reports"
        return RunTest(
            path=str(item.path),
            names=names_of(item),
            location=item.location,
            following=[str(following.path), *names_of(following)] if following else None,
            serial=next(self._serials),
            temp=str(self._temp(pool, item)),
            test=cell.test,
            rerun=cell.rerun,
            dumps=str(out / "dumps") if self._settings.dump else None,
            audit=audit,
        )

    def _attempt(self, pool: Pool, job: RunTest, variant: Variant) -> tuple[Attempt, bool]:
        """Also returns whether the ranks are in step and fit for another test."""
        monitor = pool.monitor if self._settings.watch else None
        if monitor:
            monitor.begin()
        limit = variant.timeout or _default_seconds(pool.world)
        attempt = Supervisor(pool, monitor, Terminal(self._config)).run(job, limit)
        if monitor:
            attempt.warnings, attempt.doubts = monitor.warnings(), monitor.doubts()
        results = run_results(attempt).values()
        records = self._settings.update_golden and all(r.skipped is None for r in results)
        if records and failure_of(attempt) is None:
            recorded = Supervisor(pool).run(RecordGoldens(), _default_seconds(pool.world))
            problems = [notice for each in recorded.results.values() for notice in each.notices]
            if problems or not recorded.complete:
                raise UsageError("\n".join(problems) or "a rank ended as it recorded its goldens")
        fit = attempt.complete and not attempt.finding and all(r.reusable for r in results)
        if attempt.raised or not fit:
            fit = fit and monitor is not None and monitor.in_step()
            if monitor:
                for rank in range(pool.world):
                    attempt.recent[rank] = monitor.recent(rank)
                    attempt.pairings[rank] = monitor.pairings(rank)
        fit = fit and len({result.skipped is None for result in results}) == 1
        return attempt, fit

    def _temp(self, pool: Pool, item: pytest.Item) -> Path:
        """pytest keeps its folder after the run, so make it only for a test that asks."""
        factory = pytest_private.temporary_folders(self._config)
        asks = {"tmp_path_factory", "tmpdir_factory"} & set(getattr(item, "fixturenames", ()))
        return factory.getbasetemp() if factory and asks else pool.folder


def _default_seconds(world: int) -> float:
    return DEFAULT_SECONDS * max(1, world / (_RANKS_A_CORE * machine.cores()))
