"""Reading pyproject.toml, for our own table and on pytest's behalf."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parcheck.errors import UsageError

_loads = tomllib.loads


def at_or_above(path: Path) -> Iterator[Path]:
    files = (folder / "pyproject.toml" for folder in (path, *path.parents))
    return filter(Path.is_file, files)


def read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {file}: it is not UTF-8. Save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    except RecursionError:
        raise UsageError(f"cannot read {file}: its values are nested too deeply") from None


def own_table(root: Path) -> tuple[Path, dict[str, Any]]:
    """Find the nearest pyproject.toml, and its [tool.parcheck]."""
    if (file := next(at_or_above(root), None)) is None:
        return root, {}
    table = read(file)
    for key in ("tool", "parcheck"):
        table = next((value for name, value in table.items() if name.lower() == key), {})
        if not isinstance(table, dict):
            raise UsageError(f"{key} in {file} must be a table, as in [tool.parcheck]")
    return file, table


def allow_bom() -> None:
    """Let pytest read a file that starts with a BOM. It does so before it loads any plugin."""
    tomllib.loads = lambda text, **options: _loads(text.removeprefix("\ufeff"), **options)
