"""index.html in real headless Chromium."""

from dataclasses import replace

import pytest
from browsing import SHOWN, TIMES, open_cell, resize
from playwright.sync_api import expect
from sample_results import (
    DTYPES,
    HOSTILE,
    cell,
    comparison,
    doubtful,
    hang,
    hostile,
    merged,
    mismatch,
    run_info,
)

from parcheck.results import CallPairing, RankState, Results


def test_the_top_has_the_verdict_the_causes_and_the_machine(visit):
    page = visit()
    expect(page.locator("h1")).to_contain_text("Failed")
    expect(page.locator("#failures .cause")).to_have_text(
        ["missing-reduction", "deadlock", "exception"]
    )
    for fact in ("2 cores", "torch 2.13.0", "0123abc"):
        expect(page.locator("header")).to_contain_text(fact)
    expect(page.locator("#audit")).to_contain_text("send zeroed, in backward at ring.py:88")
    expect(page.locator("#doubts")).to_contain_text("the bias is all zeros")
    expect(page.locator("#trends svg")).to_have_count(2)


def test_filters_and_search(visit):
    page = visit()
    expect(page.locator(SHOWN)).to_have_count(16)
    page.click("[data-status=fail]")
    expect(page.locator(SHOWN)).to_have_text([f"✕53{TIMES}", "✕fail"])
    page.click("[data-status=fail]")
    page.fill("#search", "MLP bf16 world 4")
    expect(page.locator(SHOWN)).to_have_text(["✓40%"])
    page.click("button[value=deadlock]")
    expect(page.locator("#matrix tbody th:visible")).to_have_text(["test_tp.py", "test_pipe"])
    page.fill("#search", "nothing like it")
    expect(page.locator("#found")).to_have_text("0 of 16 tests match")


def test_a_mismatch_opens_with_its_evidence(visit):
    details = open_cell(visit(), "test_norm")
    for expected in (
        "each rank holds a partial sum",
        "blocks.0.norm",
        "[3, 1] on rank 1 is 0.0113, expected 0.0431",
        "pytest 'test_tp.py::test_norm[world2-float32]'",
        "load_file('reports/dumps/norm.safetensors')",
        "tolerance override: 8x the noise",
    ):
        expect(details).to_contain_text(expected)
    expect(details.locator(".heat-map rect.within")).to_have_count(6)
    expect(details.locator(".heat-map rect.over")).to_have_count(4)
    expect(details.locator(".heat-map rect[fill*=hatch]")).to_have_count(2)
    expect(details.locator("line.edge").first).to_have_attribute("y1", "81")
    expect(details.locator(".ticks text")).to_have_text(["0", "2", "4", "0", "1", "3"])
    expect(details.locator(".shards text")).to_contain_text(["rank 0", "rank 1"])
    expect(details.locator(".heat-map rect").nth(10)).to_have_text(f"[3, 1]: 53{TIMES}")
    expect(details.get_by_label("error per rank")).to_contain_text(f"rank 1: 53{TIMES}")
    numbers = details.locator("tr.pass .number")
    expect(numbers).to_have_text(
        ["1.0e-7", "1.0e-7", "4.0e-7", "25%", "2.0e-6", "1.0e-6", "3.0e-6"]
    )


def calls(details):
    return details.locator(".calls tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )


def test_a_hang_opens_with_the_ranks_side_by_side(visit):
    crossed, unnumbered = hang(), hang()
    crossed.test = crossed.nodeid = "test_tp.py::test_crossed"
    first, second = CallPairing("dp", 4, absent=[1]), CallPairing("tp", 9, absent=[0])
    crossed.ranks = [
        RankState(0, "waiting", "", ["tp 8", "dp 4"], [CallPairing("tp", 8), first]),
        RankState(1, "waiting", "", ["tp 8", "any", "tp 9"], [CallPairing("tp", 8), None, second]),
    ]
    unnumbered.test = unnumbered.nodeid = "test_tp.py::test_format_1"
    for rank in unnumbered.ranks:
        rank.pairings = []
    page = visit(Results([run_info()], [hang(), crossed, unnumbered]))
    details = open_cell(page, "test_pipe")
    expect(details.locator(".calls th")).to_have_text(["call", "rank 0waiting", "rank 1finished"])
    assert calls(details)[-1] == ["#1", "recv a.py:7\nwaits for rank 1", "never called"]
    expect(details.get_by_text("File a.py, line 7, in step")).to_be_visible()
    assert calls(open_cell(page, "test_crossed")) == [
        ["#8", "tp 8", "tp 8"],
        ["#4", "dp 4\nwaits for rank 1", "never called"],
        ["", "", "any"],
        ["#9", "never called", "tp 9\nwaits for rank 0"],
    ]
    assert len(calls(open_cell(page, "test_format_1"))) == 1  # no rows that would suggest pairs


def test_a_real_deadlock_is_aligned_by_number_and_a_caught_mismatch_hides_nothing(visit, real_run):
    page = visit(address=(real_run.out / "index.html").as_uri())
    *_, finished, last = calls(open_cell(page, "test_skipped_call"))
    assert finished[0] == "#20" and finished[1] == finished[2] and "waits" not in finished[1]
    assert (last[0], last[2]) == ("#21", "never called") and last[1].endswith("waits for rank 1")

    page.fill("#search", "test_caught")
    expect(page.locator(SHOWN)).to_have_text(["✓pass", "✕fail", "✕inf"])
    for ending, first, visible in [
        ("passes", "Rerun", []),
        ("raises", "Message", []),
        ("mismatch", "Mismatch: output", ["non-finite"]),
    ]:
        page.locator("#matrix tr", has_text=f"[{ending}]").locator(".cell").click()
        details = page.locator("#details")
        expect(details.locator("h3").first).to_have_text(first)
        expect(details.locator("dt:text-is('Cause') + dd:visible")).to_have_text(visible)
        expect(details.locator("tr.expected").first).to_contain_text("~ expected")


def test_filters_are_exact_and_kept_in_the_link(visit):
    cells = [
        cell("test_ring[zigzag-causal]", world=world, dtype=dtype)
        for world in (1, 16)
        for dtype in DTYPES
    ]
    page = visit(
        Results([run_info()], [*cells, cell("test_precision"), mismatch(cause="precision")])
    )
    for words, count in [
        (page.locator("#matrix tbody th", has_text="zigzag").inner_text(), 6),
        ("`test_tp.py::test_ring[zigzag-causal]`", 6),
        (f"'{cells[1].nodeid}'", 1),
        ("float16", 2),
        ("World 1", 3),
        ("w16 bf16", 1),
    ]:
        page.fill("#search", words)
        expect(page.locator(SHOWN)).to_have_count(count)
    page.click("button[value=precision]")
    expect(page.locator(SHOWN)).to_have_text([f"✕53{TIMES}"])
    expect(page.locator(SHOWN)).to_be_focused()
    page.click("#clear")
    page.select_option("[name=dtype]", "float16")
    page.select_option("[name=world]", "1")
    page.click("[data-status=pass]")
    page.fill("#search", "ring")
    page.click(SHOWN)
    page.reload()
    expect(page.locator("#details h2")).to_have_text(cells[1].nodeid)
    page.keyboard.press("Escape")
    assert page.url.endswith("#?search=ring&status=pass&dtype=float16&world=1")
    expect(page.locator(SHOWN)).to_have_count(1)
    expect(page.locator("#matrix thead th:visible")).to_have_text(["Test", "world 1", "fp16"])
    page.goto(page.url.partition("#")[0] + "#?dtype=float64")
    expect(page.locator("#found")).to_have_text("0 of 8 tests match")


def test_a_merged_report_names_each_rows_run_and_the_run_that_failed(visit):
    page = visit(merged())
    expect(page.locator("#runs b")).to_have_text(["✓ Passed", "✓ Passed", "✕ Failed"])
    expect(page.locator("#matrix em")).to_have_text(["cpu, runs 1, 2", "cuda, run 3", "cpu, run 2"])
    expect(page.locator(".cell small")).to_have_text(["run 1", "run 2"])
    expect(page.locator("#failures .chip")).to_have_text("w2 fp32 cuda run 3")
    page.select_option("[name=run]", "2")
    expect(page.locator(SHOWN)).to_have_count(2)
    page.click("#failures .chip")
    page.reload()
    expect(page.locator("#details header")).to_contain_text("run 3")
    expect(page.locator("#details")).to_contain_text("Look at model.py:12")


def test_a_share_names_its_statistic_and_a_weak_pass_its_reasons(visit):
    failed = mismatch()
    failed.comparisons[1].statistic = "column"
    page = visit(Results([run_info()], [doubtful(), failed]))
    expect(page.locator(".closest")).to_contain_text("buffer running_mean, worst row")
    expect(page.locator("#doubts")).to_contain_text("input 0 afterwards: it cannot be paired")
    details = open_cell(page, "test_state")
    expect(details.locator("tr", has_text="running_mean")).to_contain_text("75%worst row")
    expect(details.locator("tr.unjudged")).to_contain_text("the step was skippednot judged")
    expect(details.locator("tr.weak")).to_contain_text("truth: float32")
    expect(details).to_contain_text("initial value of weight")
    expect(details).not_to_contain_text("weight weight")
    expect(open_cell(page, "test_norm")).to_contain_text(
        f"53{TIMES} the limit for the worst column"
    )


def test_a_trend_joins_the_same_tests_and_a_dtype_keeps_its_marker(visit):
    cells = [cell(world=world, dtype=dtype) for world in (2, 4) for dtype in DTYPES]
    cells += [cell("test_half", world=world, dtype="bfloat16") for world in (2, 4)]
    cells += [cell("test_once", world=4, comparisons=[comparison(used=0.9)])]
    page = visit(Results([run_info()], cells))
    overall = page.locator("#trends .series")
    expect(overall.first).to_contain_text("fp32, world 4: 25%")
    expect(overall.last).to_contain_text("bf16 (2 tests)")
    look = "line => line.classList + line.querySelector('path').getAttribute('d').split('m')[1]"
    alone = open_cell(page, "test_half").locator(".series")
    assert alone.evaluate(look) == overall.last.evaluate(look) != overall.first.evaluate(look)


@pytest.mark.parametrize(("width", "opened"), [(1400, True), (900, False), (360, False)])
def test_the_matrix_keeps_its_headers_and_names_in_sight(visit, width, opened):
    cells = [
        cell(f"test_{row}", world=world, dtype=dtype)
        for row in range(60)
        for world in (1, 2, 4, 8)
        for dtype in DTYPES
    ]
    page = visit(Results([run_info()], cells))
    resize(page, width, 600)
    row = page.locator("#matrix tr", has_text="test_40")
    last = row.locator(".cell").last
    last.click() if opened else last.focus()
    page.locator(".scroller").evaluate("box => scrollBy(0, box.getBoundingClientRect().top + 90)")
    for part in (last, row.locator("th"), page.locator("#matrix thead th").last):
        expect(part).to_be_in_viewport(ratio=0.9)


def test_a_link_to_a_missing_cell_says_so(visit):
    page = visit()
    page.goto(f"{page.url}#test_tp.py::test_mlp[world64-float32]")
    expect(page.get_by_role("alert")).to_contain_text(
        "world64-float32], which is not in this report"
    )
    page.click("#notice button")
    expect(page.locator(SHOWN)).to_have_count(6)
    expect(page.locator("#notice")).to_be_hidden()


def test_showing_more_tensors_moves_the_focus_to_them(visit):
    failed = mismatch()
    failed.comparisons.append(replace(failed.comparisons[1], name="gradient of bias"))
    details = open_cell(visit(Results([run_info()], [failed])), "test_norm")
    details.get_by_text("Show 1 more tensor").click()
    expect(details.get_by_text("Mismatch: gradient of bias")).to_be_focused()


def test_training_is_plotted_against_step_and_world(visit):
    details = open_cell(visit(), "test_training")
    expect(details.get_by_label("training step")).to_contain_text("update, step 3: 30%")
    expect(details.get_by_label("world size")).to_contain_text("fp32, world 4: 30%")


def test_every_cell_opens_and_spells_its_numbers(visit):
    page = visit()
    for link in page.locator(SHOWN).all():
        link.evaluate("link => link.click()")
        expect(link).to_have_attribute("aria-current", "true")
        text = page.locator("#details").inner_text()
        assert not {"undefined", "null", "false", "NaN"} & set(text.split())


def test_a_link_leads_to_its_cell_and_back_leads_away(visit):
    page = visit()
    page.fill("#search", "mlp")
    page.click("#failures a:has-text('test_norm')")
    expect(page.locator("[aria-current]")).to_be_visible()
    shared = visit(address=page.url)
    expect(shared.locator("#details h2")).to_have_text("test_tp.py::test_norm[world2-float32]")
    page.go_back()
    expect(page.locator("#details")).to_be_hidden()


def test_the_keyboard_is_enough(visit):
    page = visit()
    page.keyboard.press("/")
    page.keyboard.type("test_mlp")
    for key in ("Enter", "ArrowRight", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#details h2")).to_have_text("test_tp.py::test_mlp[world2-bfloat16]")
    expect(page.locator("#details")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(SHOWN).nth(2)).to_be_focused()
    page.fill("#search", "")
    page.locator("tr:has-text('test_mlp') .cell").first.press("ArrowDown")
    expect(page.locator(".cell.fail").first).to_be_focused()


def test_users_text_stays_text(visit):
    page = visit(hostile())
    page.click(".cell")
    expect(page.locator("#details .copyable pre").last).to_have_text(HOSTILE)
    expect(page.locator("#failures .cause")).to_have_text(HOSTILE)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    expect(visit(address=page.url).locator("#details h2")).to_contain_text(HOSTILE)


def test_rows_beyond_the_first_are_found_linked_and_shown(visit):
    page = visit(Results([run_info()], [cell(f"test_n[case{index}]") for index in range(450)]))
    expect(page.locator(SHOWN)).to_have_count(400)
    linked = visit(address=page.url + page.locator(".cell").last.get_attribute("href"))
    expect(linked.locator("[aria-current]")).to_be_in_viewport()
    page.fill("#search", "case449")
    expect(page.locator(SHOWN)).to_have_count(1)
    page.fill("#search", "")
    page.click("#more")
    expect(page.locator(SHOWN)).to_have_count(450)
    expect(page.locator(SHOWN).nth(400)).to_be_focused()


def test_light_and_dark_follow_the_system_and_the_button(visit):
    page = visit()
    body = page.locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(20, 23, 28)")
    page.click("#theme")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_phone_does_not_scroll_sideways(visit):
    page = visit()
    resize(page, 360, 700)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator(".scroll-hint")).to_be_visible()
    details = open_cell(page, "test_norm")
    assert details.evaluate("panel => panel.scrollWidth <= panel.clientWidth")


def test_a_pass_with_its_own_tolerance_is_pointed_out(visit):
    loose = cell("test_loose", comparisons=[comparison(tolerance="8x the noise")])
    page = visit(Results([run_info()], [cell(), loose]))
    expect(page.locator("#doubts .name")).to_have_text(["test_loose"])


def test_a_run_without_tests_says_so(visit):
    expect(visit(Results([run_info()])).locator("h1")).to_contain_text("Nothing ran")
