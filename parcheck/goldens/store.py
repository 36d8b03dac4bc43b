"""On the root: hold new values to a golden file, or record them under --update-golden."""

from __future__ import annotations

import fcntl
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.goldens import file as golden_file
from parcheck.goldens.file import Golden, Provenance, storable
from parcheck.judge.case import Subject, dtype_name
from parcheck.results import Cause, Kind

_PROJECTIONS = (0.618, 1.414, 2.236, 2.718)
_AGAIN = "If that is meant, record it again"


def sketch(tensor: Tensor) -> list[Any]:
    """A few projections. Unlike a hash, they survive a last bit that differs between machines."""
    values = storable(tensor).double().flatten().nan_to_num(0, 0, 0)
    angles = torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu")
    eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
    allowed = max(min(8 * eps, max(eps / 4, 1e-6)), 1e-9) * float(values.norm())
    sums = [float(values @ (angles * step).sin()) for step in _PROJECTIONS]
    return [list(tensor.shape), allowed, sums]


def _alike(old: Any, new: Any) -> bool:
    if not (isinstance(old, list) and isinstance(new, list)):
        return bool(old == new)
    sums = zip(old[2], new[2], strict=True)
    return old[0] == new[0] and all(math.isclose(a, b, abs_tol=old[1]) for a, b in sums)


def record(pending: Mapping[Path, Path]) -> None:
    """Put in place the files of a test that has passed."""
    for path, waiting in pending.items():
        with waiting.open("rb") as turn:  # other workers' tests may record the same file
            fcntl.flock(turn, fcntl.LOCK_EX)
            golden_file.write(path, golden_file.read(waiting))


class GoldenSettings(Protocol):
    """The part of a test's scope that goldens need."""

    test: str
    rerun: str
    seed: int
    dtype: str
    golden_dir: Path
    update_golden: bool
    run_dir: Path | None
    pending_goldens: dict[Path, Path] | None


@dataclass
class GoldenStore:
    settings: GoldenSettings
    name: str
    dtype: torch.dtype | None  # of the data, which a test may choose apart from its own

    def __post_init__(self) -> None:
        self.path = golden_file.path_for(
            self.settings.golden_dir, self.name, [self.settings.dtype, dtype_name(self.dtype)]
        )
        self.subject = Subject(Kind.GOLDEN, f"golden {self.name}")

    def provenance(self, device: torch.device, oracle: bool) -> Provenance:
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        dtype = self.settings.dtype or dtype_name(self.dtype)
        return Provenance(
            self.settings.test, dtype, self.settings.seed, str(torch.__version__), where, oracle
        )

    def hold(self, new: Golden, compare: Callable[[Golden], Iterable[Outcome]]) -> list[Outcome]:
        """Hold new values to the stored golden, by `compare` if its inputs were the same."""
        pending = self.settings.pending_goldens
        waiting = self.path if pending is None else self._in_run(golden_file.SUFFIX)
        with self._turn() as may_write:
            if (source := waiting if waiting.exists() else self.path).exists():
                outcomes = self._compare(golden_file.read(source), new, compare)
            else:
                outcomes = self._fail(Cause.MISSING_GOLDEN, f"there is no {self.path}.", "Make it")
            if may_write and any(outcome.failed for outcome in outcomes):
                golden_file.write(waiting, new)
                outcomes = [
                    Outcome.noted(Subject(Kind.GOLDEN, f"{self.subject.name} (recorded)"), "pass")
                ]
        if pending is not None and waiting.exists() and not any(each.failed for each in outcomes):
            pending[self.path] = waiting
        for outcome in outcomes:
            outcome.record.golden = self.path.relative_to(self.settings.golden_dir).as_posix()
        return outcomes

    def _compare(
        self, old: Golden, new: Golden, compare: Callable[[Golden], Iterable[Outcome]]
    ) -> list[Outcome]:
        changed = [
            n for n in {**old.given, **new.given} if not _alike(old.given.get(n), new.given.get(n))
        ]
        seeds = ""
        if old.provenance.seed != new.provenance.seed:
            seeds = f" It was made with seed {old.provenance.seed}, not {new.provenance.seed}."
        if changed:
            words = f"these are not what {self.path.name} was made from: {', '.join(changed[:4])}."
            return self._fail(Cause.INPUTS_CHANGED, words + seeds, _AGAIN)
        for name in {**old.tensors, **new.tensors}:
            was, now = (
                list(g.tensors[name].shape) if name in g.tensors else "absent" for g in (old, new)
            )
            if was != now:
                words = f"the {name} was {was} in {self.path.name}, and is now {now}."
                return self._fail(Cause.GOLDEN_DIFFERS, words, _AGAIN)
        cause, words = Cause.GOLDEN_DIFFERS, f"it no longer has the values in {self.path.name}."
        if new.provenance.oracle:
            words = "the kernel matches its oracle, but the oracle no longer gives what it did."
        words += f" {self._advice(_AGAIN)}"
        if seeds and not new.provenance.oracle:
            cause, words = Cause.INPUTS_CHANGED, f"{self.path.name} does not match.{seeds}"
        finding = Finding(cause, [Claim.QUOTED(text=words)])
        return [outcome.because(finding) for outcome in compare(old)]

    def _fail(self, cause: Cause, words: str, advice: str) -> list[Outcome]:
        fact = Claim.QUOTED(text=f"{words} {self._advice(advice)}")
        return [Outcome.failure(self.subject, Finding(cause, [fact]))]

    def _advice(self, action: str) -> str:
        if self.settings.update_golden:
            return "This run has already settled that file, at another world or in another test."
        if not self.settings.rerun:
            return f"{action} from a @dist_test, with `parcheck run --update-golden`."
        command = self.settings.rerun.replace("pytest", "parcheck run", 1).replace(
            " --parcheck-", " --"
        )
        return f"{action} with:\n$ {command} --update-golden"

    def _in_run(self, suffix: str) -> Path:
        key = xxhash.xxh3_64_hexdigest(os.fsencode(self.path.resolve()))
        return Path(self.settings.run_dir or "", f"golden-{key}{suffix}")

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Whether this check may write: a run's first to use a file may, the rest must agree."""
        if not self.settings.update_golden or self.settings.run_dir is None:
            yield self.settings.update_golden
            return
        with self._in_run(".claim").open("a+") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX)
            claim.seek(0)
            yield not claim.read()
            claim.write("settled")
