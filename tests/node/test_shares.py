"""What one tenant fills is taken from that tenant, and given back when it leaves."""

import asyncio
import gc
import os
import re
import socket
from itertools import product

import pytest

from keepwire.hub.broker import Event
from keepwire.hub.channel import Channel
from keepwire.net import fanout, scheduler
from keepwire.net.http import parse_head
from keepwire.net.http_link import HttpLink
from keepwire.net.share import Share
from keepwire.net.stream import Stream
from keepwire.net.websocket import WebSocket
from keepwire.protocol.signing import sign
from keepwire.pusher.session import Session
from keepwire.tenants.policy import Refusal
from tests.support.waiting import eventually
from tests.support.worker import APP, handshake, message, publish_request

OTHER = {"id": "2", "key": "other", "secret": "secret"}


def join(peer, channel, user_id, info=""):
    data = f'{{"user_id":"{user_id}","user_info":{{"about":"{info}"}}}}'
    auth = "key:" + sign("secret", f"{peer.session.socket_id}:{channel}:{data}")
    return message("pusher:subscribe", {"channel": channel, "auth": auth, "channel_data": data})


async def test_a_tenant_at_its_part_of_the_memory_is_refused_while_another_is_served(start):
    node = await start(apps=[APP, OTHER])
    node.hub.apps.memory.limit = 100_000
    greedy = await node.client()
    subscribes = b"".join(message("pusher:subscribe", {"channel": f"c{n}"}) for n in range(100))
    await greedy.say(subscribes, b"all of the server's memory")
    await node.peer().say(handshake(), b"X-Keepwire-Cause: memory_budget")
    await (await node.client("other")).say(message("pusher:subscribe", {"channel": "a"}), b"succeeded")
    assert 80_000 < node.hub.apps.memory.used < 100_000


async def test_a_neighbours_client_is_not_closed_for_outboxes_that_another_tenant_filled(start):
    node = await start(apps=[APP, OTHER], outbox_budget="1MB")
    stalled, neighbour = [await node.client() for _ in range(20)], await node.client("other")
    for peer in (*stalled, neighbour):
        await peer.say(message("pusher:subscribe", {"channel": "a"}), b"succeeded")
    for _ in range(3):  # It is further behind than any one of the others will be.
        await node.peer().say(b"".join(publish_request("a", "x" * 100_000, app=OTHER)), b"200 OK")
    await node.publish("a", data="x" * 100_000)
    await eventually(lambda: node.scheduler.idle)
    assert 10 < sum(peer.stream.closing for peer in stalled) < 20 and not neighbour.stream.closing


async def test_a_crowd_waits_for_members_who_read_and_all_get_in(start):
    node = await start(outbox_budget="8MB")
    crowd = [await node.client() for _ in range(60)]

    async def member(number, peer):
        heard = await peer.say(join(peer, "presence-hall", number, "x" * 9000), b"succeeded")
        while heard.count(b"about") < len(crowd):
            heard += await peer.say(b"", b"about")

    await asyncio.gather(*map(member, range(len(crowd)), crowd))
    assert node.scheduler.counters["paced_joins"] and not node.app.monitor.counters.slow_disconnects
    assert len(node.app.channels["presence-hall"].members) == 60


async def test_a_retry_of_a_large_publish_sends_just_the_parts_that_were_left_out(start, monkeypatch):
    node, sent = await start(), []
    events, real = [Event(f"c{n}", "e", "x" * 100_000) for n in range(10)], node.broker.publish
    monkeypatch.setattr(node.broker, "_deliver", lambda app, part: sent.extend(each.channel for each in part))

    def fail_later(app, part, key, done):
        real(app, part, key, done) if len(sent) < 4 else done(Refusal("away", "it is away", 503))

    async def publish():
        answer = asyncio.get_running_loop().create_future()
        node.hub.publish(node.app, events, "key", answer.set_result)
        return await answer

    monkeypatch.setattr(node.broker, "publish", fail_later)
    assert (await publish()).message == "it is away; the first 4 of its 10 events were published"
    monkeypatch.setattr(node.broker, "publish", real)
    assert await publish() is None and await publish() is None
    assert sent == [event.channel for event in events]


@pytest.mark.parametrize(
    "flood", [b"GET /up HTTP/1.1\r\n\r\n", b"".join(publish_request("a b", ""))], ids=["keyless", "signed"]
)
async def test_pipelining_from_one_address_leaves_room_for_a_back_end_there(start, monkeypatch, flood):
    node, routed = await start(apps=[APP, OTHER]), []
    route = node.router.route
    monkeypatch.setattr(node.router, "route", lambda *given: (routed.append(given[0].target), route(*given)))
    publish, ahead = node.hub.publish, []
    monkeypatch.setattr(node.hub, "publish", lambda *given: (ahead.append(len(routed)), publish(*given)))
    began = scheduler.monotonic()  # Each request takes 25 µs, whatever the machine's speed and load.
    monkeypatch.setattr(scheduler, "monotonic", lambda: began + 25e-6 * len(routed))
    for _ in range(40):
        peer = node.peer()
        with socket.socket(fileno=os.dup(peer.fd)) as theirs:  # So that no answer has to wait.
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
        await peer.say(flood * 150)
    await node.peer().say(b"".join(publish_request("a", "", app=OTHER)), b"200 OK")
    assert ahead[0] < 40 * 150 // 2


@pytest.mark.parametrize(
    ("request_", "entries"),
    [
        (
            b"POST /x HTTP/1.1\r\nContent-Length: 1\r\n%b\r\n"
            % b"".join(b"%d:\r\n" % n for n in range(1500)),
            1500,
        ),
        (b"POST /x HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 150, 150),
    ],
    ids=["headers", "chunks"],
)
async def test_an_unfinished_request_is_charged_for_what_parsing_it_keeps(start, request_, entries):
    node = await start()
    await node.peer().say(request_)
    assert await eventually(lambda: node.reactor.streams.unfinished_requests.used) > 128 * entries


async def test_strangers_at_many_addresses_give_way_before_a_tenant(start):
    node = await start(inbox_budget="200KB")
    back_end, request = node.peer(), b"".join(publish_request("a", "x" * 60_000))
    await back_end.say(request[:-1])
    for number in range(30):
        await node.peer(address=f"192.0.2.{number}").say(b"GET / HTTP/1.1\r\nX: " + b"x" * 10_000)
    await eventually(lambda: node.router.refusals["inbox_budget"] >= 10)
    await back_end.say(request[-1:], b"200 OK")


@pytest.mark.parametrize("header", ["", "Idempotency-Key: k\r\n"], ids=["short way", "long way"])
async def test_requests_that_would_hold_up_an_upgrade_are_refused_without_effect(start, monkeypatch, header):
    node = await start()
    peer, turns, request = node.peer(), [], b"".join(publish_request("a", "", header))
    parse_head(request)  # So that its head is a known one.
    node.app.share.clock = 1e9  # It is overdrawn, so the request must wait its turn.
    with monkeypatch.context() as patch:
        soon = Share.soon
        patch.setattr(
            Share, "soon", lambda it, step: turns.append(step) if it is node.app.share else soon(it, step)
        )
        await peer.say(request)
        await eventually(lambda: turns)
    node.pause()
    node.scheduler.paused_at -= 1
    turns[0]()
    assert b"503" in await peer.say(b"", b"the server is upgrading") and not node.app.monitor.counters.events


async def test_an_idempotency_key_keeps_its_owner_through_a_restart(start):
    kept = {"channels": [{"match": "kept", "history": 5}]}
    await (
        (await start(kept))
        .peer()
        .say(b"".join(publish_request("kept", "", "Idempotency-Key: k\r\n")), b"200 OK")
    )
    assert list((await start(kept)).broker.keys.budget.held) == ["app:1"]


async def test_publishes_gather_during_a_long_fan_out_and_keep_their_order_across_channels(
    start, monkeypatch
):
    monkeypatch.setattr(fanout, "_WRITERS_A_STEP", 1)
    monkeypatch.setattr(scheduler, "_TURN", 0.000_001)
    monkeypatch.setattr(scheduler, "_CREDIT", 60)
    node, sealed, write = await start(), [], fanout.Fanout._write_batch
    monkeypatch.setattr(
        fanout.Fanout, "_write_batch", lambda *given: (sealed.append(len(given[2].frames)), write(*given))[1]
    )
    peers, back_end = [await node.client() for _ in range(60)], node.peer()
    for peer, channel in product(peers, "ab"):
        await peer.say(message("pusher:subscribe", {"channel": channel}), b"succeeded")
    reading = [asyncio.create_task(peer.say(b"", b"<39>")) for peer in peers]
    for number, channel in enumerate("aaaaaaabab" * 4):
        await back_end.say(b"".join(publish_request(channel, f"<{number}>")), b"200 OK")
    for heard in await asyncio.gather(*reading):
        assert list(map(int, re.findall(rb"<(\d+)>", heard))) == list(range(40))
    assert max(sealed) > 1


@pytest.fixture
def no_collector():
    gc.disable()
    gc.freeze()  # Which also hides what earlier tests have left.
    yield
    gc.unfreeze()
    gc.enable()


async def test_whatever_has_closed_is_freed_without_the_collector_and_leaves_every_budget(
    start, no_collector
):
    """worker/heap.py freezes old objects, so a cycle among these would be a leak."""
    node = await start({"channels": [{"match": "kept", "history": 5}]})
    peers = [await node.client() for _ in range(3)]
    for number, peer in enumerate(peers):
        user = f'{{"id":"{number}","watchlist":["0","9"]}}'
        auth = "key:" + sign("secret", f"{peer.session.socket_id}::user::{user}")
        await peer.say(message("pusher:signin", {"auth": auth, "user_data": user}), b"watchlist_events")
        await peer.say(join(peer, "presence-room", number), b"succeeded")
        await peer.say(message("pusher:subscribe", {"channel": "kept"}), b'"epoch"')
        await peer.say(message("pusher:subscribe", {"channel": "private-unsigned"}), b"AuthError")
    for request, answer in [
        (b"".join(publish_request("kept", "x" * 50_000)), b"200 OK"),
        (b"".join(publish_request("no such name", "")), b"400 Bad"),
        (b"".join(publish_request("kept", "x" * 50_000))[:-1], b""),
        (b"GET /nowhere HTTP/1.1\r\n\r\n", b"404"),
        (b"nonsense\r\n\r\n", b"400 Bad"),
        (handshake("unknown"), b"4001"),
    ]:
        peers.append(node.peer())
        await peers[-1].say(request, answer)
    while peers:
        peers.pop().socket.close()
    del peer
    await eventually(lambda: not node.reactor.streams.by_fd and node.idle)

    kinds = {Stream, HttpLink, WebSocket, Session, Channel}
    assert [each for each in gc.get_objects() if type(each) in kinds] == []
    budgets = node.shares.report()["budgets"]
    assert [budgets[part]["used"] for part in ("tables", "outboxes", "requests", "messages")] == [0] * 4
    assert not node.reactor.streams.descriptors.used
