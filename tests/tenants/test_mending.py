"""Slips are mended or refused, and a change says what it would cut off or delete."""

import json
from datetime import UTC, date, datetime, timedelta

import pytest
from sqlalchemy import insert

from keepwire.protocol.patterns import origin_allowed
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants import schema
from keepwire.tenants.consequences import Care, version_of
from keepwire.tenants.errors import Conflict, Harmful, Invalid, Stale
from keepwire.tenants.mending import mend

BY = {"actor": "test"}
ASKING = {"care": Care(ask=True), **BY}
URL = "http://127.0.0.1:9/hook"
KEPT = {"match": "chat-*", "history": 100}


@pytest.fixture
def registry(open_registry):
    return open_registry()


def day(offset):
    return str(datetime.now(UTC).date() + timedelta(offset))


def mended(model, **values):
    required = {"id": "1", "key": "k", "secret": "s"} if model is App else {"name": "n"}
    return model.model_validate(required | mend(model, values))


@pytest.mark.parametrize(
    ("typed", "patterns"),
    [
        ("chat-*, room-*", ["chat-*", "room-*"]),
        ("chat-*,room-*", ["chat-*", "room-*"]),
        ("chat-*; news\n", ["chat-*", "news"]),
        ("chat-* ", ["chat-*"]),
        ("chat-*,", ["chat-*"]),
        ("tenant:*, café/*", ["tenant:*", "café/*"]),
        ("tile-1,2", ["tile-1,2"]),
        ("tile-*,*", ["tile-*,*"]),
        ("#server-to-user-a b", ["#server-to-user-a b"]),
    ],
)
def test_a_rule_is_made_for_each_pattern(typed, patterns):
    rules = mended(App, channels=[{"match": typed, "history": "1,000"}]).channels
    assert [(rule.match, rule.history) for rule in rules] == [(pattern, 1000) for pattern in patterns]


@pytest.mark.parametrize(
    ("typed", "origins"),
    [
        ("a.test b.test", ["https://a.test", "http://b.test:8000"]),
        (["https://a.test/shop?x=1"], ["https://a.test"]),
        ("https://a.test:443/, a.test:80", ["https://a.test", "http://a.test"]),
        ("wss://a.test:443 ws://b.test", ["https://a.test", "http://b.test"]),
        ("*.Bücher.test.", ["https://www.xn--bcher-kva.test"]),
        ("localhost:*;http://[::1]:3000", ["http://localhost:5173", "http://[::1]:3000"]),
    ],
)
def test_origins_are_written_as_browsers_send_them(typed, origins):
    allowed = mended(App, allowed_origins=typed).allowed_origins
    assert all(origin_allowed(allowed, origin) for origin in origins)
    assert not origin_allowed(allowed, "https://other.test")


@pytest.mark.parametrize(
    ("model", "name", "typed", "value"),
    [
        (Account, "grace", "7 days", 7 * 86400),
        (Account, "grace", "2 Weeks", 14 * 86400),
        (Account, "grace", "90minutes", 5400),
        (Account, "grace", 7, 7),
        (Account, "name", " acme  inc ", "acme inc"),
        (Account, "name", "Zoe\u0308", "Zo\u00eb"),
        (Account, "contact", "Ann\r\nann@a.test", "Ann ann@a.test"),
        (Account, "expires", 1801353600, date(2027, 1, 31)),
        (Plan, "messages_per_day", "1,000,000", 10**6),
        (Plan, "messages_per_day", "1 000 000", 10**6),
        (Plan, "max_history_size", "1,024 kilobytes", 2**20),
        (Plan, "publish_rate", "1,000 per minute", (1000, 60)),
    ],
)
def test_values_are_taken_as_people_write_them(model, name, typed, value):
    assert getattr(mended(model, **{name: typed}), name) == value


@pytest.mark.parametrize(
    ("model", "values", "path"),
    [
        *((Account, {"name": name}, "name") for name in (" ", ".", "..", " . ", "\ud83d")),
        (App, {"id": "."}, "id"),
        (App, {"name": "\u200b"}, "name"),
        (App, {"secret": " \n"}, "secret"),
        *((Account, {"expires": day}, "expires") for day in ("0027-01-31", "1027-01-31", 0, "0", "01/31/27")),
        *((Plan, {"max_apps": number}, "max_apps") for number in ("1.000", 10**400, "9" * 400)),
        (Plan, {"max_history_size": "9" * 400 + "MB"}, "max_history_size"),
        *(
            (App, {"allowed_origins": [origin]}, "allowed_origins")
            for origin in (" ", "https:/a.test", "u@a.test", ".a.test")
        ),
        *(
            (App, {"channels": [{"match": "a b"}, {"match": pattern}]}, "channels[1].match")
            for pattern in ("chat.{id}", '"chat-*"', "tenant:", "chat-\u200b*")
        ),
        (App, {"channels": [{"match": "a b"}, {"match": "c", "history": "x"}]}, "channels[1].history"),
        (App, {"channels": [{"match": " "}]}, "channels[0].match"),
        (App, {"webhooks": [{"url": URL, "events": []}]}, "webhooks[0].events"),
        *(
            (App, {"webhooks": [{"url": URL, "channels": c}]}, "webhooks[0].channels")
            for c in (" ", [" "], [], "")
        ),
        (App, {"webhooks": [{"url": f"{URL}\n{URL}"}]}, "webhooks[0].url"),
        (Plan, {"app_defaults": {"max_batch": "many"}}, "app_defaults.max_batch"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_value_that_would_do_harm_is_refused_at_its_place(model, values, path):
    with pytest.raises(Invalid) as refused:
        mend(model, values)
    assert [place for place, _ in refused.value.problems] == [path]


def test_a_name_with_a_space_is_no_twin(registry):
    registry.create_account({"name": "acme"}, **BY)
    with pytest.raises(Conflict):
        registry.create_account({"name": "acme "}, **BY)


def test_what_the_first_release_stored_can_be_sent_back_with_another_change(registry):
    stored = {"id": ".", "key": "k", "secret": "s", "name": " ", "allowed_origins": ["a.test b.test", "a:b"]}
    stored |= {"channels": [{"match": "chat/* "}], "webhooks": [{"url": URL, "events": [], "channels": []}]}
    with registry.store.write() as db:
        db.execute(insert(schema.apps).values(id=".", key="k", settings=json.dumps(stored)))
    values = registry.app(".").model_dump(mode="json")
    values["channels"].append(values["channels"][0] | {"match": "new"})
    assert registry.update_app(".", values, **BY).model_dump(mode="json").items() >= values.items()


def consequences(change, *arguments, **options):
    try:
        change(*arguments, **options, **ASKING)
    except Harmful as harm:
        return " ".join(text for _, text in harm.problems)
    return None


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"channels": [KEPT | {"match": "chat-*, room-*"}]}, None),
        ({"channels": [KEPT | {"match": "*"}]}, None),
        ({"channels": [KEPT, {"match": "*-1"}]}, None),
        ({"channels": [KEPT, {"match": "chat-1*"}]}, "The rule for chat-1* never applies, since chat-*"),
        ({"incarnation": 7}, "starts anew"),
        ({"channels": [KEPT | {"match": "chats-*"}]}, "All history of the channels chat-* is deleted"),
        ({"channels": [{"match": "chat-1"}, KEPT]}, "All history of the channels chat-1 is deleted"),
        ({"channels": [{"match": "*-live"}, KEPT]}, "All history of the channels chat-*-live is deleted"),
        ({"channels": [KEPT | {"match": "chat-1*"}]}, "chat-* is deleted, except that of chat-1*"),
        ({"channels": [KEPT | {"history": 10}]}, "cut to the last 10 events"),
        ({"channels": [KEPT | {"history_age": "1min"}]}, "cut to the last 60 s"),
        ({"max_history_size": "1KB"}, "beyond 1,024 bytes is deleted"),
        ({"allowed_origins": "*.test"}, None),
        ({"allowed_origins": None}, None),
        ({"allowed_origins": "b.test"}, "Pages from a.test can no longer connect"),
        ({"enabled": False}, "sockets are closed"),
        ({"auth_deadline": "5s"}, "within 5 s are closed"),
        ({"max_connections": 5}, "beyond 5 connections"),
        ({"account": "late"}, "its sockets are closed"),
        ({"name": "Another", "max_event_size": "1MB"}, None),
    ],
)
def test_a_change_to_an_app_says_what_it_costs_and_waits(registry, changes, told):
    registry.create_account({"name": "late", "expires": day(-9)}, **BY)
    app = registry.create_app({"channels": [KEPT], "allowed_origins": "a.test"}, **BY)
    found = consequences(registry.update_app, app.id, changes)
    assert found is None if told is None else told in found and registry.app(app.id) == app


def test_so_do_changes_to_terms_renewals_and_rotations(registry):
    registry.create_plan({"name": "large"}, **BY)
    registry.create_plan({"name": "small", "max_history": 5}, **BY)
    registry.create_account({"name": "acme", "plan": "large"}, **BY)
    app = registry.create_app({"name": "Shop", "account": "acme", "channels": [KEPT]}, **BY)
    assert "of Shop is cut to the last 5" in consequences(registry.update_account, "acme", {"plan": "small"})
    assert "All history" in consequences(registry.update_plan, "large", {"max_history": 0})
    assert consequences(registry.update_plan, "small", {"max_history": 0}) is None  # Nobody has it.
    assert "suspended" in consequences(registry.update_account, "acme", {"suspended": True})
    assert "is cut off on" in consequences(registry.update_account, "acme", {"expires": day(-1)})
    assert "had no expiry" in consequences(registry.renew_account, "acme", days=30)
    assert registry.account("acme").expires is None

    registry.update_account("acme", {"expires": day(-1)}, **BY)
    assert "sockets are closed" in consequences(registry.update_account, "acme", {"grace": 0})
    assert consequences(registry.renew_account, "acme", days=30) is None
    assert consequences(registry.rotate_secret, app.id) is None
    assert "before the last rotation stops working now" in consequences(registry.rotate_secret, app.id)


def test_a_change_that_was_made_on_an_older_version_is_refused(registry):
    seen = {"care": Care(frozenset([version_of(registry.create_account({"name": "acme"}, **BY))])), **BY}
    renewed = registry.renew_account("acme", days=30, **seen)
    with pytest.raises(Stale):
        registry.update_account("acme", {"expires": day(1)}, **seen)
    assert registry.account("acme") == renewed


def test_a_command_says_what_it_has_cut_off(keepwire):
    keepwire("apps", "create", "Shop", "id=1")
    assert keepwire.run("apps", "rotate", "1", "--overlap", "2 days").stderr == ""
    assert "before the last rotation stops working now" in keepwire.run("apps", "rotate", "1").stderr


@pytest.mark.parametrize(
    "values",
    [
        {"channels": [{"match": "a"}] * 101},
        {"channels": [{"match": "a " * 60}] * 2},
        {"channels": [{"match": "a*," * 101}]},
        {"allowed_origins": "é.test " * 101},
        {"webhooks": [[0] * 10_000]},
        {str(number): 1 for number in range(101)},
    ],
    ids=lambda values: str(values)[:40],
)
def test_what_no_entry_could_hold_is_refused_before_it_is_worked_on(values):
    with pytest.raises(Invalid, match=r"at most 100 entries|too large|more settings"):
        mend(App, values)


def test_a_command_prints_an_invitation(keepwire, open_registry, monkeypatch):
    monkeypatch.setenv("KEEPWIRE_CONSOLE_URL", "https://ws.test/console/")
    keepwire("accounts", "create", "a b", "contact=ann@a.test", 'metadata={customer = "7"}')
    start, _, secret = keepwire("accounts", "invite", "a b").strip().rpartition("/")
    assert start == "https://ws.test/console/#/invitation/a%20b"
    assert open_registry().is_invited("a b", secret)
    (listed,) = keepwire.json("accounts", "list")
    assert (listed["contact"], listed["metadata"], listed["messages_today"]) == (
        "ann@a.test",
        {"customer": "7"},
        0,
    )
