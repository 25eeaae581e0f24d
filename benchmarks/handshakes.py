"""Thousands of TLS clients connect at the same moment, while open connections get events."""

import asyncio
import os
import selectors
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import replace

import uvloop

from benchmarks.rig import PinnedServer, Scorecard, begin, show
from keepwire.tools.bench.drills.neighbours.quiet import QuietTenant
from keepwire.tools.bench.subscriber import upgrade_request
from tests.support.tls import client_context

SOURCE = "127.0.0.2"


class Client:
    """Its hello is made beforehand, so that all can be sent at once."""

    def __init__(self, context, request):
        self._in, self.out, self._request = ssl.MemoryBIO(), ssl.MemoryBIO(), request
        self._tls = context.wrap_bio(self._in, self.out)
        self.is_greeted(b"")

    def is_greeted(self, data):
        self._in.write(data)
        with suppress(ssl.SSLWantReadError):
            if self._request:
                self._tls.do_handshake()
                self._tls.write(self._request)
                self._request = None
            return b"connection_established" in self._tls.read(4096)
        return False


def storm(target, clients, sockets):
    """Returns how many were greeted."""
    os.nice(19)  # This thread shares a core with the process that measures.
    greeted = 0
    with selectors.DefaultSelector() as waiting:
        for _ in clients:  # From another address than the one whose delay is measured.
            sockets.append(socket.create_connection((target.host, target.port), source_address=(SOURCE, 0)))
        for client, sock in zip(clients, sockets, strict=True):
            sock.sendall(client.out.read())
            waiting.register(sock, selectors.EVENT_READ, client)
        while waiting.get_map() and (ready := waiting.select(10)):
            for (sock, _, _, client), _ in ready:
                data = b""
                with suppress(OSError):
                    data = sock.recv(65536)
                if data and not client.is_greeted(data):
                    sock.sendall(client.out.read())
                else:
                    greeted += bool(data)
                    waiting.unregister(sock)
    return greeted


async def measure(target, plain_port, count, card):
    context, sockets = client_context(), []
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Or the clients would be the limit.
    context.set_ecdh_curve("X25519")  # As browsers do, whatever this machine prefers.
    clients = [Client(context, upgrade_request(target)) for _ in range(count)]
    # On the plain port: it opens connections of its own as it goes, whose handshakes would count as delay.
    with QuietTenant(replace(target, port=plain_port, tls=False), 10) as quiet:
        for seconds in (0.5, 3):
            await quiet.start()
            await asyncio.sleep(seconds)
            baseline = await quiet.stop()
        await quiet.start()
        began = time.monotonic()
        greeted = await asyncio.to_thread(storm, target, clients, sockets)
        show("seconds until all were connected", time.monotonic() - began)
        seen = await quiet.stop()
    for sock in sockets:
        sock.close()
    card.at_least("clients connected", greeted, count)
    show("open connections' p99 before, ms", baseline.latency.ms(99))
    show("open connections' p99, ms", seen.latency.ms(99))
    card.at_most(
        "their longest delay, less the usual one, ms", seen.latency.ms(100) - baseline.latency.ms(50), 20
    )
    card.faultless(seen)


if __name__ == "__main__":
    options, card = begin(__doc__, connections=10_000), Scorecard()
    with PinnedServer(tls=True) as server:
        uvloop.run(measure(server.target(), server.port, options.connections, card))
    card.exit()
