"""`parcheck init`: copy the bundled suites and their goldens, overwriting nothing."""

import argparse
import os
import shutil
from pathlib import Path

from parcheck.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=".", help="where suites/ and golden/ go (default: here)"
    )


def main(args: argparse.Namespace) -> int:
    source, folder = _bundle(), Path(args.folder).expanduser()
    written, kept = 0, 0
    for file in sorted([*(source / "suites").rglob("*"), *(source / "golden").rglob("*")]):
        name = file.relative_to(source)
        if file.is_dir() or any(part.startswith((".", "__pycache__")) for part in name.parts):
            continue
        if os.path.lexists(folder / name):
            kept += 1
        else:
            _copy(file, folder / name)
            written += 1
    print(f"Wrote {written} files to {folder / 'suites'} and {folder / 'golden'}.")
    if kept:
        print(f"Left {kept} existing files as they were.")
    print("Next, from that folder: parcheck run suites/attention --world 4,8")
    return 0


def _bundle() -> Path:
    """Inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    for folder in (package / "bundled", package.parent):
        if (folder / "suites").is_dir():
            return folder
    raise UsageError("this installation has no bundled suites: install parcheck again")


def _copy(source: Path, target: Path) -> None:
    """Whole or not at all, since a later init would keep half a file."""
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(source, partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}: {error.filename}") from None
