"""The worker's periodic steps do not depend on each other."""

import pytest

from keepwire.net.stream import Stream
from tests.support.redis import Redis
from tests.support.waiting import eventually
from tests.support.worker import handshake, message


async def stalled_subscriber(node):
    peer = await node.client()
    await peer.say(message("pusher:subscribe", {"channel": "feed"}), b"succeeded")
    await node.publish("feed", data="x" * 50_000)
    await eventually(lambda: peer.stream.outbox is not None)
    return peer


@pytest.mark.slow
async def test_a_handshake_behind_unread_answers_keeps_its_outbox_under_the_write_timeout(start):
    with Redis() as redis:
        node = await start({"max_connections": 10}, redis=redis.url, write_timeout=0.2)
        for count in (900, 100):  # The handshake is read after the answers have stalled, or before.
            peer = node.peer()
            await peer.say(b"GET /up HTTP/1.1\r\n\r\n" * count + handshake())
            await eventually(lambda peer=peer: peer.stream.fd < 0)
        subscriber = await stalled_subscriber(node)
        await eventually(lambda: subscriber.stream.fd < 0)
        assert not node.reactor.streams.backlog.outboxes
        assert node.scheduler.counters["internal_errors"] == 0


async def test_a_step_that_fails_stops_neither_the_other_steps_nor_other_streams(start, monkeypatch):
    node = await start(write_timeout=0.2)
    broken, check, swept = await stalled_subscriber(node), Stream.check_progress, []
    monkeypatch.setattr(
        Stream, "check_progress", lambda it, now: 1 / 0 if it is broken.stream else check(it, now)
    )
    monkeypatch.setattr(node.webhooks, "tick", lambda now: 1 / 0)
    monkeypatch.setattr(node.broker, "sweep", lambda: swept.append(True))
    other = await stalled_subscriber(node)
    await eventually(lambda: other.stream.fd < 0 and swept)
    assert node.scheduler.counters["internal_errors"] > 2
