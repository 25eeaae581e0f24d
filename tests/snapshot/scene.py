"""A worker, in this process, with something in every piece of state that an upgrade must carry.

`python -m tests.snapshot.scene FILE` records its snapshot. Do that once for each new format.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from keepwire.limits.overload import Shed
from keepwire.protocol.signing import sign, signed_query
from keepwire.pusher.visitor import Visitor
from keepwire.settings.server import Settings
from keepwire.worker.capture import Capture
from keepwire.worker.node import Node
from keepwire.worker.restore import Restore
from tests.support.waiting import eventually

APP = {
    "id": "1",
    "key": "key",
    "secret": "secret",
    "account": "acme",
    "auth_deadline": "1h",
    "publish_rate": "1000/h",
    "cache_ttl": "36500d",
    "frame_burst": 2,
    "frame_rate": "1/h",
    "channels": [
        {"match": "kept", "history": 100},
        {"match": "ticks", "when_slow": "latest"},
        {"match": "lossy", "when_slow": "drop"},
    ],
}
HANDSHAKE = (
    b"GET /app/key?protocol=7 HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
# A subscribe in two fragments, of which the old worker gets the first and the start of the second.
FIRST_FRAGMENT, LAST_FRAGMENT = b'{"event":"pusher:subscribe",', b'"data":{"channel":"cache-late"}}'
CUT = 10


def frame(payload, first=0x81):
    size = bytes([0x80 | len(payload)]) if len(payload) < 126 else b"\xfe" + len(payload).to_bytes(2)
    return bytes([first]) + size + bytes(4) + payload


def message(event, data, **fields):
    return frame(json.dumps({"event": event, "data": data, **fields}).encode())


def publish_request(channel, data, headers=""):
    body = json.dumps({"name": "e", "channel": channel, "data": data}).encode()
    query = signed_query("POST", "/apps/1/events", body, "key", "secret", time.time())
    return (
        f"POST /apps/1/events?{query} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode(),
        body,
    )


@asynccontextmanager
async def node_in(folder, **changes):
    settings = Settings.model_validate(
        {"data_dir": folder, "apps": [APP], "accounts": [{"name": "acme"}]} | changes
    )
    node = Node(settings, 0, ())
    try:
        yield node
    finally:
        node.pause()
        for fd in node.reactor.connections:
            os.close(fd)
        node.reactor.connections.clear()
        node.reactor.poller.close()
        await node.backend.close()
        await node.webhooks.close(0)


class Peer:
    def __init__(self, node, stack):
        self.socket, theirs = socket.socketpair()
        stack.callback(self.socket.close)
        self.socket.setblocking(False)
        theirs.setblocking(False)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.fd = theirs.detach()
        if node:
            node.reactor.last_id += 1
            node.reactor.add(Visitor(node.gateway, node.reactor.last_id, self.fd, "192.0.2.7"))

    async def say(self, data, until=b""):
        loop, heard = asyncio.get_running_loop(), b""
        await loop.sock_sendall(self.socket, data)
        while until not in heard:
            more = await asyncio.wait_for(loop.sock_recv(self.socket, 65536), 30)
            assert more, heard
            heard += more
        return heard


@asynccontextmanager
async def scene(folder):
    async with node_in(folder) as node, AsyncExitStack() as stack:
        await node.backend.open()
        node.start()
        member, stalled, back_end, sending, closing = (Peer(node, stack) for _ in range(5))

        async def publish(channel, data, headers=""):
            await back_end.say(b"".join(publish_request(channel, data, headers)), b"200 OK")

        def connection(peer):
            return node.reactor.connections[peer.fd]

        for peer in (member, stalled, closing):
            await peer.say(HANDSHAKE, b"connection_established")
        await publish("cache-late", "remembered", "Idempotency-Key: once\r\n")
        for _ in range(3):
            await publish("kept", "k" * 50_000)

        user, who = '{"id":"7","user_info":{"n":1},"watchlist":["8"]}', connection(member).socket_id
        signed = {"auth": "key:" + sign("secret", f"{who}::user::{user}"), "user_data": user}
        await member.say(message("pusher:signin", signed), b"watchlist_events")
        signed = {"auth": "key:" + sign("secret", f"{who}:presence-room"), "channel": "presence-room"}
        await member.say(message("pusher:subscribe", signed), b"succeeded")
        await member.say(message("pusher:ping", {}) + message("a", {}) + message("b", {}), b"4301")
        await member.say(frame(FIRST_FRAGMENT, 0x01) + frame(LAST_FRAGMENT, 0x80)[:CUT])

        for channel in ("ticks", "lossy"):
            await stalled.say(message("pusher:subscribe", {"channel": channel}), b"succeeded")
        resume = {"epoch": node.backend.log.position("1", "kept").epoch, "seq": 0, "socket_ids": ["1.2"]}
        await stalled.say(message("pusher:subscribe", {"channel": "kept", "resume": resume}))
        await eventually(lambda: connection(stalled).outbox is not None)
        await publish("ticks", "the newest")
        await publish("lossy", "may be lost")
        node.hub.deferring = True
        await stalled.say(message("pusher:unsubscribe", {"channel": "lossy"}))

        head, _ = publish_request("plain", "half sent", "Expect: 100-continue\r\n")
        await sending.say(head, b"100 Continue")
        await back_end.say(b"GET /nowhere HTTP/1.1\r\n\r\n", b"404")
        await eventually(lambda: connection(stalled).waiting and connection(member).inbox)
        connection(member).pinged_at = node.reactor.now
        connection(back_end).set_reading(False)
        connection(closing).dismiss(4009, "goodbye")
        node.reactor.backlog.sweep(node.reactor.now, 5)
        node.reactor.counters["internal_errors"] += 1
        node.gateway.overload.level = Shed.CONNECTS
        node.backend.counts.changed("1", "large", 500)
        node.backend.cache.evicted = node.backend.limiter.evicted = node.backend.log.keys.evicted = 3
        node.pause()
        await eventually(lambda: node.idle)
        yield node


async def restore_into(node, state, fds):
    restore = Restore(node)
    await node.backend.prepare()
    await restore.apply(state, fds, True)
    restore.finish()
    return restore


async def record(path):
    with tempfile.TemporaryDirectory() as folder:
        async with scene(Path(folder)) as node:
            path.write_bytes(Capture(node).final(time.monotonic())[0])


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
