"""`parcheck run`: pytest with the plugin, live progress and the reports."""

import argparse
import gc
import shlex
import sys
from importlib.metadata import entry_points
from pathlib import Path

from parcheck.plugin import pyproject
from parcheck.plugin.options import OPTIONS


class _KeepImports:
    """Keeps the garbage collector off torch's modules, which cost it a second of each run."""

    def pytest_collection_finish(self) -> None:
        gc.freeze()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="test files, folders or node ids")
    for option in OPTIONS:
        parser.add_argument(f"--{option.flag}", **option.argparse_keywords())
    parser.add_argument("-n", metavar="N", help="run N tests at a time, each on its own ranks")
    parser.add_argument("-k", metavar="EXPR", help="only the tests whose names match, as in pytest")
    parser.add_argument("-x", action="store_true", help="stop at the first failure")
    parser.add_argument("-s", action="store_true", help="show what the ranks print, as they do")
    parser.add_argument("-v", action="count", default=0, help="a line for each test")
    parser.add_argument("--pdb", action="store_true", help="debug a rank where it fails")
    parser.epilog = (
        "Arguments after -- go to pytest. Each long option is also --parcheck-NAME in pytest, "
        "and a key of [tool.parcheck] in pyproject.toml. "
        "Exit codes: 0 passed, 1 a test failed, 2 interrupted, 3 internal error, 4 bad usage, "
        "5 no test ran or all were skipped. "
        "Example: parcheck run suites/attention --world 4,8 --dtype bf16,fp32 -- --lf"
    )


def main(args: argparse.Namespace) -> int:
    import pytest

    installed = entry_points(group="pytest11", name="parcheck")
    plugin = "parcheck" if installed else "parcheck.plugin"
    # Values are joined to their flags, or pytest would take a folder for a path to test.
    words = ["-p", plugin, f"--parcheck-command=parcheck {shlex.join(sys.argv[1:])}"]
    for option in OPTIONS:
        value = getattr(args, f"parcheck_{option.field}")
        if value is not None:
            option.read(value, f"--{option.flag}")
            words.append(f"--parcheck-{option.flag}" + (f"={value}" if option.metavar else ""))
    words += ["-v"] * args.v or ["-q", "-o", "console_output_style=classic"]
    words += [flag for flag in ("-x", "-s", "--pdb") if getattr(args, flag.lstrip("-"))]
    for flag in ("-n", "-k"):
        if (value := getattr(args, flag[1:])) is not None:
            words += [flag, value]
    pyproject.allow_bom()
    try:
        return int(pytest.main([*words, *args.paths, *args.pytest_args], [_KeepImports()]))
    except (UnicodeDecodeError, RecursionError):  # pytest does not say which file it was reading
        for path in args.paths or ["."]:
            for file in pyproject.at_or_above(Path(path).absolute()):
                pyproject.read(file)
        raise
