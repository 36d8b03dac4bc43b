"""parcheck compare: what got worse, and what got better, between two runs."""

import argparse
import math
from pathlib import Path

from rich.console import Console

from parcheck.report import changes, merge, overview, terminal
from parcheck.report.text import plural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a results.json, or its folder")
    parser.add_argument("new", type=Path, metavar="NEW", help="likewise")
    parser.add_argument(
        "--growth",
        type=_factor,
        default=2.0,
        metavar="FACTOR",
        help="list a passing error that grew more than this many times (default: 2; inf: never)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="count a test that is now absent, skipped or expected to fail as a regression",
    )
    parser.epilog = (
        "Exits 1 on a regression: a new failure, an error that grew, a test that became weaker, "
        "or a NEW run that did not finish."
    )


def main(args: argparse.Namespace) -> int:
    old, new = merge.load_all([args.old]), merge.load_all([args.new])
    found = changes.compare(old, new, args.growth)
    console = Console(highlight=False)
    console.print(f"{plural(found.in_common, 'test')} in both runs, {found.added:,} new")
    name_device = len({cell.device for cell in old.cells + new.cells} - {""}) > 1
    for title, style, listed, most in [
        ("New failures", "bold red", found.new_failures, len(new.cells)),
        ("Errors that grew while passing", "bold red", found.grown, len(new.cells)),
        ("Weaker than before", "bold red", found.weakened, len(new.cells)),
        ("Fixed", "bold green", found.fixed, len(new.cells)),
        ("Still failing", "bold yellow", found.still_failing, 20),
        ("No longer checked", "bold red" if args.strict else "bold yellow", found.not_run, 20),
    ]:
        if listed:
            terminal.print_heading(console, f"{title} ({len(listed):,})", style)
        for change in terminal.first_few(console, listed, most, indent=2):
            device = change.cell.device if name_device else ""
            terminal.print_name(console, change.cell.nodeid, device and f"on {device}", indent=2)
            terminal.print_prose(console, change.note, 4, "dim")
    if caveat := overview.verdict(new).caveat:
        terminal.print_heading(console, f"{args.new} is incomplete. {caveat}", "bold red")
    regressions = found.regressions + (len(found.not_run) if args.strict else 0)
    if regressions:
        terminal.print_heading(console, plural(regressions, "regression"), "bold red")
    elif not caveat:
        gone = plural(len(found.not_run), "test")
        but = f", but {gone} no longer checked, on which --strict fails" if found.not_run else ""
        terminal.print_heading(console, f"No regressions{but}", "bold green")
    return 1 if regressions or caveat else 0


def _factor(word: str) -> float:
    try:
        factor = float(word.strip().lower().removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not factor >= 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a factor of 1 or more, such as 1.5")
    return factor
