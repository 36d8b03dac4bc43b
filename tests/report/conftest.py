import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from real_run import RealRun
from sample_results import everything

from parcheck.cli import main
from parcheck.report import writer


@pytest.fixture(autouse=True)
def _no_job_summary(monkeypatch):
    """Made-up failures do not belong on the page of the CI job that runs these tests."""
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def stored(tmp_path):
    """Writes results and their reports to a folder, and returns it."""

    def store(results, name="reports"):
        writer.write_results(tmp_path / name, results)
        writer.write_reports(tmp_path / name, results)
        return tmp_path / name

    return store


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in tmp_path, and returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*words):
        code = main([str(word) for word in words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def real_run(tmp_path_factory):
    return RealRun(tmp_path_factory.mktemp("real_run"))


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
    """Opens a page. The test fails on a console error or a request."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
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
