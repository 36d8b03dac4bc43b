"""Runs one test on a pool, and decides what becomes of the pool."""

from __future__ import annotations

import itertools
import warnings
from pathlib import Path

import pytest

from parcheck.launch.link import Message
from parcheck.launch.pool import Pool
from parcheck.launch.pools import Pools
from parcheck.launch.supervisor import Attempt, Supervisor
from parcheck.plugin import accounts, pytest_private, stash
from parcheck.plugin.debugger import Terminal
from parcheck.plugin.marker import Case

# Starting ranks and importing a module on them is not the test's time, and gets at least this.
PREPARE_SECONDS = 120.0
TIDY_SECONDS = 30.0  # to destroy a test's groups; past it the pool is replaced
_SLOW_START = "a preloaded module initialised CUDA, so ranks start as new interpreters, slowly"


class Runner:
    def __init__(self, config: pytest.Config, pools: Pools):
        self._config = config
        self._settings = config.stash[stash.SETTINGS]
        self._pools = pools
        self._serials = itertools.count()

    def run(
        self, item: pytest.Item, case: Case, following: pytest.Item | None, job: Message
    ) -> Attempt:
        """`following` is the next test for these ranks; with none, they finalise their fixtures."""
        pool = self._pools.take(case.world, case.fresh)
        try:
            attempt = self._prepare(pool, item, case)
            fit = False
            if attempt is None:
                attempt, fit = self._attempt(
                    pool, item, case, None if case.fresh else following, job
                )
        except BaseException:
            self._pools.kill(pool)
            raise
        if fit and not case.fresh:
            self._pools.keep(pool)
        elif fit:
            self._pools.stop(pool)
        else:
            self._pools.kill(pool)
        return attempt

    def _prepare(self, pool: Pool, item: pytest.Item, case: Case) -> Attempt | None:
        """Import the test's module and make its mesh's groups. Returns the attempt if it failed."""
        axes = case.axes if len(case.axes) > 1 else {}
        if (key := f"{item.path} {list(axes.values())}") in pool.prepared:
            return None
        job = {"kind": "prepare", "path": str(item.path), "axes": axes}
        supervisor = Supervisor(pool, debugger=Terminal(self._config))
        attempt = supervisor.run(job, max(case.timeout, PREPARE_SECONDS))
        pool.prepared.add(key)
        if any(answer["cuda_was_touched"] for answer in attempt.done.values()):
            warnings.warn(pytest.PytestWarning(_SLOW_START), stacklevel=1)
        return None if attempt.complete else attempt

    def _attempt(
        self, pool: Pool, item: pytest.Item, case: Case, following: pytest.Item | None, job: Message
    ) -> tuple[Attempt, bool]:
        """Also returns whether the ranks are in step and fit for another test."""
        job = job | {
            "kind": "run",
            "path": str(item.path),
            "names": accounts.names_of(item),
            "next": following and [str(following.path), *accounts.names_of(following)],
            "serial": next(self._serials),
            "temp": str(self._temp(pool, item)),
        }
        monitor = pool.monitor if self._settings.watch else None
        if monitor:
            monitor.begin()
        attempt = Supervisor(pool, monitor, Terminal(self._config)).run(job, case.timeout)
        answers = attempt.done.values()
        fit = attempt.complete and not attempt.finding and all(a.get("reusable") for a in answers)
        if attempt.raised or not fit:
            fit = fit and monitor is not None and monitor.in_step()
            if monitor:
                attempt.recent = {rank: monitor.recent(rank) for rank in range(pool.world)}
        skips = {any("skip" in phase for phase in a.get("reports", [])) for a in answers}
        fit = fit and len(skips) == 1
        if fit and not case.fresh and any(answer["untidy"] for answer in answers):
            fit = Supervisor(pool).run({"kind": "tidy"}, TIDY_SECONDS).complete
        return attempt, fit

    def _temp(self, pool: Pool, item: pytest.Item) -> Path:
        """pytest keeps its folder after the run, so make it only for a test that asks."""
        factory = pytest_private.temporary_folders(self._config)
        asks = {"tmp_path_factory", "tmpdir_factory"} & set(getattr(item, "fixturenames", ()))
        return factory.getbasetemp() if factory and asks else pool.folder
