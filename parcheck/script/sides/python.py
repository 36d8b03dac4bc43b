"""Another Python, which is lent parcheck for the length of a command."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from parcheck.errors import UsageError
from parcheck.launch.server import Interpreter

_OWN = ("torch", "numpy")  # which are part of what is compared
_LENT = ("msgspec", "safetensors", "wrapt", "xxhash")  # the rest of what a rank imports
_OLDEST = [3, 11]
_SECONDS = 60
_SURVEY = f"""
import importlib.metadata, importlib.util, json, sys
packages = {{}}
for each in importlib.metadata.distributions():
    packages.setdefault(str(each.metadata["Name"]).lower().replace("_", "-"), each.version)
lacking = [name for name in {_OWN + _LENT} if not importlib.util.find_spec(name)]
print(json.dumps([sys.version_info[:2], sys.path[1:], packages, lacking]))
"""


class Installation(NamedTuple):
    version: list[int]
    path: list[str]
    packages: dict[str, str]
    lacking: list[str]


@contextmanager
def lent_parcheck(executable: str) -> Iterator[tuple[Interpreter, list[str]]]:
    """Yields the interpreter, and each package that it has in another version than this one."""
    found = shutil.which(os.path.expanduser(executable.strip()))
    if found is None:
        raise UsageError(f"--oracle-python: there is no program {executable}")
    found = os.path.abspath(found)  # not resolved: a link is what makes a virtual environment
    theirs, ours = _survey(found), _survey(sys.executable)
    if theirs.version < _OLDEST:
        raise UsageError(f"--oracle-python: {executable} is older than Python 3.11")
    can_borrow = _LENT if theirs.version == ours.version else ()
    if needed := [name for name in theirs.lacking if name not in can_borrow]:
        raise UsageError(f"--oracle-python: {executable} needs {' '.join(needed)} installed")
    with tempfile.TemporaryDirectory(prefix="parcheck-python-") as folder:
        for name in ("parcheck", *theirs.lacking):
            spec = find_spec(name)
            assert spec and spec.origin
            Path(folder, name).symlink_to(Path(spec.origin).parent)
        differing = [
            f"{name} {theirs.packages[name]} ({version} here)"
            for name, version in sorted(ours.packages.items())
            if theirs.packages.get(name, version) != version
        ]
        yield Interpreter(found, [*theirs.path, folder]), differing


def _survey(executable: str) -> Installation:
    try:
        done = subprocess.run(
            [executable, "-B", "-c", _SURVEY],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            cwd="/",
        )
        return Installation(*json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
        raise UsageError(f"--oracle-python: {executable} does not run as a Python 3") from None
