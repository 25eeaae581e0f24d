"""A WebSocket echo server on keepwire's connection layer, which is what Autobahn expects. Prints its port."""

import asyncio
import socket
from functools import partial

from keepwire.net import deflate, frames
from keepwire.net.http_link import HttpLink, Switch
from keepwire.net.listener import Listener
from keepwire.net.reactor import Reactor
from keepwire.net.scheduler import Scheduler
from keepwire.net.websocket import CompressedWebSocket, WebSocket
from keepwire.settings.server import Settings

SWITCH = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %b\r\n"


class Echo:
    def __init__(self, headers, stream, early):
        self.agreed = deflate.agree(headers.get(b"sec-websocket-extensions", b""))
        self.stream, link = stream, (CompressedWebSocket if self.agreed else WebSocket)(stream)
        link.receiver = self
        stream.write(SWITCH % frames.accept_key(headers[b"sec-websocket-key"]) + self.agreed + b"\r\n")
        link.on_data(early)

    def on_message(self, payload, is_text):
        frame = (deflate.encode if self.agreed else frames.encode)(payload)
        self.stream.write(frame if is_text else bytes([frame[0] ^ frames.TEXT ^ frames.BINARY]) + frame[1:])

    def on_heartbeat(self):
        return True

    def _ignore(self, *_):
        pass

    on_error = on_timer = on_closing = on_closed = resume = _ignore


class Router:
    def take_usual(self, link, data):
        return False

    def route(self, request, respond):
        respond(Switch(partial(Echo, request.head.headers)))


async def main():
    reactor = Reactor(Settings(max_message_size="1MB"), Scheduler())
    sock = socket.create_server(("127.0.0.1", 0))
    sock.setblocking(False)
    Listener(reactor, sock, partial(HttpLink.accept, Router()))
    reactor.start()
    print(sock.getsockname()[1], flush=True)
    while True:
        await asyncio.sleep(0.1)
        reactor.tick()


if __name__ == "__main__":
    asyncio.run(main())
