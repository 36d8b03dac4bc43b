"""How many cores, how much memory and how much disk this process may use."""

from __future__ import annotations

import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from parcheck.errors import UsageError

GIB = 1 << 30
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
_LEAST_DISK_BYTES = 64 << 10  # a write that fails leaves a few blocks free


@cache
def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for quota, period in _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        count = min(count, math.ceil(quota / period))
    return count


@cache
def memory() -> int:
    """In bytes."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([total, *(limit for (limit,) in limits)])


def _limits(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """Those of this process's cgroup and of each above it: Slurm sets them on the job's."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (
            (CGROUP_ROOT / controller, v1_files) if controllers else (CGROUP_ROOT, v2_files)
        )
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # a container sees its own as the root
            with suppress(OSError):
                words = " ".join((root / group / file).read_text() for file in files).split()
                if all(word.isdecimal() for word in words):  # "max" and -1 mean no limit
                    yield list(map(int, words))


def temporary_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="parcheck-")).resolve()
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder ({error}): set TMPDIR") from None


def full_disk(folder: Path) -> str:
    """What to tell the user if this temporary folder has no room left; otherwise nothing."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        no_blocks = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_DISK_BYTES
        if no_blocks or (disk.f_files and not disk.f_favail):
            return f"the disk that holds {folder} is full: free some space, or set TMPDIR"
    return ""


def describe() -> str:
    return f"{platform.system()} {platform.machine()}, {cores()} cores, {memory() / GIB:.0f} GiB"
