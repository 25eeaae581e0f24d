"""What one client or tenant can ask for at once is bounded, however valid each request is."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from keepwire.hub.broker import Event
from keepwire.net.outbox import WRITE_SIZE, Latest
from keepwire.protocol.inbound import Resume
from keepwire.protocol.signing import sign
from tests.snapshot.scene import APP, HANDSHAKE, Peer, frame, message, node_in
from tests.support.waiting import eventually

KEPT = [{"match": "kept*", "history": 100}]


@pytest.fixture
async def start(tmp_path):
    """A worker in this process, so that its tables can be seen. Calling it again restarts it."""
    async with AsyncExitStack() as stack:

        async def start(app=None, **settings):
            await stack.aclose()
            node = await stack.enter_async_context(node_in(tmp_path, apps=[APP | (app or {})], **settings))
            await node.backend.open()
            node.start()
            node.peer = lambda: Peer(node, stack)
            node.policy = node.directory.by_id["1"]
            return node

        yield start


async def client_of(node):
    peer = node.peer()
    await peer.say(HANDSHAKE, b"connection_established")
    peer.session = node.reactor.connections[peer.fd]
    return peer


async def publish(node, *channels):
    done = asyncio.get_running_loop().create_future()
    events = [Event(channel, "e", "data") for channel in channels]
    node.backend.publish(node.hub.space(node.policy), events, None, done.set_result)
    return await done


async def test_pipelined_requests_are_answered_only_as_fast_as_they_are_read(start):
    node = await start()
    node.gateway.add_on = b"x" * 10_000
    peer = node.peer()
    await peer.say(b"GET /keepwire.js HTTP/1.1\r\n\r\n" * 500 + b"GET /last HTTP/1.1\r\n\r\n")
    await eventually(lambda: node.reactor.backlog.size)
    assert node.reactor.backlog.size < 2 * WRITE_SIZE
    assert (await peer.say(b"", until=b"no GET /last")).count(b"200 OK") == 500


async def test_hopping_in_and_out_of_a_large_presence_channel_is_soon_a_violation(start):
    node = await start()
    hopper, data = await client_of(node), '{"user_id":"7"}'
    space = hopper.session.space
    channel = space.open("presence-hall")
    channel.subscribers |= {
        type("Absent", (), {"direct": -1, "queue": lambda *_: None})(): None for _ in range(5000)
    }
    auth = "key:" + sign("secret", f"{hopper.session.socket_id}:presence-hall:{data}")
    hop = message("pusher:subscribe", {"channel": "presence-hall", "auth": auth, "channel_data": data})
    hop += message("pusher:unsubscribe", {"channel": "presence-hall"})
    heard = await hopper.say(hop * 13, until=b"4301")
    assert 9 <= heard.count(b"subscription_succeeded") <= 11


async def test_an_app_has_only_so_many_subscriptions(start):
    node = await start({"max_subscriptions": 1})
    first, second = await client_of(node), await client_of(node)
    await first.say(message("pusher:subscribe", {"channel": "a"}), b"succeeded")
    await second.say(message("pusher:subscribe", {"channel": "b"}), b"max_subscriptions")
    assert list(first.session.space.channels) == ["a"]


async def test_unfinished_messages_share_a_budget_that_is_given_back(start):
    node = await start(inbox_budget="50KB")
    first, second = await client_of(node), await client_of(node)
    unfinished = frame(b" " * 60_000)[:40_000]
    await first.say(unfinished)
    await eventually(lambda: node.reactor.half_read_size == 40_000)
    await second.say(unfinished, until=b"too many large messages")
    assert not first.session.closing
    for peer in (first, second):
        peer.socket.close()
    await eventually(lambda: node.reactor.half_read_size == 0)


async def test_the_latest_event_replaces_a_queued_one_even_in_a_crowded_outbox(start):
    node = await start(outbox_size="100KB")
    session = (await client_of(node)).session
    for each in (b"x" * 100_000, Latest.of(b"old", "tick"), b"y" * 90_000, Latest.of(b"new", "tick")):
        session.write(each)
    assert list(session.outbox.frames) == [b"y" * 90_000, b"new"]


async def test_history_forgets_emptied_channels_as_fast_as_new_ones_come(start):
    node = await start({"channels": KEPT, "max_history_size": "100KB"})
    node.backend.log.retention.sweep = lambda: node.backend.log.retention._due
    for batch in range(50):
        await publish(node, *(f"kept-{batch}-{n}" for n in range(100)))
    await eventually(lambda: node.backend.history_size("1") <= 100 * 1024)


async def test_many_readers_of_different_channels_each_wait_for_one_load(start):
    node = await start({"channels": KEPT})
    channels = [f"kept-{n}" for n in range(500)]
    await publish(node, *channels)
    node = await start({"channels": KEPT})
    pages, reads, read = [], [], node.backend.log.read
    node.backend.log.read = lambda *args: (reads.append(args), read(*args))
    for channel in channels:
        node.backend.history(node.hub.space(node.policy), channel, 0, 10, pages.append)
    await eventually(lambda: len(pages) == 500)
    assert all(len(page.events) == 1 for page in pages) and len(reads) == 1000


async def test_events_that_passed_while_history_was_off_are_not_called_recovered(start):
    async def with_rules(rules):
        node = await start({"channels": rules})
        position = node.backend.log.position("1", "kept")
        await eventually(lambda: node.backend.log.shelves["1"].rules == node.policy.history_rules)
        return node, position

    _, position = await with_rules(KEPT)
    node, _ = await with_rules(KEPT)
    assert node.backend.log.can_resume(node.policy, "kept", Resume(*position))
    await with_rules([])
    node, _ = await with_rules(KEPT)
    assert not node.backend.log.can_resume(node.policy, "kept", Resume(*position))


async def test_a_damaged_history_file_stops_only_channels_with_history(start, tmp_path):
    node = await start({"channels": KEPT})
    await publish(node, *(f"kept-{n}" for n in range(2000)))
    await node.backend.close()
    with (tmp_path / "history-0.db").open("r+b") as file:
        os.pwrite(file.fileno(), bytes(8192), 20 * 4096)
    node = await start({"channels": KEPT})
    assert (await publish(node, "kept-1")).status == 503
    assert await publish(node, "plain") is None
