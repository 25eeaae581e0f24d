"""Steps in the dashboard, for Playwright."""

from playwright.sync_api import expect

from keepwire.tools.console.credentials import Credentials
from tests.support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


def sign_in(page, server, route=""):
    page.goto(server.cli("login").stdout.strip())
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.goto(f"http://{server.console_address}/#/{route}")


def open_page(page, registry, base, route, anew=False):
    """Signs in first, with a link as `keepwire login` makes it, but without the cost of a command."""
    if anew or not page.url.startswith(base):
        page.goto(f"{base}/#/link/{Credentials(registry).issue('link', 'tests', None, 600)[1]}")
        page.wait_for_url(f"{base}/#/")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.goto(f"{base}/#/{route}")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def fill_dialog(page, opener, submit, **fields):
    press(page, opener)
    dialog = page.get_by_role("dialog")
    for label, value in fields.items():
        field = dialog.get_by_label(label, exact=True)
        is_select = field.evaluate("field => field.tagName") == "SELECT"
        field.select_option(value) if is_select else field.fill(value)
    press(dialog, submit)
    expect(dialog).to_be_hidden()
