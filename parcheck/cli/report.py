"""parcheck report: render stored results again, merging several runs."""

import argparse
from pathlib import Path

from rich.console import Console

from parcheck.report import folder, merge, store, terminal, writer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="*",
        type=Path,
        default=[Path("reports")],
        metavar="RESULTS",
        help="a results.json, its folder, or a folder of such folders (default: reports)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: beside a single results.json, else reports)",
    )


def main(args: argparse.Namespace) -> int:
    files = merge.find(args.results)
    results = merge.load_all(files)
    home = files[0].parent if [file.name for file in files] == [store.FILE_NAME] else None
    out = (args.out or home or Path("reports")).expanduser()
    if home is None or out.resolve() != home.resolve():  # else a run may still be adding to it
        folder.retire(out)
        writer.write_results(out, results)
    writer.write_reports(out, results)
    console = Console(highlight=False)
    terminal.print_summary(console, results)
    terminal.print_name(console, f"Report: {out / 'index.html'}", indent=0)
    return 0
