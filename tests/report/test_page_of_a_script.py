"""A script's page says all that the terminal does, and draws its curves and its shards."""

import math

import pytest
from browsing import fits, resize
from playwright.sync_api import expect
from rich.console import Console
from sample_results import HOSTILE, hostile_script, mismatch, pipelined, run_info, script

from parcheck.report.account import print_account
from parcheck.results import Curve, Results

AMBER = "rgb(138, 90, 0)"
MESSAGE = """Mismatch: step 1: the loss matches; the gradient of w is wrong   [world 2, float32]
  cause     scaled: it is 2 times the oracle's.
  matching  loss, gradient of a, gradient of b,
            3 more
  rerun     parcheck script train.py"""


@pytest.fixture
def show(visit):
    return lambda *cells: visit(Results([run_info()], list(cells)))


def printed(cell):
    console = Console(width=200)
    with console.capture() as capture:
        print_account(console, cell, cell.account)
    return [line.split() for line in capture.get().splitlines() if line]


def holders(page):
    return page.locator(".holders tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    )


def test_a_pass_leads_with_the_lines_of_the_terminal(show):
    page = show(cell := script())
    expect(page.locator("h1")).to_contain_text("Passed")
    expect(page.locator(".summary")).to_have_text("It trains the same on 2 ranks as on one.")
    *lines, _ = printed(cell)
    assert [label for label, *_ in lines] == ["ran", "adapted", "oracle", "data", "matching"]
    assert [row.split() for row in page.locator(".account div").all_inner_texts()[:5]] == lines
    assert "(whole file)" not in page.content()
    page.click(".open-cell")
    start = page.locator("#details tr", has_text="initial value of 0.weight")
    expect(start).to_contain_text("judged without figures")
    expect(page.locator("#details")).not_to_contain_text("exactly")
    page.reload()
    page.keyboard.press("Escape")
    expect(page.locator("#details")).to_be_hidden()


def test_a_failure_has_its_cause_and_one_list_of_all_that_matched(show):
    cell = script("fail", cause="scaled", message=MESSAGE)
    page = show(cell)
    expect(page.locator("h1")).to_contain_text("Failed")
    expect(page.locator(".message")).to_contain_text("the oracle's. rerun parcheck script")
    expect(page.locator(".account div", has_text="matching")).to_have_text(
        "matchinginitial weights (1), losses (3), gradients (3), updates (3), samples"
    )
    assert [line[0] for line in printed(cell)].count("matching") == 1


def test_cannot_tell_is_no_failure_and_hides_none(show, stored):
    untold = script("error", cause="cannot-tell", message="Cannot tell (no-step): it took none.")
    page = show(untold)
    expect(page.locator("h1")).to_have_text("?Cannot tell")
    expect(page.locator("h1")).to_have_css("color", AMBER)
    expect(page.locator(".message")).to_contain_text("it took none")
    assert "fail" not in page.locator("body").inner_text().lower()
    page = show(script(world=4), untold, script("fail", 3, cause="scaled", message=MESSAGE))
    expect(page.locator("h1")).to_contain_text("Failed")
    expect(page.locator(".script summary b")).to_have_text(["✕ FAIL", "? CANNOT TELL", "✓ PASS"])
    expect(page.locator(".message:visible")).to_contain_text("scaled")
    page.click("[data-status=untold]")
    expect(page.locator(".cell:visible")).to_have_text(["?cannot tell"])
    summary = (stored(Results([run_info()], [untold])) / "summary.md").read_text()
    assert "it took none" in summary and "Failures" not in summary
    assert "parcheck: Cannot tell" in summary and "**oracle**: the script at one rank" in summary


def test_both_sides_curves_are_drawn_where_their_values_are(show):
    page = show(script(), mismatch())
    page.click(".script summary")
    expect(page.locator(".script figure > p")).to_have_text(
        [
            "They differ by up to 4.0e-7, in step 2.",
            "2 times the oracle's in every step.",
            "Equal in every step.",
        ]
    )
    norm = page.get_by_label("Gradient norm")
    ticks = [float(each.get_attribute("y1")) for each in norm.locator("line").all()]
    expect(norm.locator("> text")).to_contain_text(["0", "0.5", "1"])
    for side, tip, value in [("tested", "2 ranks, step 1", 0.8), ("oracle", "step 3", 0.2)]:
        dot = norm.locator(f".{side} circle", has_text=f"{tip}: {value}")
        height = (float(dot.get_attribute("cy")) - ticks[0]) / (ticks[-1] - ticks[0])
        assert height == pytest.approx(value)


def test_curves_may_be_missing_one_sided_long_or_not_finite(show):
    cell = script()
    cell.account.curves = [
        Curve("loss", [1.0, math.nan, math.inf], [1.0, 0.5, None]),
        Curve("gradient norm", [1 / step for step in range(1, 1001)]),
        Curve("learning rate", [0.0], [0.0]),
        Curve("nothing", [None], []),
    ]
    page = show(cell)
    expect(page.locator(".script figure > p")).to_have_text(
        ["Not finite in step 2.", "Only one side has values.", "Equal in every step."]
    )
    expect(page.get_by_label("Loss", exact=True)).to_contain_text("not finite")
    assert 'NaN"' not in page.locator(".script .charts").inner_html()
    cell.account.curves, cell.account.weights = [], []
    expect(show(cell).locator(".script h2")).to_have_count(0)


def test_forty_layers_in_stages_and_shards_take_a_few_rows(show):
    page = show(pipelined(4, 2))
    rows, none = holders(page), ["", ""]
    assert len(rows) == 22
    assert rows[:2] == [
        ["Stages 0, 3"],
        ["embedding.weight", "Shard(0) over tp", "A", "B", *none, *none, "A", "B"],
    ]
    fused = "3 fused parts, each Shard(0) assumed"
    assert rows[7:10] == [
        ["Stage 1"],
        ["layers.{10-19}.{attention,mlp}.norm.weight", "whole", *none, "all", "all", *none * 2],
        ["layers.{10-19}.attention.qkv.weight", fused, *none, "A", "B", *none * 2],
    ]
    expect(page.locator(".holders .assumed")).to_have_count(4)
    expect(page.locator(".holders thead .rank").nth(5)).to_have_text("rank 5pp 2tp 1")
    resize(page, 390, 800)
    page.locator(".shard").last.scroll_into_view_if_needed()
    expect(page.locator(".holders thead .rank").last).to_be_in_viewport(ratio=1)
    assert fits(page)


def test_stages_that_take_turns_and_holders_of_which_little_is_known(show):
    cell = pipelined(2, 1, turns=2)
    assert [row[2:] for row in holders(show(cell))[3::2]] == [["all", ""], ["", "all"]] * 2
    cell = pipelined(2, 2)
    for each in cell.account.weights:
        each.stages, each.shards, each.is_assumed = [], [], False
    page = show(cell)
    expect(page.locator(".band")).to_have_text(["All ranks", "Ranks 0, 1", "Ranks 2, 3"])
    assert holders(page)[1][2:] == ["part"] * 4
    expect(page.locator(".assumed")).to_have_count(0)


def test_a_large_world_scrolls_by_itself_and_says_so(show):
    page = show(pipelined(2, 32, layers=2))
    expect(page.locator(".holders.wide")).to_have_count(1)
    assert holders(page)[1][2:34] == [*"ABCDEFGHIJKLMNOPQRSTUVWXYZ", *(f"{x}1" for x in "ABCDEF")]
    assert fits(page)


def test_a_scripts_text_stays_text(show):
    page = show(hostile_script())
    for part in ("figcaption >> nth=0", ".message", ".holders code", ".layout", ".verdict code"):
        expect(page.locator(part)).to_have_text(HOSTILE)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
