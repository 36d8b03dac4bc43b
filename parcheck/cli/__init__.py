"""The command line. Each command is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NoReturn

from parcheck import __version__
from parcheck.errors import UsageError
from parcheck.report.text import unencodable
from parcheck.streams import outlive_reader

INTERRUPTED, USAGE_ERROR = 2, 4  # pytest's exit codes

_LINUX_ONLY = (
    "parcheck script needs Linux, to keep a script from changing your files, and this is {}: "
    "run it in a Linux container or virtual machine"
)

COMMANDS = {
    "run": "run tests on several ranks and write the reports",
    "script": "compare an unedited training script on several ranks with itself on one",
    "init": "copy the bundled suites and their goldens into this folder",
    "explore": "vary the sizes, values and worlds of tests to find what they miss",
    "audit": "inject faults into passing tests and list those that survive",
    "selftest": "run the bug catalogue: what does parcheck catch on this machine?",
    "golden": "list golden files, or remove the unused ones",
    "report": "render stored results again, merging several runs",
    "compare": "list the new failures, fixes and grown errors between two runs",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


@cache  # once is enough
def _say_output_is_closed() -> None:
    print("parcheck: the output was closed; finishing without it", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    outlive_reader(sys.stderr)
    outlive_reader(sys.stdout, on_loss=_say_output_is_closed)
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    if sys.platform != "linux" and words[:1] == ["script"]:  # before an import can fail
        print(f"parcheck: error: {_LINUX_ONLY.format(sys.platform)}", file=sys.stderr)
        return USAGE_ERROR
    parser = _Parser(
        prog="parcheck",
        description="Verify parallel PyTorch code against its single-device oracle.",
        epilog="Start with: parcheck init && parcheck run suites/attention --world 4,8",
    )
    parser.add_argument("--version", action="version", version=f"parcheck {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # the others' imports would only slow this one down
            command = import_module(f"parcheck.cli.{name}")
            command.add_arguments(subparser)
            if name == "script":  # whose arguments, "--" among them, are the script's own
                words, cut = command.join_values(words), len(words)
            subparser.set_defaults(command=command.main, pytest_args=words[cut + 1 :])
    try:
        args = parser.parse_args(words[:cut])
        if "command" not in args:
            parser.print_help()
            return USAGE_ERROR
        return int(args.command(args))
    except UsageError as error:
        print(f"parcheck: error: {error}", file=sys.stderr)
        return USAGE_ERROR
    except UnicodeEncodeError as error:  # also from pytest, which cannot cache such a test's name
        print(f"parcheck: error: {unencodable(error)}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:  # before pytest has started, or a second one while it winds up
        return INTERRUPTED
