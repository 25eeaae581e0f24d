"""What one client or tenant can ask for at once is bounded, however valid each request is."""

import os

from keepwire.net.outbox import WRITE_SIZE, Latest
from keepwire.protocol.inbound import Resume
from keepwire.protocol.signing import sign
from tests.support.fake_link import FakeLink
from tests.support.waiting import eventually
from tests.support.worker import frame, message

KEPT = [{"match": "kept*", "history": 100}]


async def test_pipelined_requests_are_answered_only_as_fast_as_they_are_read(start):
    node = await start()
    node.router.add_on = b"x" * 10_000
    peer = node.peer()
    await peer.say(b"GET /keepwire.js HTTP/1.1\r\n\r\n" * 500 + b"GET /last HTTP/1.1\r\n\r\n")
    await eventually(lambda: node.reactor.streams.backlog.budget.used)
    assert node.reactor.streams.backlog.budget.used < 2 * WRITE_SIZE
    assert (await peer.say(b"", until=b"no GET /last")).count(b"200 OK") == 500


async def test_hopping_in_and_out_of_a_large_presence_channel_is_soon_a_violation(start):
    node = await start()
    hopper, data = await node.client(), '{"user_id":"7"}'
    channel = node.app.open("presence-hall")
    for _ in range(5000):
        channel.add(FakeLink(node.app.share))
    auth = "key:" + sign("secret", f"{hopper.session.socket_id}:presence-hall:{data}")
    hop = message("pusher:subscribe", {"channel": "presence-hall", "auth": auth, "channel_data": data})
    hop += message("pusher:unsubscribe", {"channel": "presence-hall"})
    heard = await hopper.say(hop * 13, until=b"4301")
    assert 9 <= heard.count(b"subscription_succeeded") < 13  # How many of them depends on timing.


async def test_an_app_has_only_so_many_subscriptions(start):
    node = await start({"max_subscriptions": 1})
    first, second = await node.client(), await node.client()
    await first.say(message("pusher:subscribe", {"channel": "a"}), b"succeeded")
    await second.say(message("pusher:subscribe", {"channel": "b"}), b"max_subscriptions")
    assert list(first.session.app.channels) == ["a"]


async def test_unfinished_messages_share_a_budget_that_is_given_back(start):
    node = await start(inbox_budget="50KB")
    first, second = await node.client(), await node.client()
    unfinished = frame(b" " * 60_000)[:40_000]
    await first.say(unfinished)
    await eventually(lambda: node.reactor.streams.unfinished_messages.used == 40_000)
    await second.say(unfinished[:20_000])
    await first.say(b"", until=b"too many large messages")
    assert not second.stream.closing
    for peer in (first, second):
        peer.socket.close()
    await eventually(lambda: node.reactor.streams.unfinished_messages.used == 0)


async def test_the_latest_event_replaces_a_queued_one_even_in_a_crowded_outbox(start):
    node = await start(outbox_size="100KB")
    stream = (await node.client()).stream
    for each in (b"x" * 100_000, Latest.of(b"old", "tick"), b"y" * 90_000, Latest.of(b"new", "tick")):
        stream.write(each)
    assert list(stream.outbox.frames) == [b"y" * 90_000, b"new"]


async def test_history_forgets_emptied_channels_as_fast_as_new_ones_come(start):
    node = await start({"channels": KEPT, "max_history_size": "100KB"})
    for batch in range(50):
        assert await node.publish(*(f"kept-{batch}-{n}" for n in range(100))) is None
    assert node.app.monitor.counters.events == 5000
    await eventually(lambda: node.broker.history_size("1") <= 100 * 1024)
    assert len(node.broker.store.index.apps["1"].channels) <= 200


async def test_many_readers_of_different_channels_each_wait_for_one_load(start):
    node = await start({"channels": KEPT})
    channels = [f"kept-{n}" for n in range(500)]
    assert await node.publish(*channels) is None
    node = await start({"channels": KEPT})
    pages, reads, read = [], [], node.broker.store._reader.read
    node.broker.store._reader.read = lambda *args: (reads.append(args), read(*args))
    for channel in channels:
        node.broker.history(node.app, channel, 0, 10, pages.append)
    await eventually(lambda: len(pages) == 500)
    assert all(len(page.events) == 1 for page in pages) and len(reads) == 500


async def test_events_that_passed_while_history_was_off_are_not_called_recovered(start):
    async def with_rules(rules):
        node = await start({"channels": rules})
        position = node.broker.store.recoverable(node.policy, "kept").position
        await eventually(lambda: node.broker.store.index.apps["1"].saved_rules == node.policy.history_rules)
        return node, position

    _, position = await with_rules(KEPT)
    node, _ = await with_rules(KEPT)
    assert node.broker.store.recoverable(node.policy, "kept").covers(Resume(*position))
    await with_rules([])
    node, _ = await with_rules(KEPT)
    assert not node.broker.store.recoverable(node.policy, "kept").covers(Resume(*position))


async def test_a_damaged_history_file_stops_only_channels_with_history(start, tmp_path):
    node = await start({"channels": KEPT})
    await node.publish(*(f"kept-{n}" for n in range(2000)))
    await node.broker.close()
    with (tmp_path / "history-0.db").open("r+b") as file:
        os.pwrite(file.fileno(), bytes(8192), 20 * 4096)
    node = await start({"channels": KEPT})
    assert (await node.publish("kept-1")).status == 503
    assert await node.publish("plain") is None
