"""Several runs as one set of results."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from parcheck.report import folder, store
from parcheck.results import Results


def find(paths: Iterable[Path]) -> list[Path]:
    """The results files meant by some paths. A folder with none of its own means its folders'."""
    files = []
    for path in map(Path.expanduser, paths):
        if not path.is_dir():
            files.append(path)
        elif (own := path / store.FILE_NAME).exists():
            files.append(own)
        else:
            below = sorted(path.glob(f"*/{store.FILE_NAME}"))
            files += [file for file in below if file.parent.name != folder.PREVIOUS] or [own]
    return files


def load_all(paths: Iterable[Path]) -> Results:
    return merge([store.load(file) for file in find(paths)])


def merge(parts: Sequence[Results]) -> Results:
    """A run given twice counts once. A test that ran twice stays twice: no pass hides a failure."""
    merged = Results()
    seen: set[tuple[object, ...]] = set()
    for part in parts:
        for run in part.runs:
            if run not in merged.runs:
                merged.runs.append(run)
        numbers = [merged.runs.index(run) for run in part.runs]
        cells = [dataclasses.replace(cell, run=numbers[cell.run]) for cell in part.cells]
        keys = [(cell.run, cell.nodeid, cell.device, cell.status) for cell in cells]
        merged.cells += [cell for cell, key in zip(cells, keys, strict=True) if key not in seen]
        seen.update(keys)
    return merged
