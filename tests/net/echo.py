"""A WebSocket echo server on keepwire's connection layer, which is what Autobahn expects. Prints its port."""

import asyncio
import socket
from functools import partial

from keepwire.net import frames
from keepwire.net.http_connection import HttpConnection
from keepwire.net.listener import Listener
from keepwire.net.reactor import Reactor
from keepwire.net.websocket import WebSocket
from keepwire.settings.server import Settings

SWITCH = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %b\r\n\r\n"


class Echo(WebSocket):
    def on_message(self, payload, is_text):
        self.write(frames.encode(payload, frames.TEXT if is_text else frames.BINARY))


class Handshake(HttpConnection):
    def on_request(self, head, target, body):
        echo = Echo(self.reactor, self.id, self.fd, self.address)
        echo.on_data(
            self.hand_socket_to(echo, SWITCH % frames.accept_key(head.headers[b"sec-websocket-key"]))
        )


async def main():
    reactor = Reactor(Settings(max_message_size="1MB"))
    sock = socket.create_server(("127.0.0.1", 0))
    sock.setblocking(False)
    Listener(reactor, sock, partial(Handshake, reactor))
    reactor.start()
    print(sock.getsockname()[1], flush=True)
    while True:
        await asyncio.sleep(0.1)
        reactor.tick()


if __name__ == "__main__":
    asyncio.run(main())
