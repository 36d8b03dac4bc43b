"""`parcheck golden list` and `prune`. Names may be computed, so only a run tells what is used."""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from parcheck.errors import UsageError
from parcheck.goldens import file as golden_file
from parcheck.goldens.file import Provenance
from parcheck.plugin.options import OPTIONS, read_settings
from parcheck.report import store
from parcheck.results import Cell

_PASSED_ON = ("golden-dir", "world", "device")
_ROOT_MARKS = ("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py")


@dataclass
class _Entry:
    name: str
    path: Path
    made: Provenance | None = None
    state: str = "unused"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "prune"], type=str.lower)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="where the tests are (default: .)")
    parser.add_argument("--dry-run", action="store_true", help="prune: only say what would go")
    for option in OPTIONS:
        if option.name in _PASSED_ON:
            parser.add_argument(f"--{option.flag}", **option.argparse_keywords())
    parser.epilog = (
        "Both run the tests that made the goldens, and the other tests too if some file is still "
        "unclaimed. A file is kept unless every test that could use it ran to its end."
    )


def main(args: argparse.Namespace) -> int:
    cwd = Path.cwd()
    marked = (at for at in (cwd, *cwd.parents) if any((at / name).exists() for name in _ROOT_MARKS))
    root = next(marked, cwd)
    folder = read_settings(args, root, cwd).golden_dir
    entries = [_entry(folder, path) for path in sorted(folder.rglob(f"*{golden_file.SUFFIX}"))]
    console = Console(highlight=False, soft_wrap=True)
    if not entries:
        console.print(Text(f"There are no golden files in {folder}."))
        return 0
    _find_uses(entries, root, folder, args)
    unused = [entry for entry in entries if entry.state == "unused"]
    if args.action == "list":
        console.print(_table(entries), soft_wrap=False)
        size = sum(entry.path.stat().st_size for entry in entries)
        console.print(f"{len(entries)} files, {size / 1024:,.0f} KiB, {len(unused)} unused.")
        return 0
    for entry in entries:
        if entry in unused and not args.dry_run:
            entry.path.unlink()
        if entry.state != "used":
            verb = "would remove" if args.dry_run else "removed"
            line = (
                f"{verb} {entry.name}" if entry in unused else f"kept {entry.name}: {entry.state}"
            )
            console.print(Text(line))
    console.print(f"{len(unused)} of {len(entries)} files unused.")
    return 0


def _entry(folder: Path, path: Path) -> _Entry:
    entry = _Entry(path.relative_to(folder).as_posix(), path)
    try:
        entry.made = golden_file.read(path).provenance
    except UsageError as error:
        entry.state = str(error).removeprefix(f"the golden file {path} ")
    return entry


def _find_uses(entries: list[_Entry], root: Path, folder: Path, args: argparse.Namespace) -> None:
    options = [f"--golden-dir={folder}"]
    options += [
        f"--{name}={value}" for name in _PASSED_ON[1:] if (value := vars(args)[f"parcheck_{name}"])
    ]

    def unclaimed() -> list[Provenance]:
        return [entry.made for entry in entries if entry.made and entry.state == "unused"]

    def claim(paths: list[str], more: list[str]) -> list[Cell]:
        dtypes = ",".join(sorted({made.dtype for made in unclaimed()} - {""})) or "float32"
        cells = _run(root, [*paths, *options, f"--dtype={dtypes}", *more])
        used = {comparison.golden for cell in cells for comparison in cell.comparisons}
        for entry in entries:
            if entry.made and entry.name in used:
                entry.state = "used"
        return cells

    makers = [made.test.partition("[")[0].split("::") for made in unclaimed()]
    makers = [parts for parts in makers if parts[1:] and (root / parts[0]).resolve().is_file()]
    files = sorted({str(root / parts[0]) for parts in makers if _is_inside(root, parts[0])})
    names = sorted({parts[-1] for parts in makers if parts[-1].isidentifier()})
    cells = claim(files, ["-k", " or ".join(names)]) if files and names else []
    if not unclaimed():
        return
    cells += claim([str(Path(path).resolve()) for path in args.paths] or [str(root)], [])
    # A test that stopped early may not have reached its golden. One that is gone may be renamed.
    stopped = [cell for cell in cells if cell.status not in ("pass", "weak")]
    finished = {cell.test for cell in cells} - {cell.test for cell in stopped}
    for entry in entries:
        if entry.made is None or entry.state != "unused" or entry.made.test in finished:
            continue
        suspects = (
            c for c in stopped if c.test == entry.made.test or c.status in ("fail", "error")
        )
        if suspect := next(suspects, None):
            entry.state = f"may be used: {suspect.nodeid} ended as {suspect.status}"


def _is_inside(root: Path, name: str) -> bool:
    return (root / name).resolve().is_relative_to(root.resolve())


def _run(root: Path, arguments: list[str]) -> list[Cell]:
    with tempfile.TemporaryDirectory(prefix="parcheck-golden-") as out:
        command = [sys.executable, "-m", "parcheck", "run", f"--out={out}", *arguments]
        with Console(stderr=True).status("running the tests to see which goldens they use"):
            done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1, 5):
            output = "\n".join((done.stdout + done.stderr).strip().splitlines()[-15:])
            raise UsageError(
                f"the tests did not run, so no golden is known to be unused:\n{output}"
            )
        results = Path(out, "results.json")
        return store.load(results).cells if results.exists() else []


def _table(entries: list[_Entry]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("file", "state", "KiB", "made by"):
        table.add_column(title, overflow="fold", justify="right" if title == "KiB" else "left")
    for entry in entries:
        made, origin = entry.made, ""
        if made is not None:
            source = "oracle" if made.oracle else "run"
            origin = f"{made.test} ({source}, seed {made.seed}, torch {made.torch}, {made.device})"
        size = f"{entry.path.stat().st_size / 1024:.1f}"
        table.add_row(*map(Text, (entry.name, entry.state, size, origin)))
    return table
