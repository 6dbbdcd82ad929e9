"""Opens reports in Chromium. Set PRETRAX_SCREENSHOTS to a folder to keep pictures of them."""

import os
import shutil
from pathlib import Path

import pytest
from made_up_runs import HOSTILE, made_up_arms
from playwright.sync_api import sync_playwright

import pretrax


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "Install Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.mark.parametrize(("arms", "seeds"), [(2, 1), (50, 4)])
def test_the_report_works_offline_wide_and_narrow(browser, tmp_path, arms, seeds):
    skills = {f"arm{n}": 0.55 + 0.3 * n / arms for n in range(1, arms)} | {HOSTILE: 0.95}
    made_up_arms(tmp_path, skills, seeds)
    pretrax.compare(tmp_path, out=(report := tmp_path / "report.html"))
    for width in (1280, 360):
        page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
        page.on("request", lambda request, events=events: events.append(request.url))
        for kind in ("console", "dialog", "pageerror"):
            page.on(kind, lambda event, events=events: events.append(event))
        page.goto(report.as_uri())
        assert events == [report.as_uri()]
        answer = page.locator("dd").first
        assert HOSTILE in answer.inner_text() and answer.bounding_box()["y"] < 400
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
        assert page.locator("table").first.locator("tbody tr").count() == arms + 2
        if folder := os.environ.get("PRETRAX_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{arms * seeds}-{width}.png"), full_page=True)
