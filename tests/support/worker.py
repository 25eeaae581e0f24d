"""A worker on the test's own event loop, so that its tables can be seen, and sockets that talk to it."""

import asyncio
import json
import os
import socket
import time
from contextlib import asynccontextmanager

from keepwire.hub.broker import Event
from keepwire.net.http_link import HttpLink
from keepwire.protocol.signing import signed_query
from keepwire.settings.server import Settings
from keepwire.worker.node import Node
from tests.support.waiting import PATIENCE

APP = {"id": "1", "key": "key", "secret": "secret"}


def handshake(key="key"):
    return (
        b"GET /app/%b?protocol=7 HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    ) % key.encode()


def frame(payload, first=0x81):
    size = bytes([0x80 | len(payload)]) if len(payload) < 126 else b"\xfe" + len(payload).to_bytes(2)
    return bytes([first]) + size + bytes(4) + payload


def message(event, data, **fields):
    return frame(json.dumps({"event": event, "data": data, **fields}).encode())


def publish_request(channel, data, headers="", app=APP):
    """Its head and its body."""
    path, body = (
        f"/apps/{app['id']}/events",
        json.dumps({"name": "e", "channel": channel, "data": data}).encode(),
    )
    query = signed_query("POST", path, body, app["key"], app["secret"], time.time())
    return f"POST {path}?{query} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode(), body


@asynccontextmanager
async def node_in(folder, **settings):
    """Not yet open. At its end it closes its descriptors and tells no peer, as if it had handed over."""
    (folder / "run").mkdir(exist_ok=True)
    node = Node(Settings.model_validate({"data_dir": folder, "apps": [APP]} | settings), 0, ())
    try:
        yield node
    finally:
        for stream in tuple(node.reactor.streams.by_fd.values()):
            os.close(stream.detach())
        await node.close()


class Peer:
    """The client's end of a socket, whose other end `node` serves. That end takes few bytes at a time."""

    def __init__(self, node, stack, address="192.0.2.7"):
        self.socket, theirs = socket.socketpair()
        stack.callback(self.socket.close)
        self.socket.setblocking(False)
        theirs.setblocking(False)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.fd = theirs.detach()
        if node:
            self.stream = node.reactor.streams.open(self.fd, address)
            HttpLink.accept(node.router, self.stream)
            self.stream.expect_input()

    @property
    def session(self):
        return self.stream.handler.receiver

    async def say(self, data, until=b""):
        loop, heard = asyncio.get_running_loop(), b""
        await loop.sock_sendall(self.socket, data)
        while until not in heard:
            more = await asyncio.wait_for(loop.sock_recv(self.socket, 65536), PATIENCE)
            assert more, heard
            heard += more
        return heard


class Visible:
    """A running node, with shortcuts for its first app. Any other attribute is the node's."""

    def __init__(self, node, stack):
        self._node, self._stack = node, stack
        self.policy = next(iter(node.directory))
        self.app = node.hub.apps.of(self.policy)

    def __getattr__(self, name):
        return getattr(self._node, name)

    def peer(self, **options):
        return Peer(self._node, self._stack, **options)

    async def client(self, key="key"):
        peer = self.peer()
        await peer.say(handshake(key), b"connection_established")
        return peer

    async def publish(self, *channels, data="data"):
        """None, or the refusal."""
        done = asyncio.get_running_loop().create_future()
        self.hub.publish(self.app, [Event(channel, "e", data) for channel in channels], None, done.set_result)
        return await done
