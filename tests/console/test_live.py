"""The routes that look inside apps, on a real server."""

import pytest

from tests.console.support import PASSWORD, client_of, ok, refusal
from tests.support.api import App
from tests.support.server import ADMIN_TOKEN, APP, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

OTHER = App.numbered(2)


@pytest.fixture(scope="module")
def server():
    apps = [
        APP.config(account="acme", max_event_size="50KB", channels=[{"match": "kept-*", "history": 60}]),
        OTHER.config(account="other"),
    ]
    accounts = [{"name": "acme"}, {"name": "other"}, {"name": "late", "suspended": True}]
    apps.append(App.numbered(3).config(account="late"))
    with Server({"apps": apps, "accounts": accounts, "write_timeout": 600}) as server:
        yield server


@pytest.fixture(scope="module")
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def tenant(server, operator):
    ok(operator.put("accounts/acme/password", json={"password": PASSWORD}))
    token = ok(operator.post("tokens", json={"name": "tests", "account": "acme"}))["token"]
    with client_of(server.console_address, token) as client:
        yield client


async def test_channels_are_listed_with_their_members(server, tenant, connect, name):
    channel = f"presence-{name}"
    for user in ("ann", "ann", "bob"):
        await (await connect(server)).subscribe(channel, user, {"is": user})
    await (await connect(server, OTHER)).subscribe(channel, "stranger")
    assert ok(tenant.get("apps/1/channels", params={"prefix": channel})) == {
        "channels": [{"name": channel, "subscription_count": 3, "user_count": 2, "has_history": False}],
        "total": 1,
    }
    assert ok(tenant.get("apps/1/members", params={"channel": channel})) == {
        "members": [
            {"id": user, "info": {"is": user}, "info_text": f'{{"is": "{user}"}}'} for user in ("ann", "bob")
        ],
        "total": 2,
        "next": None,
    }
    assert ok(tenant.get("apps/1/channels", params={"search": name[2:].upper()}))["total"] == 1


async def test_members_come_by_the_page_and_can_be_searched(server, tenant, connect, name):
    channel, users = f"presence-{name}", [f"user-{number:03}" for number in range(205)]
    for user in reversed(users):
        await (await connect(server, raw=True)).subscribe(channel, user)

    def page(**params):
        found = ok(tenant.get("apps/1/members", params={"channel": channel, **params}))
        return [member["id"] for member in found["members"]], found["total"], found["next"]

    assert page() == (users[:200], 205, users[199])
    assert page(after=users[199]) == (users[200:], 205, None)
    assert page(search="R-204") == (users[204:], 1, None)


@pytest.mark.parametrize(
    "info",
    ["12345678901234567890123", "9" * 5000, "1e999", '"\\ud83d\\ude00"', "[" * 20 + "]" * 20],
    ids=lambda info: info[:8],
)
async def test_a_members_info_arrives_as_it_was_written(server, tenant, connect, name, info):
    client, channel, data = (
        await connect(server),
        f"presence-{name}",
        f'{{"user_id": "ann", "user_info": {info}}}',
    )
    auth = APP.auth(client.socket_id, channel, data)
    await client.send("pusher:subscribe", {"channel": channel, "auth": auth, "channel_data": data})
    await client.receive_text()
    answer = tenant.get("apps/1/members", params={"channel": channel})
    assert f'"info":{info}' in answer.text


async def test_history_is_read_backwards_and_a_long_event_is_marked(server, tenant, name):
    channel = f"kept-{name}"
    for number in range(1, 71):
        await server.api().publish(channel, f"e{number}", "é" * 20_000 if number > 65 else "x")
    newest = ok(tenant.get("apps/1/history", params={"channel": channel}))
    oldest = ok(tenant.get("apps/1/history", params={"channel": channel, "before": newest["next"]}))
    assert [each["seq"] for each in newest["events"] + oldest["events"]] == list(range(70, 10, -1))
    assert (oldest["next"], oldest["first"], oldest["head"]) == (None, 11, 70)
    assert newest["events"][0].items() >= {"name": "e70", "data": "é" * 10_000, "length": 20_000}.items()
    assert ok(tenant.get("apps/1/history", params={"channel": "kept-unused"}))["events"] == []
    assert refusal(tenant.get("apps/1/history", params={"channel": name})) == (422, "invalid")


async def test_a_users_sockets_are_found_by_sign_in_and_by_membership(server, tenant, connect, name):
    signed_in, member, other = [await connect(server) for _ in range(3)]
    await signed_in.signin(name)
    await member.subscribe("presence-a", name)
    await other.subscribe("presence-a", "someone else")
    await (await connect(server, OTHER)).signin(name)
    found = ok(tenant.get("apps/1/sockets", params={"user": name}))["sockets"]
    assert [(each["socket_id"], each["signed_in"], each["channels"]) for each in found] == [
        (signed_in.socket_id, True, []),
        (member.socket_id, False, ["presence-a"]),
    ]


async def test_an_event_that_is_sent_twice_with_one_key_arrives_once(server, tenant, connect, name):
    client = await connect(server)
    await client.subscribe(name)
    for event, key in (("first", "a"), ("first", "a"), ("second", "b")):
        body = {"channel": name, "event": event, "data": ""}
        ok(tenant.post("apps/1/events", json=body, headers={"Idempotency-Key": name + key}))
    assert [each.event for each in await client.take(2)] == ["first", "second"]


async def test_a_tenants_figures_and_charts_hold_only_its_own_apps(server, operator, tenant, connect):
    await eventually(lambda: server.stats()["totals"]["connections"] == 0)
    for app in (APP, OTHER, OTHER):
        await connect(server, app)
    await eventually(lambda: ok(operator.get("charts"))["connections"][-1] == 3)
    await eventually(lambda: ok(operator.get("activity"))["totals"]["connections"] == 3)
    activity = ok(tenant.get("activity"))
    assert (activity["totals"]["connections"], activity["apps"].keys() & {"1", "2"}) == (1, {"1"})
    await eventually(lambda: ok(tenant.get("charts"))["connections"][-1] == 1)
    assert ok(operator.get("apps/3/stats"))["connections"] == 0


async def test_the_debug_console_sees_each_step_once_and_can_send(server, tenant, connect, name):
    start = ok(tenant.get("apps/1/events"))["next"]
    client = await connect(server)
    await client.subscribe(name)
    await (await connect(server, OTHER)).subscribe(name)
    ok(tenant.post("apps/1/events", json={"channel": name, "event": "hello", "data": "hi"}))
    assert (await client.expect("hello"))["data"] == "hi"
    page = ok(tenant.get("apps/1/events", params={"after": start}))
    steps = [event["kind"] for event in page["events"] if event["kind"] != "disconnect"]
    assert steps == ["connect", "subscribe", "event"]
    later = ok(tenant.get("apps/1/events", params={"after": page["next"]}))["events"]
    assert not [event for event in later if event in page["events"]]
    assert refusal(tenant.get("apps/1/events", params={"after": "x"})) == (422, "invalid")


@pytest.mark.parametrize(
    ("app", "changes", "why"),
    [
        ("1", {"channel": "no spaces"}, "channel"),
        ("1", {"data": "x" * 55_000}, "51200"),
        ("2", {"data": "x" * 70_000}, "at most 60 KB"),
        ("3", {}, "suspended"),
    ],
    ids=["channel", "the app's size", "the console's size", "suspended"],
)
def test_sending_from_the_console_keeps_to_the_apps_limits(operator, app, changes, why):
    response = operator.post(f"apps/{app}/events", json={"channel": "c", "event": "e", "data": ""} | changes)
    assert response.status_code == 422
    assert why in response.json()["error"]


def test_sending_from_the_console_is_throttled(operator):
    event = {"channel": "c", "event": "e", "data": ""}
    assert {operator.post("apps/2/events", json=event).status_code for _ in range(61)} == {204, 429}


async def test_a_client_that_stops_reading_is_listed_as_slow(server, tenant, connect, name):
    stalled = await connect(server, raw=True, receive_buffer=2048)
    await stalled.subscribe(name)
    for _ in range(15):
        await server.api().publish(name, data="x" * 40_000)
    (slow,) = await eventually(lambda: ok(tenant.get("apps/1/slowest"))["connections"])
    assert slow["socket_id"] == stalled.socket_id
    assert slow["queued_bytes"] > 0


async def stored_app(server, caller, **settings):
    made = ok(caller.post("apps", json=settings))
    app = App(made["id"], made["key"], made["secret"])

    async def known():
        return (await server.api(app).request("GET", "channels")).status == 200

    await eventually(known)
    return app


async def test_a_webhook_that_was_given_up_is_tried_again_on_request(server, tenant, connect):
    app = await stored_app(server, tenant, webhooks=[{"url": f"http://{server.address}/not-for-tenants"}])
    url = f"apps/{app.id}/deliveries"

    def refused(after):
        return [
            d for d in ok(tenant.get(url))["deliveries"] if d["status"] == "refused" and d["time"] > after
        ]

    await (await connect(server, app)).subscribe("room")
    (first,) = await eventually(lambda: refused(0))
    ok(tenant.post(f"{url}/{first['id']}/retry"))
    (second,) = await eventually(lambda: refused(first["time"]))
    assert second["id"] == first["id"]
    assert refusal(tenant.post(f"apps/1/deliveries/{first['id']}/retry")) == (404, "not_found")


async def test_an_app_made_through_the_api_serves_until_it_is_disabled(server, operator, connect):
    client = await connect(server, await stored_app(server, operator))
    ok(operator.patch(f"apps/{client.app.id}", json={"enabled": False}))
    assert await client.closed() == 4003
