"""The files of another commit, in a temporary folder. The repository is only read."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from msgspec import Struct

from parcheck.errors import UsageError

_SUBMODULE = "160000"  # its mode in a tree


class Checkout(Struct):
    """`copy` has the commit's files, and links to all in `root` that git does not track."""

    root: str
    copy: str
    commit: str
    is_working_tree: bool  # no tracked file differs

    def locate(self, path: str) -> str:
        """Find the commit's counterpart of a path. Installed packages have none."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.root) or "site-packages" in real.parts:
            return path
        return str(self.copy / real.relative_to(self.root))

    def redirect_imports(self) -> None:
        """Import the commit's code, also where the project is installed as editable."""
        sys.path[:] = map(self.locate, sys.path)
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if path or spec is None or not spec.has_location or not spec.origin:
            return spec
        if (origin := Path(self.locate(spec.origin))) == Path(spec.origin):
            return spec
        is_package = spec.submodule_search_locations is not None
        if found := PathFinder.find_spec(name, [str(origin.parents[is_package])]):
            return found
        raise ModuleNotFoundError(f"{self.commit} has no module named {name!r}", name=name)


@contextmanager
def checked_out(revision: str) -> Iterator[Checkout]:
    root = _git("there is no git repository here", "rev-parse", "--show-toplevel").strip("\n")
    unknown = f"there is no commit {revision!r}"
    words = ("--verify", "--short", "--end-of-options", f"{revision.strip()}^{{commit}}")
    commit = _git(unknown, "rev-parse", *words).strip()

    def git(*words: str, **variables: str) -> list[str]:
        printed = _git(f"{commit} cannot be read", "-C", root, *words, **variables)
        return [entry for entry in printed.split("\0") if entry]

    with tempfile.TemporaryDirectory(prefix="parcheck-commit-") as folder:
        copy, index = Path(folder, Path(root).name).resolve(), os.path.join(folder, "index")
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        git(*whole, "read-tree", commit, GIT_INDEX_FILE=index)
        git(*whole, "checkout-index", "--all", f"--prefix={copy}/", GIT_INDEX_FILE=index)
        untracked = git("ls-files", "-z", "--others", "--directory")
        entries = git("ls-files", "-z", "--stage", GIT_INDEX_FILE=index)
        modules = [each.partition("\t")[2] for each in entries if each.startswith(_SUBMODULE)]
        for name in (*untracked, *modules):
            _link(Path(root, name), copy / name)
        changed = git("ls-files", "-z", "--modified", GIT_INDEX_FILE=index)
        added = set(git("ls-files", "-z")) - {each.partition("\t")[2] for each in entries}
        yield Checkout(os.path.realpath(root), str(copy), commit, not (changed or added))


def _link(real: Path, place: Path) -> None:
    """Link to what is untracked now. Where the commit has files of its own, those stay."""
    is_taken = any(each.is_symlink() or each.is_file() for each in (place, *place.parents))
    if is_taken or real.name == "__pycache__":
        return
    if not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(real)
    elif real.is_dir():
        for inner in real.iterdir():
            _link(inner, place / inner.name)


def _git(failure: str, *words: str, **variables: str) -> str:
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | variables
    try:
        done = subprocess.run(["git", *words], env=environment, capture_output=True, check=True)
    except FileNotFoundError:
        raise UsageError("--oracle-commit needs git, which is not installed") from None
    except subprocess.CalledProcessError as error:
        said = os.fsdecode(error.stderr).strip().partition("\n")[0]
        raise UsageError(f"--oracle-commit: {failure} ({said})") from None
    return os.fsdecode(done.stdout)
