"""How long reports take to write, read and open, and how that grows with the number of tests.

The peer is `json.dumps` of the same results, which any tool that stores them would pay.
Opening needs chromium on the PATH, and ends when a failing cell's details are on the screen.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.table import Table

from parcheck.codec import encode
from parcheck.report import store, writer
from parcheck.results import Cell, Comparison, Evidence, HeatMap, Results, RunInfo

MEASURES = ("error", "noise", "limit", "detects", "rtol", "atol")
SETTINGS = [(world, dtype) for world in (2, 4, 8) for dtype in ("float32", "float16", "bfloat16")]


def make_cell(number: int, comparisons: int, draw: Callable[[], float]) -> Cell:
    """One in a hundred fails, with a heat map."""
    row, column = divmod(number, len(SETTINGS))
    world, dtype = SETTINGS[column]
    test = f"suites/test_part{row // 50}.py::test_case{row}"
    cell = Cell(f"{test}[world{world}-{dtype}]", test, "pass", world, "", dtype, "cpu", "gloo")
    for layer in range(comparisons):
        measures = {name: draw() * 1e-6 for name in MEASURES}
        name = f"gradient of layers.{layer}.weight"
        cell.comparisons.append(
            Comparison(name, "gradient", "pass", shape=[64, 64], used=draw() / 2, **measures)
        )
    if number % 100 == 0:
        heat = HeatMap([[draw() * 9 for _ in range(48)] for _ in range(32)], "rows", "columns")
        cell.status, cell.cause, cell.message = "fail", "scaled", "a gradient is wrong"
        wrong = cell.comparisons[0]
        wrong.verdict, wrong.used = "fail", 9.0
        wrong.evidence = Evidence(by_rank=[9.0] * world, heat_map=heat)
    return cell


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_opening(page_file: Path) -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        start = time.perf_counter()
        page.goto(page_file.as_uri(), timeout=0)
        page.evaluate("document.querySelector('.cell.fail').click()")
        page.wait_for_selector("#details .heat-map", timeout=0)
        seconds = time.perf_counter() - start
        browser.close()
    return seconds


def measure(tests: int, comparisons: int) -> dict[str, float]:
    draw = random.Random(0).random
    cells = [make_cell(number, comparisons, draw) for number in range(tests)]
    results = Results([RunInfo(state="finished")], cells)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        figures = {
            "peer: json.dumps, s": timed(partial(json.dumps, encode(results))),
            "write results.json, s": timed(lambda: writer.write_results(out, results)),
            "render HTML, CSV and Markdown, s": timed(lambda: writer.write_reports(out, results)),
            "read results.json, s": timed(lambda: store.load(out)),
            "open in Chromium, s": time_opening(out / "index.html"),
            "index.html, MB": (out / "index.html").stat().st_size / 1e6,
        }
    peer, write, render, *_ = figures.values()
    return figures | {"write and render / peer": (write + render) / peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=10_000, help="the larger of the two sizes")
    parser.add_argument("--comparisons", type=int, default=20)
    args = parser.parse_args()
    sizes = (args.tests // 10, args.tests)
    measure(100, 1)  # imports and caches are no part of either size
    small, large = (measure(size, args.comparisons) for size in sizes)
    table = Table(f"{args.comparisons} comparisons a test", box=None)
    for heading in (*(f"{size:,} tests" for size in sizes), "growth"):
        table.add_column(heading, justify="right")
    for name, figure in large.items():
        table.add_row(name, f"{small[name]:.2f}", f"{figure:.2f}", f"{figure / small[name]:.1f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
