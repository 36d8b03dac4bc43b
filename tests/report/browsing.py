"""What the tests of the page do in a browser."""

from playwright.sync_api import expect

TIMES = "\N{MULTIPLICATION SIGN}"
SHOWN = "#matrix .cell:visible"


def resize(page, width, height):
    """The page learns of a new size with its next frame, before that is drawn."""
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("new Promise(requestAnimationFrame)")


def open_cell(page, name):
    page.locator("#matrix tr", has_text=name).locator(".cell").first.click()
    expect(page.locator("#details h2")).to_contain_text(name)
    return page.locator("#details")


def fits(page):
    """Whether nothing makes the page, or the open cell, scroll sideways."""
    parts = page.locator("html, #details").all()
    return all(part.evaluate("part => part.scrollWidth <= part.clientWidth") for part in parts)
