"""Publishes that take the short way: it must change no answer, and share none that is not everyone's."""

import asyncio
import json
from dataclasses import replace

import pytest

from keepwire.hub.hub import Hub
from keepwire.pusher import api
from tests.support.api import Api, App
from tests.support.client import RawSocket
from tests.support.in_process import InProcessNode

APP, METERED, OFF = map(App.numbered, (1, 2, 3))
CONFIG = {
    "path_prefix": "/ws",
    "plans": [{"name": "small", "messages_per_day": 5}],
    "accounts": [{"name": "acme", "plan": "small"}],
    "apps": [
        APP.config(channels=[{"match": "kept-*", "history": 100}]),
        METERED.config(account="acme"),
        OFF.config(enabled=False),
    ],
}


@pytest.fixture(scope="module")
def node():
    with InProcessNode(CONFIG) as node:
        yield node


@pytest.fixture
def long_way(monkeypatch):
    taken, route = [], api.route
    monkeypatch.setattr(api, "route", lambda *given: (taken.append(given[1].target), route(*given)))
    return taken


@pytest.fixture
def send(node, closing):
    async def send(*wires):
        """All at once, on a connection each."""
        sockets = [closing(await RawSocket.open(node.address)) for _ in wires]
        for sock, wire in zip(sockets, wires, strict=True):
            await sock.write(wire)
        return await asyncio.gather(*(sock.response() for sock in sockets))

    return send


@pytest.mark.parametrize("prefix", ["", "/ws"])
async def test_each_event_arrives_once_and_those_with_history_in_order(
    node, connect, send, long_way, name, prefix
):
    client, channels = await connect(node, APP), (f"none-{name}", f"kept-{name}")
    for channel in channels:
        await client.subscribe(channel)
    wires = [
        Api(node.address, APP, prefix).publish_wire(channels[n % 2], data=f"{n + 10}") for n in range(60)
    ]
    await send(wires[0])  # From which the server learns the head.
    long_way.clear()
    assert [each.status for each in await send(*wires[1:])] == [200] * 59
    events = await client.take(60)
    assert sorted(each.payload for each in events) == list(range(10, 70))
    assert [each["seq"] for each in events if "seq" in each] == list(range(1, 31))
    assert len(long_way) < 59


async def test_a_small_batch_and_a_list_of_channels_take_it_too(node, connect, send, long_way, name):
    client, channels = await connect(node, APP), [f"none-{name}", f"kept-{name}"]
    for channel in channels:
        await client.subscribe(channel)

    def wire(path, body):
        return node.api(APP).wire("POST", path, json.dumps(body).encode())

    batch = [{"name": "e", "channel": channels[n % 2], "data": f"{n}"} for n in range(11)]
    cases = (
        (wire("batch_events", {"batch": batch[:10]}), list(range(10))),
        (wire("events", {"name": "e", "channels": channels, "data": "7"}), [7, 7]),
    )
    for request, payloads in cases:
        for _ in range(2):  # From the first, the server learns the head.
            long_way.clear()
            assert (await send(request))[0].status == 200
            assert sorted(each.payload for each in await client.take(len(payloads))) == payloads
        assert not long_way
    for wrong in (batch, [batch[0], batch[1] | {"channel": "a b"}]):
        for _ in range(2):
            assert (await send(wire("batch_events", {"batch": wrong})))[0].cause == "bad_request"
    await node.api(APP).publish(channels[0], "end")
    await client.expect("end")


async def test_a_body_may_come_in_pieces_or_with_the_next_request(node, connect, closing, send, name):
    client, sock = await connect(node, APP), closing(await RawSocket.open(node.address))
    await client.subscribe(name)
    wire = node.api(APP).publish_wire(name)
    body_at = wire.index(b"\r\n\r\n") + 4
    await send(wire)
    for pieces in (
        (wire[:body_at], wire[body_at:]),
        (wire[:body_at], wire[body_at:-1], wire[-1:]),
        (wire[:-1], wire[-1:] + wire),
    ):
        for piece in pieces:
            await sock.write(piece)
            await client.send("pusher:ping")  # By its answer, the piece has most likely been read alone.
    assert [(await sock.response()).status for _ in range(4)] == [200] * 4
    await node.api(APP).publish(name, "end")
    assert [each.event for each in await client.until("end")].count("e") == 5


async def test_what_is_wrong_is_refused_as_ever(node, send):
    good = node.api(APP).publish_wire("abc")
    await send(good)
    wrong = {
        "bad_signature": node.api(replace(APP, secret="other")).publish_wire("abc"),
        "wrong_key": node.api(replace(APP, key=OFF.key)).publish_wire("abc"),
        "unknown_app": node.api(replace(APP, id="9")).publish_wire("abc"),
        "app_disabled": node.api(OFF).publish_wire("abc"),
        "body_md5": good.replace(b'abc"', b'abd"'),
        "bad_request": node.api(APP).publish_wire("a c"),
    }
    answers = await send(good, *wrong.values(), good)
    assert [each.cause for each in answers[1:-1]] == list(wrong)
    assert answers[0].status == answers[-1].status == 200


async def test_an_old_signature_is_refused(node, send, monkeypatch):
    wire = node.api(APP).publish_wire("abc")
    await send(wire)
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 1_700_000_000)
        wire = node.api(APP).publish_wire("abc")
    assert (await send(wire))[0].cause == "clock_skew"


async def test_a_quota_is_exact_although_publishes_come_together(node, send):
    answers = await send(*[node.api(METERED).publish_wire("abc")] * 20)
    assert sorted(each.status for each in answers) == [200] * 5 + [429] * 15


async def test_a_fault_of_ours_closes_the_connections_that_waited(node, send, closing, monkeypatch):
    wire, sock = node.api(APP).publish_wire("abc"), closing(await RawSocket.open(node.address))
    await send(wire)
    monkeypatch.setattr(Hub, "publish", lambda *_: 1 / 0)
    await sock.write(wire)
    assert await sock.read_to_end() == b""
