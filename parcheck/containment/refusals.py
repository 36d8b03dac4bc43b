"""What a contained script was refused, and what the user can do about it."""

from __future__ import annotations

import json
import os
import re
import shlex
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from parcheck.containment.overlays import REAL
from parcheck.containment.rules import Admission, Method, Rules


class Denied(StrEnum):
    WRITE = "write"
    CONNECTION = "connection"
    LOGGING = "logging"
    SPACE = "space"


# Overlays refuse without telling anyone, so their refusals are known by what the script says.
_SYMPTOMS = {
    Denied.WRITE: re.compile(
        r"Read-only file system|Invalid cross-device link|Value too large for defined data type"
        r"|\[Errno 16\] Device or resource busy"
    ),
    Denied.CONNECTION: re.compile(
        r"Network is unreachable|Temporary failure in name resolution|Could not resolve host"
        r"|OfflineModeIsEnabled|LocalEntryNotFoundError"
        r"|couldn't connect to 'http|outgoing traffic has been disabled"
    ),
    Denied.LOGGING: re.compile(r"parcheck keeps \w+ from reaching"),
    Denied.SPACE: re.compile(r"No space left on device|Disk quota exceeded| is full: free some"),
}
_MISSING = re.compile("No such file or directory")
_PATH = re.compile(r"""['"‘]([^'"’\0]+)['"’]|(/[^\s:\0]+)""")  # noqa: RUF001
_MOST_NAMED = 3


class Refusal(NamedTuple):
    kind: Denied
    target: str  # a path or an address, if it is known


def record(rules: Rules, kind: Denied, target: str) -> None:
    """Leave word for the command, from any process of the sandbox."""
    with suppress(OSError), open(_log(rules), "a") as log:
        log.write(json.dumps([kind, target]) + "\n")


def take(rules: Rules) -> list[Refusal]:
    """What was recorded since the last call."""
    found = []
    with suppress(OSError, ValueError):
        lines = _log(rules).read_text().splitlines()
        _log(rules).unlink()
        for kind, target in map(json.loads, dict.fromkeys(lines)):
            found.append(Refusal(Denied(kind), target))
    return found


def shown_by(output: str, admission: Admission) -> list[Refusal]:
    """The refusals that a failed run's errors and output speak of. Ask before its layer goes."""
    rules, found = admission.rules, []
    layers = [rules.layer(admission.run), rules.cache_layer]
    for line in output.splitlines():
        named = ((quoted or bare).removeprefix(REAL) for quoted, bare in _PATH.findall(line))
        paths = (os.path.abspath(path) for path in named)
        for kind in (kind for kind, symptom in _SYMPTOMS.items() if symptom.search(line)):
            found.append(Refusal(kind, next(paths, "") if kind is Denied.WRITE else ""))
        if rules.method is not Method.OVERLAYS and _MISSING.search(line):
            # Compiled code has looked among the real files for what Python wrote to the view.
            lost = (path for path in paths if not os.path.exists(path))
            unseen = [path for path in lost if any(os.path.exists(each + path) for each in layers)]
            found += [Refusal(Denied.WRITE, path) for path in unseen]
    return found


def explain(refusals: list[Refusal]) -> str:
    """What was refused, with the way out of each."""
    sentences = []
    for kind in dict.fromkeys(refusal.kind for refusal in refusals):
        targets = [*dict.fromkeys(r.target for r in refusals if r.kind is kind and r.target)]
        named = ", ".join(targets[:_MOST_NAMED])
        if len(targets) > _MOST_NAMED:
            named += f" and {len(targets) - _MOST_NAMED} more"
        if kind is Denied.WRITE:
            folder = shlex.quote(_folder_of(targets[0])) if targets else "PATH"
            sentences.append(
                f"parcheck refused a write{named and ' to '}{named}, which it could not redirect. "
                "Have the script write to a new folder within the working folder, or let it really "
                f"write there with --allow-write {folder}."
            )
        elif kind is Denied.CONNECTION:
            sentences.append(
                f"parcheck refused a connection{named and ' to '}{named}. If the script needs a "
                "download, fetch it first, or pass --network."
            )
        elif kind is Denied.LOGGING:
            sentences.append(
                "parcheck lets no logger reach its server. Give the script arguments with which "
                "it logs nothing."
            )
        else:
            sentences.append(
                "parcheck keeps the script's writes in the temporary folder, and that is full. "
                "Free some space, or set TMPDIR."
            )
    return " ".join(sentences)


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)


def _log(rules: Rules) -> Path:
    return Path(rules.shared, "refusals")
