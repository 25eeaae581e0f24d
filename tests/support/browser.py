"""Debian's Chromium under Playwright. Import `browser` and `page` into a conftest or a test module.

Playwright's synchronous API keeps an event loop running, so a module that uses these has no async tests.
"""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.services import require
from tests.support.waiting import PATIENCE

LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium-headless-shell")  # The whole browser spends most of its time on its own UI.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)


@pytest.fixture
def page(browser):
    """An uncaught exception in it, or in another `page.context.new_page()`, fails the test."""
    errors = []
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda event: errors.append(event.error))
        yield context.new_page()
    assert errors == []
