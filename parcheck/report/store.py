"""results.json: one JSON object, written a cell a line so that it can grow while a run goes on."""

import codecs
import gc
import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from parcheck import __version__
from parcheck.codec import DecodeError, decode, encode
from parcheck.errors import UsageError
from parcheck.results import Cell, Results, RunInfo

FILE_NAME = "results.json"
FORMAT = "parcheck-results"
VERSION = 2
MOST_BYTES = 2 * 2**30  # about five million comparisons

_END = "\n]}\n"
_to_json = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    """Write text so that a reader finds the old file or the new one, never a part."""
    draft = _draft_of(path)
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_json(results: Results) -> Iterator[str]:
    yield _start(results.runs)
    for index, cell in enumerate(results.cells):
        yield _entry(cell, first=index == 0)
    yield _END


class Journal:
    """A results.json that is whole after every cell, so that a killed run leaves a valid file."""

    def __init__(self, path: Path, info: RunInfo):
        # It keeps writing to its own file if another run in the same folder takes the name.
        draft = _draft_of(path)
        self._file = draft.open("wb")
        self._empty, self._hash = True, hashlib.sha256()
        self._write(_start([info]))
        draft.replace(path)

    def add(self, cell: Cell) -> None:
        self._file.seek(-len(_END), os.SEEK_END)
        self._write(_entry(cell, first=self._empty))
        self._empty = False

    def close(self) -> str:
        """Returns the checksum of what was written."""
        self._file.close()
        self._hash.update(_END.encode())
        return self._hash.hexdigest()

    def _write(self, text: str) -> None:
        self._hash.update(text.encode())
        self._file.write((text + _END).encode())
        self._file.flush()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would double the time to parse millions of objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def load(path: Path) -> Results:
    """The results in a file, or in a folder's results.json."""
    try:
        file = path / FILE_NAME if path.is_dir() else path
        if file.stat().st_size > MOST_BYTES:
            raise UsageError(f"{file} is larger than {MOST_BYTES >> 30} GiB, the limit for results")
        data = _parse(file, _read_text(file))
    except FileNotFoundError:
        raise UsageError(f"there are no results at {file}; `parcheck run` writes them") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{file} is JSON, but not parcheck's {FILE_NAME}")
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise UsageError(f"{file} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise UsageError(
            f"{file} has format version {version}, which is newer than parcheck {__version__} "
            f"reads (version {VERSION}); upgrade parcheck"
        )
    if not data.get("runs") or "cells" not in data:
        raise UsageError(f'{file} is damaged: it needs both "runs" and "cells"')
    try:
        results = decode(Results, data)
    except DecodeError as error:
        raise UsageError(f"{file} is damaged: {error}") from None
    if any(not 0 <= cell.run < len(results.runs) for cell in results.cells):
        raise UsageError(f'{file} is damaged: a cell names a run that is not in "runs"')
    if version == 1:
        for cell in results.cells:
            _upgrade_from_1(cell)
    return results


def _upgrade_from_1(cell: Cell) -> None:
    """Mark the mismatches that a test caught, as format 1 did not: all but its last check's."""
    failed = [comparison for comparison in cell.comparisons if comparison.verdict == "fail"]
    last = max((one.check for one in failed if one.cause == cell.cause), default=None)
    for comparison in failed:
        comparison.expected = comparison.check != last


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")


def _start(runs: list[RunInfo]) -> str:
    encoded = _to_json([encode(run) for run in runs])
    return f'{{"format":"{FORMAT}","version":{VERSION},"runs":{encoded},"cells":['


def _entry(cell: Cell, first: bool) -> str:
    return ("\n" if first else ",\n") + _to_json(encode(cell))


def _read_text(file: Path) -> str:
    content = file.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not text: give a {FILE_NAME}, or its folder") from None


def _parse(file: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if salvaged := _salvage(text):
            return salvaged
        if not text.strip():
            raise UsageError(f"{file} is empty") from None
        if not text.lstrip().startswith("{"):
            raise UsageError(f"{file} is not JSON: give a {FILE_NAME}, or its folder") from None
        raise UsageError(f"{file} is truncated or damaged: {error}") from None


def _salvage(text: str) -> Any:
    """A journal without its last line, if the run was killed in the middle of writing that."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        data = json.loads(text.rstrip().rpartition("\n")[0].rstrip(",") + _END)
        if [run["state"] for run in data["runs"]] == ["running"]:
            return data
    return None
