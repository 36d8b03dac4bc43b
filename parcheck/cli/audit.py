"""`parcheck audit`: `parcheck run`, and then each passing test again with faults injected."""

import argparse

from parcheck.cli import run

DEFAULT_FAULTS = 12


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--faults",
        type=count,
        default=DEFAULT_FAULTS,
        metavar="N",
        help=f"inject at most N faults into each test, one a run (default {DEFAULT_FAULTS})",
    )
    run.add_arguments(parser)
    parser.epilog = (
        "Each fault breaks one collective: it is dropped, scaled by the group's size, has its "
        "pieces swapped or one rank's share zeroed. Exits with 1 if a test still passes. "
        "Example: parcheck audit suites/attention --world 4 --dtype fp32"
    )


def main(args: argparse.Namespace) -> int:
    args.pytest_args += ["--parcheck-audit", f"--parcheck-audit-faults={args.faults}"]
    return run.main(args)
