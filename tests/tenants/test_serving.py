"""Tenants as their clients meet them, on a running server."""

import asyncio
import json
from contextlib import closing as closed_after
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from keepwire.settings.server import Settings
from keepwire.tenants.registry import Registry
from tests.support.api import App
from tests.support.client import RawSocket, handshake
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
BY = {"actor": "test"}
CHAT = [{"match": "chat", "history": 10}]


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def store(server):
    with closed_after(Registry(Settings(data_dir=server.data_dir))) as registry:
        yield registry


def credentials(app):
    return App(app.id, app.key, app.secret)


async def cause(server, app, expected):
    """Waits until a read is refused for this cause, or with None accepted."""

    async def check():
        response = await server.api(app).request("GET", "channels")
        assert (response.status == 200, response.cause) == (expected is None, expected)
        return response

    return await eventually(check)


async def applied(server, store):
    """Waits until the worker has every change made so far, without using up anyone's limits."""
    await cause(server, credentials(store.create_app({}, **BY)), None)


async def tenant(server, store, name, apps=1, settings=None, **plan):
    store.create_plan({"name": name, **plan}, **BY)
    store.create_account({"name": name, "plan": name}, **BY)
    made = [credentials(store.create_app({"account": name, **(settings or {})}, **BY)) for _ in range(apps)]
    await applied(server, store)
    return made


async def shake_hands(server, app):
    async with await RawSocket.open(server.address) as socket:
        await socket.write(handshake(app))
        return await socket.response()


def messages(store, **whose):
    return sum(row.amounts["messages"] for row in store.usage(**whose))


async def test_a_change_holds_from_the_very_next_request(server, store):
    for _ in range(10):
        app = credentials(store.create_app({}, **BY))
        assert (await server.api(app).request("GET", "channels")).status == 200
        store.update_app(app.id, {"enabled": False}, **BY)
        assert (await server.api(app).request("GET", "channels")).cause == "app_disabled"


async def test_an_app_made_by_the_command_works_at_once_and_stops_when_disabled(server, connect):
    made = json.loads(server.cli("apps", "create", "Shop", "--json").stdout)
    app = App(made["id"], made["key"], made["secret"])
    await cause(server, app, None)
    client, bystander = await connect(server, app), await connect(server)
    await client.subscribe("orders")
    await server.api(app).publish("orders", "paid")
    await client.expect("paid")

    server.cli("apps", "disable", app.id)
    assert await client.closed() == 4003
    assert (await cause(server, app, "app_disabled")).status == 403
    assert await bystander.sync() == []
    server.cli("apps", "enable", app.id)
    await cause(server, app, None)


async def test_the_commands_see_the_running_servers_file_without_being_told(server):
    listed = json.loads(server.cli("apps", "list", "--json").stdout)
    assert [app["id"] for app in listed if app["read_only"]] == [server.app.id]


async def test_a_deleted_apps_clients_are_told_not_to_return(server, store, connect, name):
    (app,) = await tenant(server, store, name)
    client = await connect(server, app)
    store.delete_app(app.id, **BY)
    assert 4000 <= await client.closed() < 4100


async def test_a_changed_setting_applies_to_sockets_that_are_open(server, store, connect, name):
    (app,) = await tenant(server, store, name)
    client = await connect(server, app)
    await client.subscribe("private-room")
    store.update_app(app.id, {"client_events": False, "max_event_size": 10}, **BY)
    await applied(server, store)
    assert (await server.api(app).try_publish("a", data="x" * 11)).status == 413
    await client.send("client-typing", channel="private-room")
    await client.expect("pusher:error")


async def test_both_secrets_sign_during_a_rotation_and_only_the_new_one_after(server, store, connect, name):
    (old,) = await tenant(server, store, name)
    client = await connect(server, old)
    new = credentials(store.rotate_secret(old.id, 3600, **BY))
    await cause(server, new, None)
    await client.subscribe("private-room")
    await (await connect(server, new)).subscribe("private-room")
    await server.api(old).publish("private-room", "still")
    await client.expect("still")

    store.update_app(old.id, {"previous_secret_until": datetime.now(UTC) + timedelta(seconds=0.5)}, **BY)

    async def old_is_refused():
        return (await server.api(old).try_publish("elsewhere")).status == 401

    await eventually(old_is_refused)
    await server.api(new).publish("private-room", "after")
    await client.expect("after")


async def test_an_account_works_through_its_grace_stops_when_that_ends_and_returns_on_renewal(
    server, store, connect, name
):
    (app,) = await tenant(server, store, name)
    now = datetime.now(UTC)
    store.update_account(name, {"expires": now.date() - timedelta(1)}, **BY)
    await applied(server, store)
    client = await connect(server, app)
    await server.api(app).publish("a")

    # The grace runs out with no further change to the store.
    since_expiry = datetime.now(UTC) - now.replace(hour=0, minute=0, second=0, microsecond=0)
    store.update_account(name, {"grace": since_expiry.total_seconds() + 1}, **BY)
    assert 4100 <= await client.closed() < 4300
    assert "expired" in (await cause(server, app, "plan_expired")).text
    refusal = await shake_hands(server, app)
    assert refusal.status in (429, 503) and refusal.cause == "plan_expired"

    store.renew_account(name, days=30, **BY)
    await cause(server, app, None)
    await connect(server, app)


async def test_a_suspension_stops_all_of_an_accounts_apps_until_it_ends(server, store, connect, name):
    apps = await tenant(server, store, name, apps=2)
    clients = [await connect(server, app) for app in apps]
    store.update_account(name, {"suspended": True}, **BY)
    for app, client in zip(apps, clients, strict=True):
        assert 4100 <= await client.closed() < 4300
        assert (await server.api(app).try_publish("a")).cause == "account_suspended"
        assert (await shake_hands(server, app)).cause == "account_suspended"
    store.update_account(name, {"suspended": False}, **BY)
    await cause(server, apps[0], None)
    await connect(server, apps[0])


async def test_a_plans_connections_are_shared_by_the_accounts_apps(server, store, connect, name):
    one, two = await tenant(server, store, name, apps=2, max_connections=2)
    first, _ = await connect(server, one), await connect(server, two)
    refusal = await shake_hands(server, two)
    assert (refusal.status, refusal.cause) == (429, "plan_connections")
    assert (await server.api(two).get("stats"))["refusals"]["plan_connections"] == 1
    await first.close()

    async def admitted():
        return (await shake_hands(server, two)).status == 101

    await eventually(admitted)


async def test_a_days_messages_count_deliveries_and_a_larger_plan_lifts_the_stop(
    server, store, connect, name
):
    one, two = await tenant(server, store, name, apps=2, messages_per_day=3)
    clients = [await connect(server, one) for _ in range(2)]
    for client in clients:
        await client.subscribe("a")
    await server.api(one).publish("a")
    await clients[1].expect("e")
    refusal = await server.api(two).try_publish("a")
    assert (refusal.status, refusal.cause) == (429, "message_quota")
    assert 0 < int(refusal.headers["Retry-After"]) <= 86400
    await eventually(lambda: messages(store, account=name) == 3)
    await eventually(lambda: list(store.usage(app=one.id))[-1].amounts["peak_connections"] == 2)

    store.update_plan(name, {"messages_per_day": 100}, **BY)
    await applied(server, store)
    await server.api(two).publish("a")


@pytest.mark.parametrize("limit", ["publish_rate", "read_rate", "connect_rate"])
async def test_a_plans_rate_is_shared_by_the_accounts_apps(server, store, name, limit):
    apps = await tenant(server, store, name, apps=2, **{limit: "2/h"})
    attempt = {
        "publish_rate": lambda app: server.api(app).try_publish("a"),
        "read_rate": lambda app: server.api(app).request("GET", "channels"),
        "connect_rate": lambda app: shake_hands(server, app),
    }[limit]
    for app in apps:
        assert (await attempt(app)).status in (101, 200)
    refusal = await attempt(apps[0])
    assert (refusal.status, refusal.cause) == (429, limit)


@pytest.mark.parametrize("cap", [{"max_history": 3}, {"max_history_size": "4KB"}])
async def test_a_plan_caps_history(server, store, name, cap):
    (app,) = await tenant(server, store, name, settings={"channels": CHAT}, **cap)
    for _ in range(8):
        await server.api(app).publish("chat", data="x" * 1024)

    async def trimmed():
        kept = [
            event["seq"] for event in (await server.api(app).get("channels/chat/history", after=0))["events"]
        ]
        return 0 < len(kept) <= 4 and kept[-1] == 8

    await eventually(trimmed)


async def test_the_first_start_makes_an_app_that_works(serve, open_registry, tmp_path):
    server = serve({"apps": None}, folder=tmp_path)
    (app,) = open_registry().apps()
    await server.api(credentials(app)).publish("a")


async def test_a_change_applies_while_the_console_is_frozen(serve, open_registry, tmp_path):
    server = serve({"hang_timeout": 600}, folder=tmp_path)
    console, store = psutil.Process(server.child_pid("console")), open_registry()
    with store.together(undo=True):  # So that it is not frozen while it holds SQLite's lock.
        console.suspend()
        await eventually(lambda: console.status() == psutil.STATUS_STOPPED)
    await applied(server, store)


async def test_usage_and_its_limit_survive_an_upgrade_a_restart_and_a_kill(serve, open_registry, tmp_path):
    server, store = serve(folder=tmp_path), open_registry()
    (app,) = await tenant(server, store, "acme", messages_per_day=4)
    await server.api(app).publish("a")
    await asyncio.to_thread(server.upgrade)
    await server.api(app).publish("a")
    assert server.stop() == 0
    server.start()
    await server.api(app).publish("a")
    await eventually(lambda: messages(store, account="acme") == 3)
    server.kill()
    server.start()
    await server.api(app).publish("a")
    assert (await server.api(app).try_publish("a")).cause == "message_quota"
    await eventually(lambda: messages(store, account="acme") == 4)


async def test_a_backup_taken_while_serving_can_be_served(serve, open_registry, connect, tmp_path):
    server = serve(folder=tmp_path)
    (app,) = await tenant(server, open_registry(), "acme", settings={"channels": CHAT})
    epoch = (await (await connect(server, app)).subscribe("chat"))["epoch"]
    await server.api(app).publish("chat")
    await eventually(lambda: messages(open_registry(), account="acme") == 2)

    backup = asyncio.create_task(asyncio.to_thread(server.cli, "backup", tmp_path / "restored/data"))
    while not backup.done():
        await server.api(app).publish("chat")
    await backup

    restored = serve(folder=tmp_path / "restored")
    client = await connect(restored, app)
    acknowledgement = await client.subscribe("chat", resume={"epoch": epoch, "seq": 1})
    assert acknowledgement["epoch"] != epoch and not acknowledgement["recovered"]
    await restored.api(app).publish("chat", "again")
    await client.expect("again")
    assert messages(open_registry("restored/data"), account="acme") >= 2


async def test_known_apps_outlast_the_store_even_through_a_restart(
    serve, open_registry, connect, postgres, database_url
):
    server, store = serve({"database": database_url}), open_registry(database=database_url)
    (app,) = await tenant(server, store, "acme")
    client = await connect(server, app)
    await client.subscribe("a")
    postgres.stop()
    await eventually(lambda: "the tenant store is down" in server.logs)
    await server.api(app).publish("a")
    await client.expect("e")
    refused = server.cli("apps", "disable", app.id, check=False)
    assert refused.returncode == 1 and "the tenant store (PostgreSQL) cannot be used" in refused.stderr

    server.stop()
    server.start()
    await server.api(app).publish("a")
    postgres.start()
    await eventually(lambda: messages(store, account="acme") == 3)
    store.update_app(app.id, {"enabled": False}, **BY)
    await cause(server, app, "app_disabled")
    assert "not-checked" not in server.logs


async def test_two_servers_on_one_postgresql_share_tenants_and_allowances(
    serve, open_registry, connect, database_url
):
    one, two = (serve({"database": database_url}) for _ in range(2))
    store = open_registry(database=database_url)
    (app,) = await tenant(one, store, "acme", messages_per_day=5)
    await applied(two, store)
    await one.api(app).publish(list("abcde"))

    async def refused():
        # An event that is too large is never counted, so asking does not use up the allowance.
        return (await two.api(app).try_publish("a", data="x" * 110_000)).cause == "message_quota"

    await eventually(refused)
    assert messages(store, account="acme") == 5
    client = await connect(two, app)
    one.cli("apps", "disable", app.id)
    assert await client.closed() == 4003
