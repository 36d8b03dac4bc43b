"""index.html in real headless Chromium. Every test fails on a console error or a request."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from sample_results import HOSTILE, cell, comparison, everything, hostile, mismatch, run_info

from parcheck.results import Results

TIMES = "\N{MULTIPLICATION SIGN}"
SHOWN = "#matrix .cell:visible"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, stored):
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    trouble = []

    def open_page(results=None, address=None):
        address = address or (stored(results or everything()) / "index.html").as_uri()
        file = address.partition("#")[0]
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(file) or trouble.append(sent.url))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert trouble == []


def open_cell(page, name):
    page.locator("#matrix tr", has_text=name).locator(".cell").first.click()
    expect(page.locator("#details h2")).to_contain_text(name)
    return page.locator("#details")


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
    page.click("[data-cause=deadlock]")
    expect(page.locator("#matrix tbody th:visible")).to_have_text(["test_tp.py", "test_pipe"])
    page.fill("#search", "nothing like it")
    expect(page.locator("#matches")).to_have_text("0 of 16 tests match")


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
    expect(details.locator("line.edge").first).to_have_attribute("y1", "75")
    expect(details.get_by_label("Error per rank")).to_contain_text(f"rank 1: 53{TIMES}")
    numbers = details.locator("tr.pass .number")
    expect(numbers).to_have_text(
        ["1.0e-7", "1.0e-7", "4.0e-7", "25%", "2.0e-6", "1.0e-6", "3.0e-6"]
    )


def test_a_hang_opens_with_the_ranks_side_by_side(visit):
    details = open_cell(visit(), "test_pipe")
    expect(details.locator(".calls th")).to_have_text(["rank 0waiting", "rank 1finished"])
    expect(details.locator(".calls tr").last.locator("td")).to_have_text(["recv a.py:7", ""])
    expect(details.get_by_text("File a.py, line 7, in step")).to_be_visible()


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


def test_the_same_test_from_two_machines_has_two_links(visit):
    cells = [cell(), mismatch("test_mlp", device="cuda", run=1)]
    page = visit(Results([run_info(), run_info(machine="H100")], cells))
    page.click(".cell.fail")
    expect(visit(address=page.url).locator("#details header")).to_contain_text("run 2")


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
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    details = open_cell(page, "test_norm")
    assert details.evaluate("panel => panel.scrollWidth <= panel.clientWidth")


def test_a_pass_with_its_own_tolerance_is_pointed_out(visit):
    loose = cell("test_loose", comparisons=[comparison(tolerance="8x the noise")])
    page = visit(Results([run_info()], [cell(), loose]))
    expect(page.locator("#doubts .name")).to_have_text(["test_loose"])


def test_a_run_without_tests_says_so(visit):
    expect(visit(Results([run_info()])).locator("h1")).to_contain_text("Nothing ran")
