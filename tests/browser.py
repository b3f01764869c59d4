"""Headless Chromium, for the pages that users look at."""

import contextlib
import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")


@contextlib.contextmanager
def open_page(width=1600, height=1000):
    """A page in a new profile. It fails the test if it asks for anything beyond loopback."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        try:
            yield page
        finally:
            browser.close()
    assert [url for url in requested if not url.startswith(("http://127.0.0.1:", "file:", "blob:", "data:"))] == []
