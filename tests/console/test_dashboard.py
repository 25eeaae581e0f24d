"""The dashboard in Chromium, with the real pusher-js as the tenant's client."""

import os
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pusher
import pytest
from playwright.sync_api import expect

from keepwire.settings.tenancy import ChannelRule
from tests.console.pages import fill_dialog, follow, press, sign_in
from tests.console.support import PASSWORD, client_of, ok
from tests.support.browser import browser, page  # noqa: F401
from tests.support.nginx import MAIN
from tests.support.server import ADMIN_TOKEN, Server
from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.waiting import wait_until

# ruff: noqa: F811

pytestmark = pytest.mark.slow

PUSHER_JS = ROOT / "tests/sdks/node_modules/pusher-js/dist/web/pusher.js"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server():
    with Server({"webhook_networks": ["127.0.0.1"], "hang_timeout": 600}) as server:
        yield server


@pytest.fixture
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client


@pytest.fixture(autouse=True)
def nothing_is_blocked_or_foreign(page):
    hosts, blocked = set(), []
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and blocked.append(message.text)
    )
    yield
    assert len(hosts) == 1
    assert blocked == []


def figure(page, name):
    return page.get_by_role("figure", name=name).locator("strong")


def run_snippet(page, snippet):
    """Pastes the snippet into a page of its own, and returns the list of what it logs."""
    assert 'wsHost: "127.0.0.1"' in snippet
    client, logged = page.context.new_page(), []
    client.on("console", lambda message: logged.extend(arg.json_value() for arg in message.args))
    client.add_script_tag(path=PUSHER_JS)
    client.add_script_tag(content=snippet)
    client.wait_for_function("pusher.channel('my-channel').subscribed")
    page.bring_to_front()
    return client, logged


def test_from_the_first_start_to_a_tenants_event_arriving(page, serve):
    server = serve({"apps": None, "admin_token": None})
    link = wait_until(lambda: re.search(r"http://\S+/#/link/\S+", server.logs))[0]
    page.goto(link)
    expect(page.get_by_role("link", name="My app")).to_be_visible()
    expect(page.get_by_role("region", name="Health")).to_contain_text(re.compile(r"Loop lag[\d.,]+ ms"))
    assert "link" not in page.url

    follow(page, "Plans")
    fill_dialog(page, "New plan", "Create plan", Name="starter", Connections="100")
    follow(page, "Accounts")
    fill_dialog(page, "New account", "Create account", Name="acme", Plan="starter", Password=PASSWORD)
    press(page, "Sign out")
    expect(page.get_by_label("Password")).to_be_visible()
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("was used or has expired")

    page.get_by_label("Account").fill("acme")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No apps yet")).to_be_visible()
    expect(page.get_by_role("region", name="Health")).to_be_hidden()
    expect(page.get_by_role("link", name="Load", exact=True)).to_be_hidden()
    fill_dialog(page, "New app", "Create app", Name="Chat")

    press(page, "Show secret")
    browser_snippet = page.locator("pre").inner_text()
    press(page, "Python")
    expect(page.locator("pre")).to_contain_text('host="127.0.0.1"')
    python_snippet = page.locator("pre").inner_text()
    follow(page, "Debug console")
    expect(page.get_by_text("Listening", exact=True)).to_be_visible()

    client, logged = run_snippet(page, browser_snippet)
    exec(python_snippet, {})
    page.get_by_label("Data").fill(f'"{MARKUP}"')
    press(page, "Send")
    expect(page.get_by_role("row").filter(has_text="my-event")).to_have_count(2)
    wait_until(lambda: client.evaluate("true") and logged == [{"message": "hello"}, MARKUP])
    expect(page.get_by_role("row").filter(has_text="Subscribe")).to_contain_text("my-channel")
    page.get_by_label("Filter").fill("onerror")
    expect(page.locator("tbody tr")).to_contain_text(MARKUP)

    follow(page, "Channels")
    expect(page.get_by_role("row", name="my-channel 1")).to_be_visible()
    follow(page, "Overview")
    expect(figure(page, "Connections")).to_have_text("1")
    usage = page.get_by_role("region", name="Usage of the starter plan")
    expect(usage).to_contain_text("Connections1 of 100")
    expect(usage).to_contain_text("Messages today4")
    with page.expect_download() as download:
        follow(page, "Download CSV")
    assert '"acme"' in download.value.path().read_text()


def test_the_page_and_its_charts_outlast_an_upgrade_and_a_restart(page, serve):
    server = serve({"console_port": free_port()})
    sign_in(page, server, "apps/1/keys")
    client, _ = run_snippet(page, page.locator("pre").inner_text())
    follow(page, "Overview")
    past = page.get_by_role("img", name="Connections over time: peak 1")
    expect(past).to_be_visible()

    server.upgrade()
    expect(page.get_by_role("region", name="Health")).to_contain_text("1 kept")
    client.close()
    server.stop()
    expect(page.get_by_text("Reconnecting…")).to_be_visible()
    expect(page.get_by_text("No figures right now")).to_be_visible()
    expect(figure(page, "Connections")).to_have_text("\N{EN DASH}")

    server.start()
    expect(figure(page, "Connections")).to_have_text("0")
    expect(page.get_by_text("Live", exact=True)).to_be_visible()
    page.reload()
    expect(past).to_be_visible()


def test_a_worker_that_hangs_leaves_a_gap_and_the_page_says_so(page, server, operator):
    def latest():
        return ok(operator.get("charts"))["connections"][-2:]

    sign_in(page, server)
    wait_until(lambda: latest()[-1] == 0)
    worker = server.worker_pid
    os.kill(worker, signal.SIGSTOP)
    try:
        expect(page.get_by_text("No figures right now: worker-0 does not answer")).to_be_visible()
        expect(figure(page, "Connections")).to_have_text("\N{EN DASH}")
        wait_until(lambda: latest()[-1] is None)
    finally:
        os.kill(worker, signal.SIGCONT)
    expect(figure(page, "Connections")).to_have_text("0")


def test_settings_are_saved_and_a_wrong_one_is_explained(page, server, operator):
    app = ok(operator.post("apps", json={"name": "Settings"}))
    sign_in(page, server, f"apps/{app['id']}/settings")
    limits, behaviour = (page.get_by_role("region", name=name) for name in ("Limits", "Behaviour"))
    expect(limits.get_by_label("Event size")).to_have_value("100KB")
    limits.get_by_label("Publish rate").fill("fast")
    press(limits, "Save")
    expect(limits.get_by_role("alert")).to_contain_text("expected a rate such as")
    limits.get_by_label("Publish rate").fill("5/s")
    press(limits, "Save")
    expect(limits.get_by_text("Saved")).to_be_visible()

    behaviour.get_by_label("Client events").uncheck()
    press(behaviour, "Add rule")
    behaviour.get_by_label("Channels", exact=True).fill("chat-*")
    behaviour.get_by_label("Events of history").fill("50")
    press(behaviour, "Save")
    expect(behaviour.get_by_text("Saved")).to_be_visible()
    rule = ChannelRule(match="chat-*", history=50).model_dump()
    changed = {"publish_rate": "5/s", "client_events": False, "channels": [rule]}
    assert ok(operator.get(f"apps/{app['id']}")) == app | changed


def test_a_failed_webhook_is_shown_and_retried_and_a_busy_app_is_sampled(page, server, operator):
    class Receiver(BaseHTTPRequestHandler):
        status = 500

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(self.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        app = ok(operator.post("apps", json={"name": "Hooks"}))
        sign_in(page, server, f"apps/{app['id']}/webhooks")
        press(page, "Add webhook")
        page.get_by_label("URL").fill(f"http://127.0.0.1:{receiver.server_port}/hook")
        press(page, "Save")
        expect(page.get_by_text("Saved")).to_be_visible()
        follow(page, "Keys")
        run_snippet(page, page.locator("pre").inner_text())
        follow(page, "Webhooks")
        row = page.get_by_role("row").filter(has_text="channel_occupied")
        expect(row).to_contain_text("500")
        with page.expect_response("**/retry") as retry:
            press(row, "Retry")
        assert retry.value.status in (204, 409)  # The worker's own next attempt may be in flight.
        Receiver.status = 200
        expect(row).to_contain_text("Delivered")
        receiver.shutdown()

    follow(page, "Debug console")
    expect(page.get_by_text("Listening", exact=True)).to_be_visible()
    back_end = pusher.Pusher(
        app["id"], app["key"], app["secret"], ssl=False, host="127.0.0.1", port=server.port
    )
    for _ in range(5):
        back_end.trigger([f"channel-{n}" for n in range(100)], "e", "x")
    expect(page.get_by_text("The app is busy, so this is a sample")).to_be_visible()


def test_the_load_page_names_who_holds_memory_and_leads_to_them(page, server, operator):
    ok(operator.post("accounts", json={"name": (name := f"load/{MARKUP}")}))
    app = ok(operator.post("apps", json={"account": name}))
    sign_in(page, server, f"apps/{app['id']}/keys")
    run_snippet(page, page.locator("pre").inner_text())
    follow(page, "Load")
    cells = page.get_by_role("row").filter(has_text=name).get_by_role("cell")
    figures = [r"^[\d.]+%$", r"^[\d.]+ ms/s$", "^1$", r"^[\d.]+ KB$", r"^Connections and channels [\d.]+ KB$"]
    expect(cells).to_have_text([name, *map(re.compile, figures)])
    budget = page.get_by_role("region", name="Memory budget")
    expect(budget).to_contain_text(re.compile(r"Connections and channels[\d.]+ KB of [\d.,]+ [MG]B"))
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    follow(page, name)
    expect(page.get_by_role("heading", name=name)).to_be_visible()


def test_the_load_page_adds_workers_up_and_says_which_it_cannot_count(page, server, operator):
    """The answer is made from a real worker's, since no test can order a given load."""

    def worker(name, busy, shedding, used):
        share = real["shares"][0] | {
            "owner": "app:7",
            "name": "app:7",
            "shedding": shedding,
            "descriptors": 2,
        }
        share |= {"recent": {"busy": busy, "waiting": 0.1}, "memory": {"tables": used}}
        return real | {"name": name, "shares": [share], "budgets": {"tables": {"limit": 1000, "used": used}}}

    (real,) = ok(operator.get("health"))["workers"]
    workers = [worker("a", 0.25, "nothing", 100), worker("b", 0.5, "client_events", 900)]
    workers += [{"name": "c", "version": "0.1.0"}, {"name": "d", "error": "d does not answer"}]
    sign_in(page, server, "load")
    page.route("**/health", lambda route: route.fulfill(json={"workers": workers}))
    cells, budget = page.get_by_role("cell"), page.get_by_role("region", name="Memory budget")
    both = ["App 7 Shedding client events", "75%", "200 ms/s", "4", "1,000 B"]
    expect(cells).to_have_text([*both, "Connections and channels 1,000 B"])
    expect(budget).to_contain_text("900 B of 1,000 B")
    expect(page.get_by_text("Not counted")).to_contain_text(["c runs a release without", "d does not answer"])
    press(page, "a")
    expect(cells).to_have_text(["App 7", "25%", "100 ms/s", "2", "100 B", "Connections and channels 100 B"])
    expect(budget).to_contain_text("100 B of 1,000 B")


def test_it_works_by_keyboard_alone(page, server):
    def tab_to(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {name}")

    sign_in(page, server)
    tab_to("Tokens")
    expect(page.get_by_role("main")).to_be_focused()
    tab_to("New token")
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("by keyboard\n")
    expect(page.get_by_role("dialog")).to_contain_text("kw_")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="New token")).to_be_focused()
    expect(page.get_by_role("cell", name="by keyboard")).to_be_visible()


def test_every_page_fits_a_phone_and_keeps_markup_as_text(page, server, operator):
    ok(operator.post("plans", json={"name": MARKUP}))
    ok(operator.post("accounts", json={"name": MARKUP, "plan": MARKUP}))
    app = ok(operator.post("apps", json={"name": MARKUP + "x" * 100, "account": MARKUP}))
    tabs = [
        f"apps/{app['id']}/{tab}"
        for tab in ("", "channels", "history/a", "users/a", "trace", "debug", "webhooks", "keys", "settings")
    ]
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, server)
    for route in ("accounts", "plans", f"accounts/{MARKUP}", "log", *tabs, ""):
        page.goto(f"http://{server.console_address}/#/{route}")
        expect(page.get_by_role("main")).to_contain_text(MARKUP)
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, route

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_it_works_under_a_path_behind_nginx_as_the_manual_says(page, server, tmp_path):
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.S)[1]
    location, port = location.replace("127.0.0.1:6002", server.console_address), free_port()
    (tmp_path / "site.conf").write_text(f"server {{ listen 127.0.0.1:{port}; {location} }}")
    (tmp_path / "nginx.conf").write_text(MAIN)
    with subprocess.Popen([require("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            wait_for_port(port, proxy)
            page.goto(
                f"http://127.0.0.1:{port}/console/#{server.cli('login').stdout.strip().partition('#')[2]}"
            )
            fill_dialog(page, "New app", "Create app", Name="Proxied")
            press(page, "Show secret")
            client, logged = run_snippet(page, page.locator("pre").inner_text())
            press(page, "Node")
            expect(page.locator("pre")).to_contain_text(re.compile(r'require.*host: "127.0.0.1"', re.S))
            script = page.locator("pre").inner_text()
            subprocess.run([require("node"), "-e", script], cwd=ROOT / "tests/sdks", check=True)
            wait_until(lambda: client.evaluate("true") and logged == [{"message": "hello"}])
        finally:
            proxy.kill()
