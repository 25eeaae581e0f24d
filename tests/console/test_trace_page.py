"""A tenant looks for its lost messages, in Chromium."""

import json

import pusher
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from tests.console.pages import follow, press
from tests.console.support import PASSWORD, client_of, ok
from tests.support.browser import browser, page  # noqa: F401
from tests.support.server import ADMIN_TOKEN, Server
from tests.support.waiting import PATIENCE, wait_until

# ruff: noqa: F811

pytestmark = pytest.mark.slow

MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def server():
    with Server() as server, client_of(server.console_address, ADMIN_TOKEN) as operator:
        ok(operator.post("accounts", json={"name": "acme", "password": PASSWORD}))
        yield server


@pytest.fixture
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client


@pytest.fixture
def app(page, server, operator):
    """Its tenant is signed in, and on its page."""
    app = ok(operator.post("apps", json={"account": "acme"}))
    page.goto(f"http://{server.console_address}/#/apps/{app['id']}")
    page.get_by_label("Account").fill("acme")
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    wait_until(lambda: "error" not in server.ask_worker("slowest", app=app["id"]))
    return app


def back_end(server, app):
    return pusher.Pusher(app["id"], app["key"], app["secret"], ssl=False, host="127.0.0.1", port=server.port)


def join(client, signer, channel, user):
    socket_id = json.loads(json.loads(client.recv(PATIENCE))["data"])["socket_id"]
    signed = signer.authenticate(channel, socket_id, {"user_id": user})
    client.send(json.dumps({"event": "pusher:subscribe", "data": {"channel": channel, **signed}}))
    client.recv(PATIENCE)
    return socket_id


def search(page, **terms):
    for label in ("Channel", "User id", "Socket id"):
        page.get_by_label(label, exact=True).fill(terms.get(label.split()[0].lower(), ""))
    press(page, "Search")


def test_a_wrong_secret_a_wrong_name_and_a_close_are_found(page, server, operator, app):
    right, wrong = back_end(server, app), back_end(server, app | {"secret": "wrong"})
    rows = page.locator("tbody tr")
    follow(page, "Trace")
    expect(page.get_by_text("Nothing has happened lately")).to_be_visible()
    with connect(f"ws://{server.address}/app/{app['key']}", proxy=None) as client:
        socket_id = join(client, right, "presence-orders", "a&b/c")
        with pytest.raises(pusher.errors.PusherBadAuth):
            wrong.trigger("presence-orders", "shipped", "")
        right.trigger("orders", "shipped", "")
        right.trigger("presence-orders", MARKUP, "confidential")
        right.trigger("news", "other", "")
        search(page, channel="ORDERS ")
        expect(rows).to_contain_text([f"To 1 socket{MARKUP}", "To nobodyshipped", "bad_signature"])
        expect(rows).to_have_count(3)
        expect(page.get_by_role("main")).not_to_contain_text("confidential")
        expect(rows.nth(1)).to_contain_text("Did you mean presence-orders?")
        follow(page, "presence-orders")
        expect(rows).to_have_count(2)
        expect(page.get_by_label("Channel", exact=True)).to_have_value("presence-orders")
    wait_until(lambda: ok(operator.get(f"apps/{app['id']}/trace?kind=close"))["entries"])

    search(page, socket=socket_id)
    expect(rows).to_contain_text(["1000 while on presence-orders"])
    follow(page, "a&b/c")
    page.set_viewport_size({"width": 360, "height": 740})
    page.reload()
    expect(page.get_by_label("User id")).to_have_value("a&b/c")
    expect(rows).to_contain_text([socket_id])
    assert page.locator(".table").evaluate("table => table.scrollWidth <= table.clientWidth")
    search(page, user="bob")
    expect(page.get_by_text("Nothing matches.")).to_be_visible()


def test_data_is_kept_on_request_and_a_flood_is_sampled_and_hides_no_refusal(page, server, operator, app):
    def trace():
        return ok(operator.get(f"apps/{app['id']}/trace"))

    def keeps_data():
        right.trigger("news", "long", "x" * 3000)
        return "data" in trace()["entries"][0]

    def flooded():
        for _ in range(3):
            right.trigger([f"flood-{number}" for number in range(100)], "flood", "")
        return (found := trace())["skipped"]["events"] and found["total"] > 300

    right, rows = back_end(server, app), page.locator("tbody tr")
    follow(page, "Settings")
    page.get_by_label("Data in the trace").check()
    press(page, "Save")
    wait_until(keeps_data)
    follow(page, "Trace")
    expect(rows.first).to_contain_text("Cut: 1,000 of 3,000 characters")
    expect(page.get_by_text("this is a sample")).to_have_count(0)

    with pytest.raises(pusher.errors.PusherBadAuth):
        back_end(server, app | {"secret": "wrong"}).trigger("news", "lost", "")
    wait_until(flooded)
    press(page, "Search")
    expect(page.get_by_text("this is a sample")).to_contain_text("events left out")
    expect(page.get_by_text("The latest 200 of")).to_be_visible()
    press(page, "Refusals")
    expect(rows).to_contain_text(["bad_signature"])
    expect(rows).to_have_count(1)
