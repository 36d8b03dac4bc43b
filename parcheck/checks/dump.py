"""--dump: a failing comparison's tensors, as safetensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import xxhash
from safetensors.torch import save_file

from parcheck.core.outcome import Outcome
from parcheck.goldens.file import storable
from parcheck.judge.case import Case
from parcheck.results import Comparison

_MOST_FILES = 32  # for one check


def save(folder: Path, nodeid: str, outcomes: Sequence[Outcome]) -> None:
    for failure in [outcome for outcome in outcomes if outcome.failed][:_MOST_FILES]:
        _save(folder, nodeid, failure.record, failure.case)


def _save(folder: Path, nodeid: str, record: Comparison, case: Case | None) -> None:
    """The keys are `truth`, `parallel` (put together, if the shards fit) and `rank0`, `rank1`..."""
    if case is None or record.evidence is None:
        return
    shards = zip(case.sharded.grid.ranks, case.sharded.shards, strict=True)
    tensors = {"truth": case.baseline.truth, "parallel": case.actual}
    tensors |= {f"rank{rank}": shard for rank, shard in shards}
    words = re.sub(r"[^A-Za-z0-9]+", "-", f"{nodeid.rpartition('::')[2]} {record.name}").strip("-")
    key = repr((nodeid, case.sharded.grid.ranks, record.check, record.step, record.name))
    path = folder / f"{words[:120]}-{xxhash.xxh32_hexdigest(key.encode())}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: storable(tensor) for name, tensor in tensors.items() if tensor is not None}
    save_file(stored, path, {"test": nodeid, "comparison": record.name, "layout": record.layout})
    record.evidence.dump = str(path)
