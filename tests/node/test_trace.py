"""The trace, as `keepwire trace` and the console's API show it."""

import json
from dataclasses import replace

import pytest

from keepwire.hub.trace import MAX_AGE, Entry, Trace, Traces
from keepwire.pusher.mistakes import channels_named
from tests.support.api import App
from tests.support.redis import Redis
from tests.support.server import APP, Server
from tests.support.waiting import eventually

KEEPING, BUSY, OTHER = map(App.numbered, (2, 3, 4))
CONFIG = {"apps": [APP.config(), KEEPING.config(trace_payloads=True), BUSY.config(), OTHER.config()]}


@pytest.fixture(scope="module")
def server():
    with Server(CONFIG, console=False) as server:
        yield server


def search(server, app=APP, **wanted):
    question = {"channel": "", "user": "", "socket": "", "limit": 1500} | wanted
    return server.ask_worker("trace", app=app.id, **question)


def facts(found, *names):
    return [tuple(entry.get(name) for name in names) for entry in reversed(found["entries"])]


def command(server, *flags):
    return server.cli("trace", "--app", APP.id, *flags).stdout


async def test_events_have_their_recipients_and_no_data(server, connect, name):
    channel, one, two = f"presence-{name}", await connect(server), await connect(server)
    await one.subscribe(channel, "ann")
    await two.subscribe(channel, "bob")
    await server.api().publish(channel, "all", "secret")
    await server.api().publish(channel, "others", socket_id=one.socket_id)
    await two.send("client-typing", {}, channel=channel)
    await one.until("client-typing")
    for _ in range(2):
        await server.api().publish(channel, "once", headers={"Idempotency-Key": name})

    assert facts(search(server, channel=name.upper()), "kind", "name", "recipients", "user_id", "data") == [
        ("event", "all", 2, None, None),
        ("event", "others", 1, "ann", None),
        ("event", "client-typing", 1, "bob", None),
        ("event", "once", 2, None, None),
        ("duplicate", "once", None, None, None),
    ]
    assert facts(search(server, socket=two.socket_id), "name") == [("client-typing",)]
    assert not search(server, OTHER, channel=name)["entries"]


async def test_data_is_kept_for_an_app_that_asks(server):
    await server.api(KEEPING).publish("a", data="x" * 3000)
    assert facts(search(server, KEEPING), "data", "size") == [("x" * 1000, 3000)]


async def test_a_search_for_a_user_finds_what_was_sent_to_them(server, name):
    await server.api().publish(f"#server-to-user-{name}", "note")
    assert facts(search(server, user=name), "name", "recipients") == [("note", 0)]


async def test_refusals_name_their_channel_and_repeats_take_one_entry(server, connect, name):
    for _ in range(3):
        assert (await server.api(replace(APP, secret="wrong")).try_publish(name)).status == 401
    client = await connect(server)
    await client.send("pusher:subscribe", {"channel": f"private-{name}", "auth": f"{APP.key}:00"})
    await client.expect("pusher:error")

    assert facts(search(server, channel=name), "name", "channels", "times", "socket_id", "address") == [
        ("bad_signature", [name], 3, None, "127.0.0.1"),
        ("bad_signature", [f"private-{name}"], None, client.socket_id, "127.0.0.1"),
    ]


@pytest.mark.parametrize(
    ("target", "body", "channels"),
    [
        ("/", rb'{"channel":"caf\u00e9","name":"e"}', ["caf\u00e9"]),
        (
            "/",
            rb'{"data":"\"channel\":\"no\"", "channels": [ "a", "App\\User.1" ], "b": 1}',
            ["a", r"App\User.1"],
        ),
        ("/", b'{"batch":[{"channel":"a"},{"channel":"\xff"},{"channel":"b"}', ["a", "b"]),
        ("/apps/1/channels/a%3Ab/users?channel=c", b"", ["a:b", "c"]),
    ],
)
def test_a_refused_request_names_all_its_channels(target, body, channels):
    assert list(channels_named(target, body)) == channels


async def test_a_request_refused_before_its_body_came_matches_any_channel(server, open_socket):
    sock = await open_socket(server)
    await sock.write(server.api(replace(OTHER, secret="wrong")).publish_wire("a")[:-5])
    assert (await sock.response()).status == 401
    assert facts(search(server, OTHER, channel="a"), "name") == [("bad_signature",)]


async def test_each_close_has_one_cause(server, connect, name):
    leaving, lost, ended = [await connect(server) for _ in range(3)]
    for client, user in ((leaving, "a"), (lost, "b"), (ended, name)):
        await client.subscribe(f"presence-{name}", user)
    await leaving.close()
    lost.abort()
    await server.api().post(f"users/{name}/terminate_connections", {})

    await eventually(lambda: search(server, channel=name)["total"] >= 3)
    assert sorted(facts(search(server, channel=name), "kind", "name", "user_id", "detail")) == [
        ("close", "1000", "a", "the client closed it"),
        ("close", "4009", name, "the app ended this user's connections"),
        ("close", "lost", "b", "the connection ended without a close code"),
    ]


@pytest.mark.parametrize(
    ("meant", "nearest"),
    [
        ("orders.17", "private-orders.17"),
        ("Private-Orders_18", "private-orders.18"),
        ("order.18", "private-orders.18"),
        ("weather", None),
        ("private-orders.17", None),
    ],
)
async def test_the_nearest_occupied_name_is_found(server, connect, meant, nearest):
    client = await connect(server, BUSY)
    for channel in ("private-orders.17", "private-orders.18", "chat"):
        await client.subscribe(channel)
    assert server.ask_worker("nearest", app=BUSY.id, channels=[meant])["nearest"].get(meant) == nearest


@pytest.mark.slow
async def test_the_command_makes_a_missed_channel_obvious_and_keeps_text_as_text(server, connect, name):
    await (await connect(server)).subscribe(f"private-{name}")
    await server.api().publish(name, "red\x1b[31m\n")
    assert f"red\\x1b[31m\\n  on {name}  to NOBODY  (did you mean private-{name}?)" in command(
        server, "--channel", name
    )


@pytest.mark.slow
async def test_a_sample_accounts_for_every_event_and_survives_an_upgrade(serve):
    server = serve(console=False)
    await server.api(replace(APP, secret="wrong")).try_publish("a")
    for _ in range(4):
        await server.api().publish([f"c{number}" for number in range(100)])
    before = search(server)
    assert before["total"] + before["skipped"]["events"] == 401
    server.upgrade()
    assert search(server) == before
    assert ("This is a sample" in command(server)) == (before["skipped"]["events"] > 0)


@pytest.mark.slow
async def test_a_cluster_has_one_trace(serve, connect):
    with Redis() as redis:
        one, two = (serve({"redis": redis.url}, console=False) for _ in range(2))
        client = await connect(one)
        await client.subscribe("rooms.1")
        await two.api().publish(["rooms.1", "room.1"])
        await client.close()
        await eventually(lambda: search(one)["total"] + search(two)["total"] == 3)
        await (await connect(two)).subscribe("rooms.1")
        found = json.loads(command(one, "--json"))
        assert sorted(facts(found, "kind", "channels", "nearest"), key=str) == [
            ("close", ["rooms.1"], None),
            ("event", ["room.1"], "rooms.1"),
            ("event", ["rooms.1"], None),
        ]
        one.stop(), two.stop()


def test_a_ring_takes_its_quota_each_second_and_many_apps_get_less():
    shared = Traces(10**9)
    traces = [Trace(shared, number) for number in range(200)]
    assert [sum(each.takes(each.events) for _ in range(150)) for each in traces] == [100] * 20 + [2] * 180
    for each in traces:
        each.sweep(0)
    shared.set_quota()
    assert sum(traces[0].takes(traces[0].events) for _ in range(150)) == 10
    assert traces[0].events.skipped == 50 + 140


def test_an_account_with_many_full_traces_leaves_a_quiet_one_whole_until_it_ages():
    shared = Traces(200_000)
    quiet, noisy = Trace(shared, "quiet"), [Trace(shared, "noisy") for _ in range(50)]
    for number in range(100):
        for each in (*noisy, quiet):
            each.add(each.events, Entry(number, "event", data="" if each is quiet else "x" * 1000))
    assert len(quiet.entries()) == 100
    assert shared.budget.used <= 200_000
    for each in (*noisy, quiet):
        each.sweep(100 + MAX_AGE)
    assert shared.budget.used == 0
