"""Each kind of state moves. An upgrade takes seconds, so the scenes below all play across the same one.

A scene is a generator: it sets its state up, yields while the server is upgraded, and then checks.
"""

import asyncio
from contextlib import ExitStack

import pytest
import pytest_asyncio

from tests.support.api import App
from tests.support.client import CONTINUATION, Client, RawSocket, frame, handshake
from tests.support.server import APP, Server
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

STRICT, PATIENT, REMOVED, ADDED = map(App.numbered, range(2, 6))
RULES = [{"match": "kept-*", "history": 1000}, {"match": "latest-*", "when_slow": "latest"}]
APPS = [
    APP.config(channels=RULES),
    STRICT.config(publish_rate="3/h", frame_rate="1/h", frame_burst=2, max_connections=1),
    PATIENT.config(auth_deadline=5),
]
SCENES = {}


def scene(function):
    SCENES[function.__name__] = function
    return function


class Stage:
    def __init__(self, server, sockets):
        self.server, self.api, self._sockets = server, server.api(), sockets

    def _keep(self, client):
        self._sockets.callback(client.abort)
        return client

    async def connect(self, app=APP):
        return self._keep(await Client.connect(self.server.address, app))

    async def connect_raw(self, app=APP):
        return self._keep(await RawSocket.connect(self.server.address, app, receive_buffer=4096))

    async def open(self, **options):
        return self._keep(await RawSocket.open(self.server.address, **options))

    async def publish(self, channel, numbers):
        requests = [self.api.publish_wire(channel, data=str(n).ljust(10_000)) for n in numbers]
        assert {answer.status for answer in await (await self.open()).pipeline(requests)} == {200}


@scene
async def the_socket_id_and_subscriptions(stage):
    client, sender = await stage.connect(), await stage.connect()
    for each in (client, sender):
        await each.subscribe("private-before")
    yield
    await client.subscribe("private-after")
    await stage.api.publish("private-before", "excluded", socket_id=client.socket_id)
    await sender.send("client-x", channel="private-before")
    await client.expect("client-x")


@scene
async def presence_without_a_word(stage):
    watcher, first, second = [await stage.connect() for _ in range(3)]
    await watcher.subscribe("presence-room", "watcher")
    for tab in (first, second):
        await tab.subscribe("presence-room", "ann", {"name": "Ann"})
    await watcher.expect("pusher_internal:member_added")
    yield
    await first.close()
    presence = (await watcher.subscribe("presence-room", "watcher")).payload["presence"]
    assert presence["hash"] == {"watcher": None, "ann": {"name": "Ann"}}
    await second.close()
    await watcher.expect("pusher_internal:member_removed")


@scene
async def sign_ins_and_watchlists(stage):
    ann, watcher = await stage.connect(), await stage.connect()
    await ann.signin("ann", user_info={"name": "Ann"})
    await watcher.signin("watcher", watchlist=["ann"])
    await watcher.expect("pusher_internal:watchlist_events")
    yield
    assert (await ann.subscribe("presence-ann")).payload["presence"]["hash"] == {"ann": {"name": "Ann"}}
    await stage.api.post("users/ann/terminate_connections", {})
    assert await ann.closed() == 4009
    assert (await watcher.next()).payload == {"events": [{"name": "offline", "user_ids": ["ann"]}]}


@scene
async def a_fragmented_message_cut_at_every_byte(stage):
    wire = frame('{"event":', fin=False) + frame('"pusher:ping"}', CONTINUATION)
    clients = [await stage.connect_raw() for _ in wire]
    for cut, client in enumerate(clients):
        await client.write(wire[:cut])
    yield
    for cut, client in enumerate(clients):
        await client.write(wire[cut:])
        await client.expect("pusher:pong")


@scene
async def requests_and_handshakes_cut_anywhere(stage):
    listener, body = await stage.connect(), b'{"name":"e","channel":"halves","data":""}'
    await listener.subscribe("halves")
    plain = stage.api.wire("POST", "events", body)
    chunked = stage.api.wire("POST", "events", body, {"Content-Length": None, "Transfer-Encoding": "chunked"})
    chunked = chunked.removesuffix(body) + b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (
        body[:5],
        len(body) - 5,
        body[5:],
    )
    halves = [
        (await stage.open(), wire, cut, status)
        for wire, status in ((plain, 200), (chunked, 200), (handshake(APP), 101))
        for cut in range(0, len(wire), 7)
    ]
    for client, wire, cut, _ in halves:
        await client.write(wire[:cut])
    yield
    for client, wire, cut, status in halves:
        await client.write(wire[cut:])
        assert (await client.response()).status == status
    await stage.api.publish("halves", "end")
    assert len(await listener.until("end")) == sum(status == 200 for *_, status in halves)


@scene
async def a_request_that_was_told_to_continue(stage):
    client, wire = await stage.open(), stage.api.publish_wire("a", headers={"Expect": "100-continue"})
    await client.write(wire[:-9])
    assert (await client.response()).status == 100
    yield
    await client.write(wire[-9:])
    assert (await client.response()).status == 200


@scene
async def an_idle_keep_alive_connection(stage):
    client = await stage.open()
    await client.pipeline([stage.api.publish_wire("a")])
    yield
    assert (await client.pipeline([stage.api.publish_wire("a")]))[0].status == 200


@scene
async def answers_that_a_back_end_has_not_read(stage):
    client = await stage.open(receive_buffer=4096)
    await stage.publish("kept-pages", range(50))
    await client.write(stage.api.wire("GET", "channels/kept-pages/history") * 5)
    yield
    assert [len((await client.response()).json()["events"]) for _ in range(5)] == [50] * 5


@scene
async def unsent_bytes(stage):
    slow = await stage.connect_raw()
    await slow.subscribe("slow")
    await stage.publish("slow", range(40))
    yield
    await stage.publish("slow", range(40, 80))
    assert [message.payload for message in await slow.take(80)] == list(range(80))


@scene
async def a_queued_event_that_a_newer_one_replaces(stage):
    slow = await stage.connect_raw()
    await slow.subscribe("latest-price")
    await stage.publish("latest-price", range(50))
    yield
    await stage.publish("latest-price", [50])
    await stage.api.publish("latest-price", "end")
    prices = [message.payload for message in await slow.until("end")]
    assert prices[-1] == 50 and 49 not in prices


@scene
async def a_close_that_has_not_been_read(stage):
    slow = await stage.connect_raw()
    await slow.subscribe("evicted")
    await stage.publish("evicted", range(130))
    yield
    assert await slow.closed() == 4100


@scene
async def history_and_a_replay_under_way(stage):
    start = {"epoch": (await (await stage.connect()).subscribe("kept-replay"))["epoch"], "seq": 0}
    await stage.publish("kept-replay", range(1, 201))
    slow = await stage.connect_raw()
    await slow.subscribe("kept-replay", resume=start)
    yield
    await stage.publish("kept-replay", [201])
    replay = await slow.take(201)
    assert [(m["epoch"], m["seq"], m.payload) for m in replay] == [
        (start["epoch"], n, n) for n in range(1, 202)
    ]


@scene
async def cache_channels(stage):
    await stage.api.publish("cache-price", "price", "42")
    yield
    client = await stage.connect()
    await client.subscribe("cache-price")
    assert (await client.expect("price"))["data"] == "42"


@scene
async def idempotency_keys(stage):
    client = await stage.connect()
    for channel in ("once", "kept-once"):
        await client.subscribe(channel)
        await stage.api.publish(channel, headers={"Idempotency-Key": channel})
        await client.expect("e")
    yield
    for channel in ("once", "kept-once"):
        await stage.api.publish(channel, headers={"Idempotency-Key": channel})
    await stage.api.publish("once", "end")
    await client.expect("end")


@scene
async def limiters_and_counters(stage):
    api, client = stage.server.api(STRICT), await stage.connect(STRICT)
    await client.subscribe("private-a")
    for _ in range(2):
        await api.publish("b")
        await client.send("client-x", channel="private-a")
    assert (await api.try_publish("b", "pusher:x")).status == 400
    await client.sync()
    before = await api.get("stats")
    yield
    before["counters"]["api_requests"] += 1
    assert await api.get("stats") == before
    assert (await api.try_publish("b")).status == 429
    await client.send("client-x", channel="private-a")
    assert (await client.expect("pusher:error"))["data"]["code"] == 4301
    second = await stage.open()
    await second.write(handshake(STRICT))
    assert (await second.response()).status == 429


@scene
async def the_new_configuration(stage):
    orphan = await stage.connect(REMOVED)
    await orphan.subscribe("presence-a", "7")
    yield
    assert await orphan.closed() == 4003
    assert await (await stage.connect(ADDED)).sync() == []


@scene
async def timers(stage):
    anonymous, known = await stage.connect(PATIENT), await stage.connect(PATIENT)
    await known.subscribe("private-a")
    yield
    assert await anonymous.closed() == 4009
    assert await known.sync() == []


@pytest.fixture(scope="module", params=["first copy", "hello"], ids=["changed-meanwhile", "copied-ahead"])
def moment(request):
    """State is set up while the upgrade waits here: before its first copy, or after it."""
    return request.param


@pytest.fixture(scope="module")
def server(faults, moment):
    config = {"apps": [*APPS, REMOVED.config()], "write_timeout": 100, "request_timeout": 100}
    with Server(config, env=faults.env, console=False) as server:
        yield server
        assert "Traceback" not in server.logs, server.logs


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def scenes(server, faults, moment):
    server.configure(apps=[*APPS, ADDED.config()])
    faults.plan(moment, "wait")
    upgrade = asyncio.create_task(asyncio.to_thread(server.upgrade))
    await eventually(faults.reached, 60)
    with ExitStack() as sockets:
        playing = {name: play(Stage(server, sockets)) for name, play in SCENES.items()}
        try:
            for each in playing.values():
                await anext(each)
        finally:
            faults.release()
            await upgrade
        yield playing


@pytest.mark.parametrize("what", SCENES)
async def test_an_upgrade_carries(scenes, what):
    await anext(scenes[what], None)
