"""A WebSocket echo server on keepwire's connection layer, which is what Autobahn expects. Prints its port."""

import asyncio
import socket
from functools import partial

from keepwire.net import frames
from keepwire.net.http_link import HttpLink, Switch
from keepwire.net.listener import Listener
from keepwire.net.reactor import Reactor
from keepwire.net.scheduler import Scheduler
from keepwire.net.websocket import WebSocket
from keepwire.settings.server import Settings

SWITCH = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %b\r\n\r\n"


class Echo:
    def __init__(self, key, stream, early):
        self.stream, link = stream, WebSocket(stream)
        link.receiver = self
        stream.write(SWITCH % frames.accept_key(key))
        link.on_data(early)

    def on_message(self, payload, is_text):
        self.stream.write(frames.encode(payload, frames.TEXT if is_text else frames.BINARY))

    def on_heartbeat(self):
        return True

    def _ignore(self, *_):
        pass

    on_error = on_timer = on_closing = on_closed = resume = _ignore


class Router:
    def route(self, request, respond):
        respond(Switch(partial(Echo, request.head.headers[b"sec-websocket-key"])))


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
