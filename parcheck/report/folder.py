"""The folder of reports, in which parcheck replaces only its own files, as it wrote them."""

import fcntl
import hashlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parcheck.errors import UsageError
from parcheck.report.store import replace_file
from parcheck.report.text import unencodable

PREVIOUS = "previous"  # the folder, inside it, of the run before
KEPT = "kept"  # and that of the reports which may have been edited
CHECKSUMS = ".parcheck-checksums"  # of a folder's reports as they were written

# How each report has begun in every release. Older folders have no checksums to tell it by.
_TABLE = "\ufeff?nodeid,test,world,mesh,dtype,device,backend,seed,"
_SIGNATURES = {
    "index.html": r'\s*<!doctype html>.{,200}<meta name="generator" content="parcheck ',
    "summary.md": r"## \S+ parcheck: ",
    "matrix.csv": _TABLE + "status,cause,",
    "comparisons.csv": _TABLE + "check,step,",
    "audit.csv": _TABLE + "fault,collective,",
    "results.json": r'\{"format":"parcheck-results"',
}
_MOST_READ = 1024  # bytes; more than any of those
REPORTS = tuple(_SIGNATURES)


def claim(out: Path) -> None:
    """Refuse a folder in which a run would displace someone else's file. Changes nothing."""
    with _explained(out):
        refuse_foreign([place / name for place in (out, out / PREVIOUS) for name in REPORTS])
        if (out / PREVIOUS).is_file():
            refuse_foreign([out / PREVIOUS])


def refuse_foreign(paths: list[Path]) -> None:
    if foreign := [str(path) for path in paths if _is_foreign(path)]:
        them = "them" if len(foreign) > 1 else "it"
        raise UsageError(
            f"parcheck did not write {', '.join(foreign)}, and its reports would replace {them}: "
            f"move {them}, or choose another folder with --out"
        )


def reserve(out: Path) -> tuple[Path, int]:
    """A folder to which no other run is writing: `out`, or else out/run-2, out/run-3 and so on.

    It is this run's until the descriptor that comes with it is closed, or the process ends.
    """
    claim(out)
    for count in itertools.count(1):
        place = out / f"run-{count}" if count > 1 else out
        with writing_to(place):
            descriptor = os.open(place, os.O_RDONLY)
        with suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                continue
        break
    return place, descriptor


def retire(out: Path) -> None:
    """Move the last reports aside, so that none of them is taken for a newer run's."""
    claim(out)
    with writing_to(out):
        if not any((out / name).exists() for name in REPORTS):
            return
        (out / PREVIOUS).mkdir(exist_ok=True)
        for name in REPORTS:
            _keep_if_edited(out / PREVIOUS / name, out)
        for name in (*REPORTS, CHECKSUMS):
            try:
                (out / name).replace(out / PREVIOUS / name)
            except FileNotFoundError:
                (out / PREVIOUS / name).unlink(missing_ok=True)


def write(path: Path, pieces: Iterable[str]) -> None:
    """Write a report in the place of the last one."""
    _keep_if_edited(path, path.parent)
    replace_file(path, pieces)
    note_checksum(path, _checksum(path))


def note_checksum(path: Path, checksum: str) -> None:
    sums = _checksums(path.parent) | {path.name: checksum}
    replace_file(path.parent / CHECKSUMS, (f"{own}  {name}\n" for name, own in sums.items()))


def _keep_if_edited(path: Path, out: Path) -> None:
    """Move a report out of harm's way, unless it is known to be as parcheck wrote it."""
    if not path.exists() or _checksums(path.parent).get(path.name) == _checksum(path):
        return
    (out / KEPT).mkdir(exist_ok=True)
    places = (out / KEPT / f"{path.stem}-{count}{path.suffix}" for count in itertools.count(1))
    kept = path.rename(next(place for place in places if not os.path.lexists(place)))
    print(f"parcheck: {path} may have been edited, and is kept as {kept}", file=sys.stderr)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(place: Path) -> dict[str, str]:
    try:
        listed = (place / CHECKSUMS).read_text(errors="replace")
    except FileNotFoundError:
        return {}
    return {name: checksum for checksum, name in re.findall(r"(\w+)  (\S+)", listed)}


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    with _explained(out):
        out.mkdir(parents=True, exist_ok=True)
        yield


@contextmanager
def _explained(out: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise UsageError(f"cannot write reports: {unencodable(error)}") from None
    except OSError as error:
        reason = error.strerror
        if isinstance(error, FileExistsError):
            reason = f"{error.filename} is a file, not a folder"
        raise UsageError(
            f"cannot write reports to {out}: {reason}; choose another folder with --out"
        ) from None


def _is_foreign(path: Path) -> bool:
    try:
        if path.name not in _SIGNATURES or not stat.S_ISREG(path.lstat().st_mode):
            return True  # parcheck makes no links
        with path.open("rb") as file:
            start = file.read(_MOST_READ).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return False
    return not re.match(_SIGNATURES[path.name], start, re.DOTALL)
