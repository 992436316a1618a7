"""Fixtures that open a report in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import require_or_skip

OFFLINE_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-first-run", "--disable-quic"),
]
EPISODE_ROWS = "#episodes tbody tr"


@pytest.fixture(scope="module")
def browser():
    require_or_skip(shutil.which("chromium"), "needs `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )


@pytest.fixture
def open_report(browser, cli, tmp_path):
    """Opens a report. The test fails on a page error or a network request."""
    page, errors = browser.new_page(), []
    url = (tmp_path / "report/index.html").as_uri()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda r: r.url.startswith((url, "blob:")) or errors.append(r.url))

    def open_page(*runs):
        cli.json("report", *runs, "--out", tmp_path / "report")
        page.goto(url)
        page.locator("#episode h2").wait_for()
        return page

    yield open_page
    page.close()
    assert not errors
