"""A worker, in this process, with something in every piece of state that an upgrade must carry.

`python -m tests.snapshot.scene FILE` records its snapshot. Do that once for each new format.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from keepwire.hub.state import dismiss
from keepwire.limits.overload import Overload, Shed
from keepwire.protocol.signing import sign
from keepwire.worker.capture import Capture
from keepwire.worker.restore import Restore
from tests.support import worker
from tests.support.services import free_port
from tests.support.waiting import eventually
from tests.support.worker import Peer, frame, handshake, message, publish_request

APP = worker.APP | {
    "account": "acme",
    "auth_deadline": "1h",
    "publish_rate": "1000/h",
    "address_rate": "1000/h",
    "cache_ttl": "36500d",
    "frame_burst": 2,
    "frame_rate": "1/h",
    "channels": [
        {"match": "kept", "history": 100},
        {"match": "ticks", "when_slow": "latest"},
        {"match": "cache-named", "cache_by_name": True},
        {"match": "lossy", "when_slow": "drop"},
    ],
    "webhooks": [{"url": f"http://127.0.0.1:{free_port()}/"}],  # Nobody listens, so deliveries wait.
}
# A subscribe in two fragments, of which the old worker gets the first and the start of the second.
FIRST_FRAGMENT, LAST_FRAGMENT = b'{"event":"pusher:subscribe",', b'"data":{"channel":"cache-late"}}'
CUT = 10


def node_in(folder, **changes):
    settings = {"apps": [APP], "accounts": [{"name": "acme"}], "webhook_leave_delay": "1h"}
    return worker.node_in(folder, **settings | changes)


@asynccontextmanager
async def scene(folder, **changes):
    """It ends frozen, as the old worker is when it sends its last batch."""
    async with node_in(folder, **changes) as node, AsyncExitStack() as stack:
        await node.open()
        await _serve_clients(node, *(Peer(node, stack) for _ in range(5)))
        Peer(node, stack)  # It has not said whose it is.
        await _use_webhooks(node)
        list(node.reactor.streams.backlog.sample(6))
        node.scheduler.counters["internal_errors"] += 1
        node.meter.add(node.directory.by_id["1"], "samples", 3)
        if not node.settings.redis:
            broker = node.broker
            broker.counts.changed("1", "large", 500)
            broker.cache.evicted = broker.limiter.evicted = broker.keys.evicted = 3
        node.broker.handover.begin()
        node.pause()
        shedding, share = node.gateway.shedding, node.hub.apps["1"].share
        shedding.tenants[share] = Overload(shedding.everyone.max_lag)
        shedding.everyone.level, shedding.tenants[share].level = Shed.CONNECTS, Shed.READS
        yield node


async def _serve_clients(node, member, stalled, back_end, sending, closing):
    async def publish(channel, data, headers=""):
        await back_end.say(b"".join(publish_request(channel, data, headers)), b"200 OK")

    for peer in (member, stalled, closing):
        await peer.say(handshake(), b"connection_established")
    await publish("cache-late", "remembered", "Idempotency-Key: once\r\n")
    await publish("cache-named", "by its name")
    for _ in range(3):
        await publish("kept", "k" * 50_000)

    user, who = '{"id":"7","user_info":{"n":1},"watchlist":["8"]}', member.session.socket_id
    signed = {"auth": "key:" + sign("secret", f"{who}::user::{user}"), "user_data": user}
    await member.say(message("pusher:signin", signed), b"watchlist_events")
    signed = {"auth": "key:" + sign("secret", f"{who}:presence-room"), "channel": "presence-room"}
    await member.say(message("pusher:subscribe", signed), b"succeeded")
    await member.say(message("pusher:ping", {}) + message("a", {}) + message("b", {}), b"4301")
    await member.say(frame(FIRST_FRAGMENT, 0x01) + frame(LAST_FRAGMENT, 0x80)[:CUT])

    await closing.say(message("pusher:subscribe", {"channel": "cache-empty"}), b"cache_miss")
    await closing.say(message("pusher:subscribe", {"channel": "kept"}), b"succeeded")
    for channel in ("ticks", "lossy"):
        await stalled.say(message("pusher:subscribe", {"channel": channel}), b"succeeded")
    resume = {"epoch": stalled.session.app.channels["kept"].position.epoch, "seq": 0, "socket_ids": ["1.2"]}
    await stalled.say(message("pusher:subscribe", {"channel": "kept", "resume": resume}))
    await eventually(lambda: stalled.stream.outbox is not None)
    await publish("ticks", "the newest")
    await publish("lossy", "may be lost")
    await eventually(lambda: b"may be lost" in b"".join(stalled.stream.outbox.frames))
    node.hub.deferring = True
    await stalled.say(message("pusher:unsubscribe", {"channel": "lossy"}))

    head, body = publish_request("plain", "half sent" * 5000, "Expect: 100-continue\r\n")
    await sending.say(head, b"100 Continue")
    await sending.say(body[:-1])
    await back_end.say(b"GET /nowhere HTTP/1.1\r\n\r\n", b"404")
    await eventually(lambda: stalled.session.waiting and member.stream.handler.inbox)
    await eventually(lambda: len(sending.stream.handler.inbox) > len(body))
    member.session.pinged_at = node.scheduler.now
    back_end.stream.set_reading(False)
    dismiss(closing.session.link, 4009, "goodbye")
    await eventually(lambda: node.idle)


async def _use_webhooks(node):
    webhooks, policy = node.webhooks, node.directory.by_id["1"]
    await eventually(lambda: webhooks.counters("1")["failed_attempts"])
    await webhooks.settle(10)
    await webhooks.pause()
    webhooks.presence(policy, "late", None, True)
    webhooks.presence(policy, "gone", None, False)
    webhooks.emit(policy, {"name": "cache_miss", "channel": "cache-other"})


async def restore_into(node, state, fds):
    restore = Restore(node)
    await node.broker.handover.prepare()
    await restore.apply(state, fds, True)
    restore.finish()
    return restore


async def record(path):
    with tempfile.TemporaryDirectory() as folder:
        async with scene(Path(folder)) as node:
            path.write_bytes(Capture(node).final(time.monotonic())[0])


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
