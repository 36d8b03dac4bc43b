"""Every figure on a page is a measured one, and every label is whole and can be searched for."""

import math

import pytest
from browsing import SHOWN, TIMES, fits, open_cell, resize
from playwright.sync_api import expect
from sample_results import audited, cell, comparison, doubtful, hang, merged, mismatch, run_info

from parcheck.results import (
    Comparison,
    Evidence,
    Exploration,
    HeatMap,
    Results,
    TriedVariation,
)


def results(*cells, **run):
    return Results([run_info(**run)], list(cells))


def height(element):
    return float(element.get_attribute("y1") or element.get_attribute("y"))


def test_an_infinite_error_lies_above_the_scale(visit):
    cells = [mismatch(), mismatch(world=4)]
    wrong = cells[0].comparisons[1]
    wrong.used, wrong.evidence.by_rank = math.inf, [10.0, math.inf]
    details = open_cell(visit(results(*cells)), "test_norm")
    ranks, trend = details.get_by_label("error per rank"), details.get_by_label("world size")
    beyond, ten = height(ranks.locator("line.beyond")), height(ranks.locator("line.grid").first)
    assert height(ranks.locator("rect.infinite")) == beyond < ten == height(ranks.locator(".over"))
    expect(ranks.locator("rect")).to_have_text([f"rank 0: 10{TIMES}", "rank 1: inf"])
    first_point = trend.locator("polyline").get_attribute("points").split()[0]
    assert float(first_point.split(",")[1]) == height(trend.locator("line.beyond"))


def test_a_real_nan_shows_no_made_up_figure(visit, real_run):
    page = visit(address=(real_run.out / "index.html").as_uri())
    page.locator("#matrix tr", has_text="test_double[nan]").locator(".cell").click()
    bars = page.get_by_label("error per rank").locator("rect")
    expect(bars).to_have_text(["rank 0: inf", "rank 1: inf"])


def test_a_map_agrees_with_the_text_and_says_what_its_tiles_and_a_higher_bar_are(visit):
    failed = mismatch()
    wrong = failed.comparisons[1]
    wrong.used, wrong.statistic, wrong.shape = 90.6, "element", [8, 3, 3, 3]
    tiles = [[0.1] * 3] * 7 + [[0.1, 90.6, 4.0]]
    wrong.evidence.heat_map = HeatMap(tiles, "dim 0 (8)", "dim 3 (3)", shape=[8, 3])
    wrong.evidence.by_rank = [0.2, 110.0]
    details = open_cell(visit(results(failed)), "test_norm")
    for words in (
        f"90.6{TIMES} the limit for the worst element",
        f"up to 90.6{TIMES}",
        f"[7, :, :, 1]: 90.6{TIMES}",
        "A tile is the worst of 9 elements, over all of dim 1 and dim 2.",
        f"one rank's elements alone, so it can exceed the 90.6{TIMES}",
    ):
        expect(details).to_contain_text(words)
    expect(open_cell(visit(), "test_norm")).not_to_contain_text("can exceed the")


def test_what_has_no_limit_or_no_distance_shows_none(visit):
    same = Evidence("ranks 0 and 1 hold the same values")
    twins = Comparison("tensor", "distinct", "fail", used=math.inf, evidence=same)
    twins.cause = "identical-shards"
    exact = {"limit": 0.0, "noise": 0.0, "dtype": "int64", "statistic": "element"}
    differing = Evidence(by_rank=[0, math.inf], heat_map=HeatMap([[0, math.inf]], "", "dim 0 (2)"))
    integers = [
        comparison("output", math.inf, error=1.0, shape=[2], evidence=differing, **exact),
        comparison("output 1", 0.0, **exact),
    ]
    page = visit(
        results(
            cell("test_twins", "fail", cause=twins.cause, comparisons=[twins]),
            cell("test_integers", "fail", comparisons=integers),
        )
    )
    expect(page.locator(SHOWN).first).to_have_text("✕fail")
    details = open_cell(page, "test_twins")
    expect(details.locator("dt")).to_have_text(["Cause"])
    expect(details.locator("tr.fail td")).to_have_text(
        ["✕ fail", "tensor", "judged without figures"]
    )
    details = open_cell(page, "test_integers")
    expect(details.locator(".heat-map rect")).to_have_text(["equal", "differs"])
    expect(details.locator("tr.pass")).to_contain_text("equal in every element")


def test_an_explored_cell_leads_with_its_finding_and_lists_its_variations(visit):
    finding = "It passes as written, but fails when a length of 48 is 3."
    tried = [
        TriedVariation("world=3", "world 3", "did not fit the test"),
        TriedVariation("48=3", "lengths of 48 cut to 3", "went wrong without raising", True),
    ]
    failed = mismatch(exploration=Exploration(finding, "48=3", tried), message=f"{finding}\n...")
    failed.explored = ["1 did not fit the test, 1 went wrong without raising"]
    page = visit(results(failed))
    expect(page.locator("#failures .note")).to_contain_text("48 is 3: each rank holds a partial")
    expect(page.locator("#explored")).to_contain_text(failed.explored[0])
    details = open_cell(page, "test_norm")
    expect(details.locator("> p").first).to_have_text(finding)
    expect(details.locator("> p").nth(1)).to_contain_text("case: lengths of 48 cut to 3.")
    expect(details.locator(".variations td:last-child")).to_have_text([t.outcome for t in tried])
    expect(details.locator(".variations .fail")).to_contain_text("--only 48=3")


@pytest.mark.parametrize(
    "shown",
    [merged(), results(mismatch(world=4, mesh="dp=2,ep=2"), mismatch(world=4, mesh="dp=4,ep=1"))],
)
def test_a_label_copied_from_the_page_finds_its_cell(visit, shown):
    page = visit(shown)
    chips = page.locator(".chip").evaluate_all(
        "chips => chips.map(chip => [chip.innerText, chip.closest('a').getAttribute('href')])"
    )
    assert len(chips) == len(shown.cells)
    for words, link in chips:
        page.fill("#search", words)
        expect(page.locator(SHOWN)).to_have_count(1)
        expect(page.locator(SHOWN)).to_have_attribute("href", link)


def test_a_phone_shows_the_rank_that_waits_and_says_which_table_scrolls(visit):
    stuck = hang()
    for rank in stuck.ranks:
        rank.collectives[0] = 'all_reduce(float32[4, 24], SUM) on group "world" at a.py:3'
    page = visit(results(stuck, mismatch()))
    resize(page, 390, 800)
    details = open_cell(page, "test_pipe")
    for words in ("waits for rank 1", "never called"):
        expect(details.get_by_text(words, exact=True)).to_be_in_viewport(ratio=1)
    expect(details.locator(".absent")).to_have_attribute("data-ranks", "rank 1")
    assert fits(page)
    page.keyboard.press("Escape")
    table = open_cell(page, "test_norm").locator(".sheet.wide")
    assert "Scroll sideways" in table.evaluate("box => getComputedStyle(box, '::before').content")
    resize(page, 1600, 800)
    expect(table).to_have_count(0)


@pytest.mark.parametrize("width", [1280, 390])
def test_the_closest_tests_are_named_in_full_apart_from_the_trends(visit, width):
    tensor = comparison(f"gradient of {'model.layers.31.' * 4}weight", 0.9, statistic="element")
    long = cell(f"test_{'very_long_' * 12}name", world=6, mesh="dp=2,cp=3", comparisons=[tensor])
    page = visit(results(long, cell(), cell(world=4)))
    resize(page, width, 800)
    is_cut = "parts => parts.some(part => part.scrollWidth > part.clientWidth)"
    assert fits(page) and not page.locator(".closest a > *").evaluate_all(is_cut)
    expect(page.locator(".closest svg")).to_have_count(0)
    trends = page.locator("section:has(#trends)")
    expect(trends).to_contain_text("only the tests that passed at each of its points")
    expect(trends).to_contain_text("fp32 (1 test)")


def test_a_weak_pass_is_not_headed_as_a_plain_one(visit):
    page = visit(results(cell(), doubtful()))
    expect(page.locator("header.doubtful h1")).to_have_text("!Passed, with weak checks")
    expect(page.locator(SHOWN)).to_have_text(["✓25%", "!weak"])
    details = open_cell(page, "test_state")
    expect(details.locator("h3").first).to_have_text("Why this pass is weak")
    expect(details.locator(".explanation")).to_contain_text("it cannot be paired")


def test_an_audit_fails_for_a_fault_that_survived_and_lists_it_first(visit):
    page = visit(results(audited()))
    expect(page.locator("header.bad h1")).to_contain_text("Audit failed")
    expect(page.locator("#audit h2")).to_contain_text("Injected 3 of 12 possible faults")
    outcomes = open_cell(page, "test_loose").locator(".sheet").first.locator("td:first-child")
    expect(outcomes).to_have_text(["✕ survived", "caught", "harmless"])


@pytest.mark.parametrize(
    ("state", "cells", "title", "caveat"),
    [
        ("interrupted", [cell()], "Incomplete", "The run was interrupted"),
        ("interrupted", [cell(), mismatch()], "Failed", "only the tests that finished are here"),
        ("running", [], "Incomplete", "run parcheck report on this folder"),
    ],
)
def test_a_run_that_did_not_finish_is_never_a_pass(visit, state, cells, title, caveat):
    page = visit(results(*cells, state=state))
    expect(page.locator("h1")).to_contain_text(title)
    expect(page.locator(".caveat:visible")).to_contain_text(caveat)
    expect(page.locator(SHOWN)).to_have_count(len(cells))
