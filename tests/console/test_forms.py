"""Ordinary slips, stale pages and lost answers, in Chromium."""

import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pusher
import pytest
from playwright.sync_api import expect
from sqlalchemy import insert

from keepwire.settings.server import Settings
from keepwire.tenants import schema, usage
from keepwire.tenants.meter import MESSAGES, Sheet
from keepwire.tenants.registry import Registry
from tests.console.pages import fill_dialog, follow, open_page, press
from tests.console.support import PASSWORD, Console, client_of, ok
from tests.support.browser import browser, page  # noqa: F401
from tests.support.server import ADMIN_TOKEN, Server
from tests.support.services import ROOT
from tests.support.waiting import wait_until

# ruff: noqa: F811

pytestmark = pytest.mark.slow

URL = "http://127.0.0.1:9"
KEPT = [{"match": "chat-*", "history": 100}]


def day(offset):
    return str(datetime.now(UTC).date() + timedelta(offset))


@pytest.fixture(scope="module")
def server():
    with Server({"billing_url": "http://127.0.0.1:9/pay/{account}"}) as server:
        yield server


@pytest.fixture(scope="module")
def registry(server):
    with closing(Registry(Settings(data_dir=server.data_dir))) as registry:
        yield registry


@pytest.fixture
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client


@pytest.fixture
def visit(page, server, registry):
    return lambda route: open_page(page, registry, f"http://{server.console_address}", route)


@pytest.fixture
def app(operator):
    app = ok(operator.post("apps", json={"name": "Shop", "channels": KEPT}))
    return app | {"url": f"apps/{app['id']}"}


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def field(within, label):
    return within.get_by_label(label, exact=True)


def save(within):
    press(within, "Save")
    expect(within.get_by_text("Saved", exact=True)).to_be_visible()


def expect_error(within, label, text):
    expect(field(within, label)).to_have_accessible_description(re.compile(f"^{label}: .*{text}"))
    expect(field(within, label)).to_have_attribute("aria-invalid", "true")


def back_end(server, app):
    wait_until(lambda: "error" not in server.ask_worker("slowest", app=app["id"]))
    return pusher.Pusher(app["id"], app["key"], app["secret"], ssl=False, host="127.0.0.1", port=server.port)


def test_patterns_are_mended_and_history_goes_only_after_a_question(page, server, operator, visit, app):
    back_end(server, app).trigger("chat-1", "said", "kept")
    visit(f"{app['url']}/settings")
    form = card(page, "Behaviour")
    for typed, patterns in (("chat-* ", ["chat-*"]), ("chat-*, room-*,news", ["chat-*", "room-*", "news"])):
        field(form, "Channels").fill(typed)
        save(form)
        assert [rule["match"] for rule in ok(operator.get(app["url"]))["channels"]] == patterns
    field(form, "Channels").first.fill("chats-*")
    press(form, "Save")
    expect(page.get_by_role("alertdialog")).to_contain_text("All history of the channels chat-* is deleted")
    follow(page, "History")
    field(page, "Channel").fill("chat-1")
    press(page, "Show")
    expect(page.get_by_role("row").filter(has_text="said")).to_contain_text("kept")

    follow(page, "Settings")
    expect(field(form, "Channels").first).to_have_value("chats-*")
    press(form, "Save")
    press(form, "Save anyway")
    expect(form.get_by_text("Saved", exact=True)).to_be_visible()
    assert ok(operator.get(app["url"]))["channels"][0]["match"] == "chats-*"


def test_a_rule_that_a_wider_one_would_hide_is_pointed_out_and_can_be_moved(page, operator, visit, app):
    visit(f"{app['url']}/settings")
    form = card(page, "Behaviour")
    press(form, "Add rule")
    field(form, "Channels").nth(1).fill("chat-team:*")
    field(form, "Events of history").nth(1).fill("1000")
    press(form, "Save")
    expect(page.get_by_role("alertdialog")).to_contain_text("The rule for chat-team:* never applies")
    press(form, "Move up")
    save(form)
    rules = ok(operator.get(app["url"]))["channels"]
    assert [(rule["match"], rule["history"]) for rule in rules] == [("chat-team:*", 1000), ("chat-*", 100)]


def test_a_rules_rewind_is_a_count_or_an_age(page, operator, visit, app):
    visit(f"{app['url']}/settings")
    for typed, stored in (("10", "10"), ("5 minutes", "5m")):
        field(page, "A new subscriber gets").fill(typed)
        save(card(page, "Behaviour"))
        assert ok(operator.get(app["url"]))["channels"][0]["rewind"] == stored


def test_origins_are_mended_or_refused(page, operator, visit, app):
    visit(f"{app['url']}/settings")
    form = card(page, "Behaviour")
    field(form, "Allowed origins").fill("https:/a.test")
    press(form, "Save")
    expect_error(form, "Allowed origins", "is not an origin")
    expect(field(form, "Allowed origins")).to_be_focused()
    field(form, "Allowed origins").fill("b.test https://a.test/shop")
    press(form, "Save")
    expect(page.get_by_role("alertdialog")).to_contain_text("any origin but b.test, https://a.test can")
    press(form, "Save anyway")
    expect(field(form, "Allowed origins")).to_have_value("b.test, https://a.test")


def test_a_plan_asks_for_units_and_its_caps_show_on_its_apps(page, operator, visit, name):
    visit("plans")
    press(page, "New plan")
    dialog = page.get_by_role("dialog")
    typed = {"Name": name, "History an app": "64", "Apps": "three", "Messages a day": "1,000,000"}
    typed |= {
        "History a channel": "5",
        "Connections": "500",
        "Event size": "1 MB",
        "Events a batch, a new app": "20",
    }
    for label, text in typed.items():
        field(dialog, label).fill(text)
    press(dialog, "Create plan")
    expect_error(dialog, "History an app", "needs a unit, such as 64 KB or 64 MB")
    field(dialog, "History an app").fill("32 MB")
    press(dialog, "Create plan")
    expect_error(dialog, "Apps", "expected a whole number, got 'three'")
    field(dialog, "Apps").fill("3")
    press(dialog, "Create plan")
    expect(page.get_by_role("row").filter(has_text=name)).to_contain_text("1,000,000")

    ok(operator.post("accounts", json={"name": name, "plan": name}))
    app = ok(operator.post("apps", json={"account": name, "channels": KEPT}))
    visit(f"apps/{app['id']}/settings")
    expect(field(page, "Events a batch")).to_have_value("20")
    expect(field(page, "Connections")).to_have_attribute("placeholder", "The plan's 500")
    for label, hint in (
        ("Events of history", "at most 5"),
        ("History size", "makes this 32MB"),
        ("Event size", "makes this 1MB"),
    ):
        expect(field(page, label)).to_have_accessible_description(re.compile(hint))


def test_terms_ask_for_a_unit_and_about_a_year_and_a_renewal_outlasts_an_older_edit(
    page, operator, visit, name
):
    def stored():
        return ok(operator.get(f"accounts/{name}"))

    ok(operator.post("accounts", json={"name": name}))
    visit(f"accounts/{name}")
    terms, dialog = card(page, "Terms"), page.get_by_role("dialog")
    field(terms, "Paid until").fill("2999-01-01")
    press(page, "Renew")
    expect(dialog).to_contain_text(re.compile(f"never expires.*paid until {day(30)}"))
    press(dialog, "Renew")
    press(dialog, "Renew anyway")
    expect(field(terms, "Paid until")).to_have_value(day(30))
    expect(terms).to_contain_text("Changed elsewhere")

    field(terms, "Grace period").fill("7")
    press(terms, "Save")
    expect_error(terms, "Grace period", "needs a unit")
    field(terms, "Grace period").fill("7 days")
    field(terms, "Metadata").fill("customer = cus_1\n")
    save(terms)
    assert (
        stored().items()
        >= {"expires": day(30), "grace": 7 * 86400, "metadata": {"customer": "cus_1"}}.items()
    )

    field(terms, "Paid until").press_sequentially("013197")
    press(terms, "Save")
    expect(page.get_by_role("alertdialog")).to_contain_text("in the year 97. Do you mean 2097-01-31?")
    assert stored()["expires"] == day(30)
    press(terms, "Yes")
    expect(page.get_by_text("Paid until 2097-01-31")).to_be_visible()


def test_a_second_click_after_a_lost_answer_renews_once(page, operator, visit, name):
    ok(operator.post("accounts", json={"name": name, "expires": day(0)}))
    visit(f"accounts/{name}")
    page.route("**/renew", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Renew")
    dialog = page.get_by_role("dialog")
    press(dialog, "Renew")
    expect(dialog.get_by_role("alert")).to_contain_text("cannot be reached")
    press(dialog, "Renew")
    expect(dialog).to_be_hidden()
    assert ok(operator.get(f"accounts/{name}"))["expires"] == day(30)
    fill_dialog(page, "Renew", "Renew")
    assert ok(operator.get(f"accounts/{name}"))["expires"] == day(60)


def test_two_windows_each_add_a_webhook_and_neither_undoes_the_other(page, operator, visit, app):
    def urls():
        return [webhook["url"] for webhook in ok(operator.get(app["url"]))["webhooks"]]

    visit(f"{app['url']}/webhooks")
    other = page.context.new_page()
    other.goto(page.url)
    for window, path in ((page, "one"), (other, "two")):
        press(window, "Add webhook")
        field(window, "URL").fill(f"{URL}/{path}")
    save(page)
    press(other, "Save")
    expect(field(other, "URL")).to_have_count(2)
    save(other)
    assert urls() == [f"{URL}/one", f"{URL}/two"]

    page.reload()
    field(page, "URL").first.fill(f"{URL}/mine")
    ok(operator.patch(app["url"], json={"webhooks": [{"url": f"{URL}/theirs"}]}))
    press(page, "Save")
    expect(field(page, "URL").first).to_have_value(f"{URL}/theirs")
    assert urls() == [f"{URL}/theirs"]
    press(page, "Use my edit")
    expect(field(page, "URL").first).to_have_value(f"{URL}/mine")


def test_a_webhook_that_would_never_be_sent_is_refused(page, operator, visit, app):
    visit(f"{app['url']}/webhooks")
    press(page, "Add webhook")
    field(page, "URL").fill(URL)
    field(page, "Channels").fill(" ")
    press(page, "Save")
    expect_error(page, "Channels", "only spaces")
    field(page, "Channels").fill("")
    for box in page.get_by_role("group", name="Events").get_by_role("checkbox").all():
        box.uncheck()
    press(page, "Save")
    expect(page.get_by_role("group", name="Events")).to_contain_text("Events: choose at least one")
    assert ok(operator.get(app["url"]))["webhooks"] == []
    field(page, "subscription_count").check()
    save(page)
    expect(card(page, "Endpoints")).to_contain_text("is sent only with “Subscription counts” on")


def test_what_is_typed_during_a_slow_save_stays(page, operator, visit, app):
    held = []
    visit(f"{app['url']}/settings")
    page.route(
        f"**/{app['url']}",
        lambda route: held.append(route) if route.request.method == "PATCH" else route.continue_(),
    )
    form = card(page, "Behaviour")
    field(form, "Name").fill("First")
    press(form, "Save")
    field(form, "Name").fill("Second")
    field(form, "Cache channels remember for").fill("2h")
    wait_until(lambda: page.evaluate("true") and held)[0].continue_()
    expect(page.get_by_role("heading", name="First")).to_be_visible()
    page.unroute_all()
    expect(form.get_by_text("Edited")).to_be_visible()
    save(form)
    assert ok(operator.get(app["url"])).items() >= {"name": "Second", "cache_ttl": 7200}.items()


def test_names_are_trimmed_or_refused_and_a_refused_password_makes_nothing(page, operator, visit, name):
    ok(operator.post("accounts", json={"name": name}))
    before = len(ok(operator.get("accounts")))
    visit("accounts")
    press(page, "New account")
    dialog = page.get_by_role("dialog")
    for typed, error in ((f"{name} ", "already exists"), (" ", "only spaces"), (".", "no URL can hold")):
        field(dialog, "Name").fill(typed)
        press(dialog, "Create account")
        expect_error(dialog, "Name", error)
    field(dialog, "Name").fill("another")
    field(dialog, "Password").fill("x" * 1025)
    press(dialog, "Create account")
    expect_error(dialog, "Password", "8 to 1024")
    assert len(ok(operator.get("accounts"))) == before


def test_odd_names_that_the_first_release_stored_can_be_opened_and_deleted(page, registry, visit):
    for name, shown in ((".", "."), (" ", "“\xa0”")):
        with registry.store.write() as db:
            db.execute(insert(schema.accounts).values(name=name, settings=f'{{"name": "{name}"}}'))
        visit("accounts")
        follow(page, shown)
        fill_dialog(page, "Delete account", "Delete account")
        assert name not in [account.name for account in registry.accounts()]


def test_rotating_says_what_happens_to_webhooks_and_to_an_earlier_overlap(page, visit, app):
    visit(f"{app['url']}/keys")
    fill_dialog(page, "Rotate secret", "Rotate")
    press(page, "Rotate secret")
    expect(page.get_by_role("dialog")).to_contain_text("Webhooks are signed with the new secret at once")
    press(page, "Rotate")
    expect(page.get_by_role("alertdialog")).to_contain_text("before the last rotation stops working now")


def test_an_invited_tenant_chooses_a_password_and_is_told_where_to_pay(page, operator, registry, visit, name):
    name += " & co"
    ok(operator.post("plans", json={"name": name, "messages_per_day": 1000}))
    ok(operator.post("accounts", json={"name": name, "plan": name, "expires": day(-1)}))
    for offset in (0, -29, -30):
        lines = [((MESSAGES, name, "7"), 1000)]
        usage.record(registry.store, Sheet(day(offset), "run", lines), lines)
    visit("accounts")
    expect(page.get_by_role("row").filter(has_text=name)).to_contain_text("1,000 of 1,000")
    follow(page, name)
    press(page, "Invite")
    press(page, "Create link")
    link = page.locator("pre").inner_text()
    page.context.clear_cookies()
    page.goto("about:blank")
    held = []
    page.route("**/session", lambda route: held.append(route), times=1)
    page.goto(link)
    field(page, "New password").fill(PASSWORD)
    with page.expect_response("**/session"):  # That nobody is signed in must not wipe what was typed.
        wait_until(lambda: page.evaluate("true") and held)[0].continue_()
    field(page, "The same again").fill(f"{PASSWORD}!")
    page.keyboard.press("Enter")
    expect_error(page, "The same again", "not the same")
    field(page, "The same again").fill(PASSWORD)
    page.keyboard.press("Enter")

    expect(page.get_by_text(f"go on working until {day(3)} at 00:00 UTC")).to_be_visible()
    spent = page.get_by_role("alert").filter(has_text="1,000 messages a day are used")
    expect(spent.get_by_role("link")).to_have_attribute("href", f"{URL}/pay/{quote(name)}")
    follow(page, "Account")
    expect(card(page, "The last 30 days").locator("tbody td:first-child")).to_have_text([day(0), day(-29)])


def test_signing_in_and_out_says_what_went_wrong_and_leaves_another_console_alone(page, tmp_path):
    with Console(tmp_path / "a") as one, Console(tmp_path / "b") as two:
        guesses = [one.client().post("session/link", json={"secret": "guess"}).status_code for _ in range(11)]
        assert guesses[-1] == 429
        for console in (one, one, two):
            open_page(page, console.services.registry, f"http://{console.address}", "tokens", anew=True)
        page.goto(f"http://{one.address}/#/tokens")
        expect(card(page, "Logins").locator("tbody tr")).to_have_text(
            [re.compile("This login"), re.compile("^(?!.*This)")]
        )

        page.route("**/session", lambda route: route.abort())
        press(page, "Sign out")
        expect(page.get_by_role("alert")).to_contain_text("still signed in: the server cannot be reached")
        page.unroute_all()
        press(page, "Sign out")
        expect(field(page, "Password")).to_be_visible()
        page.goto(f"http://{one.address}/#/link/wrong")
        expect(page.get_by_role("alert")).to_contain_text("Too many attempts")
        page.goto(f"http://{two.address}/")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def test_a_pause_loses_nothing_and_a_cut_payload_is_marked(page, server, visit, app):
    publisher = back_end(server, app)
    visit(f"{app['url']}/debug")
    expect(page.get_by_text("Listening", exact=True)).to_be_visible()
    press(page, "Pause")
    publisher.trigger("news", "long", "x" * 3000)
    expect(page.get_by_text("1 event came during the pause")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(0)
    press(page, "Resume")
    expect(page.locator("tbody tr")).to_contain_text("Cut: 1,000 of 3,000 characters")


JOIN = """([key, port]) => new Promise(done => {
  window.pusher = new Pusher(key, {cluster: "", wsHost: "127.0.0.1", wsPort: port, forceTLS: false,
    enabledTransports: ["ws"], channelAuthorization: {customHandler: async (asked, answer) =>
      answer(null, await window.authorize(asked.channelName, asked.socketId))}});
  pusher.subscribe("presence-room").bind("pusher:subscription_succeeded",
    () => done(pusher.connection.socket_id));
})"""


def test_a_search_leads_from_a_channel_to_a_member_and_its_socket(page, server, visit, app):
    signer, member = back_end(server, app), {"user_id": "ann", "user_info": {"id": 12345678901234567891}}
    client = page.context.new_page()
    client.expose_function("authorize", lambda channel, socket: signer.authenticate(channel, socket, member))
    client.add_script_tag(path=ROOT / "tests/sdks/node_modules/pusher-js/dist/web/pusher.js")
    socket_id = client.evaluate(JOIN, [app["key"], server.port])
    page.bring_to_front()
    visit(f"{app['url']}/channels")
    with page.expect_response("**/channels?search=room"):
        field(page, "Find a channel").fill("room")
    press(page, "Show 1")
    expect(page.get_by_role("dialog")).to_contain_text("12345678901234567891")
    field(page, "Find a user id").fill("bob")
    expect(page.get_by_text("No member's id has that")).to_be_visible()
    field(page, "Find a user id").fill("AN")
    follow(page, "ann")
    expect(page.get_by_role("row").filter(has_text=socket_id)).to_contain_text("presence-room")


def test_the_log_can_be_read_on_a_phone(page, operator, visit, app):
    ok(operator.patch(app["url"], json={"allowed_origins": None, "watchlists": False}))
    page.set_viewport_size({"width": 360, "height": 740})
    visit("log")
    expect(page.get_by_text("watchlists=false, allowed_origins reset")).to_be_in_viewport(ratio=1)
    assert page.locator(".table").evaluate("table => table.scrollWidth <= table.clientWidth")
