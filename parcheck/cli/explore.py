"""`parcheck explore`: `parcheck run`, and then each test again under variations."""

import argparse
import re

from parcheck.cli import run
from parcheck.cli.audit import count
from parcheck.errors import UsageError
from parcheck.explore.variation import KINDS, Variation

DEFAULT_TRIES = 30


def _kinds(text: str) -> list[str]:
    kinds = [kind.removesuffix("s") + "s" for kind in re.findall(r"[^\s,]+", text.lower())]
    if not kinds or not set(kinds) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(KINDS)}, not {text!r}")
    return kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tries",
        type=count,
        default=DEFAULT_TRIES,
        metavar="N",
        help=f"try at most N variations of each test (default {DEFAULT_TRIES})",
    )
    parser.add_argument(
        "--vary", type=_kinds, default=KINDS, metavar="KINDS", help=f"some of {','.join(KINDS)}"
    )
    parser.add_argument("--only", default="", metavar="VARIATION", help="run just this one")
    run.add_arguments(parser)
    parser.epilog = (
        "A finding is a wrong value, a NaN or a deadlock that a second draw confirms. Code that "
        "raises or only loses precision is listed apart. Exits with 1 if there is a finding. "
        "Example: parcheck explore tests/test_moe.py --world 2"
    )


def main(args: argparse.Namespace) -> int:
    if args.parcheck_update_golden:
        raise UsageError("--update-golden is for parcheck run: variations have no goldens")
    args.pytest_args += [f"--parcheck-tries={args.tries}", f"--parcheck-vary={','.join(args.vary)}"]
    if args.only:
        args.pytest_args.append(f"--parcheck-only={Variation.parse(args.only)}")
    return run.main(args)
