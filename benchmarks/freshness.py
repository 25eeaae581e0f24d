"""A ticker with when_slow = "latest", and a client that reads a quarter of it: how old is what it reads?

Every way to the server is measured at once, over TLS, on the same channel.
"""

import asyncio
import json
import re
import socket
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from benchmarks.rig import PinnedServer, begin, show
from tests.support.caddy import caddy
from tests.support.client import frame, handshake
from tests.support.nginx import nginx
from tests.support.server import APP
from tests.support.tls import client_context

SUBSCRIBE = frame(json.dumps({"event": "pusher:subscribe", "data": {"channel": "ticker"}}))


def subscribed(port):
    plain = socket.socket()
    # On loopback, the client's own buffer would otherwise stand in for a very long network.
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
    plain.settimeout(20)
    plain.connect(("127.0.0.1", port))
    client = client_context().wrap_socket(plain, server_hostname="localhost")
    for request, answer in ((handshake(APP), b"established"), (SUBSCRIBE, b"succeeded")):
        client.sendall(request)
        while answer not in (received := client.recv(4096)):
            assert received, "the connection was closed"
    return client


def read_slowly(client, seconds, rate):
    """The age, in seconds, of the last event that it read."""
    start, count, tail = time.monotonic(), 0, b""
    while (now := time.monotonic()) < start + seconds:
        received = client.recv(4096)
        assert received, "the connection was closed"
        count, tail = count + len(received), tail[-65_536:] + received
        time.sleep(max(0, start + count / rate - now))
    return time.monotonic() - float(re.findall(rb"at ([\d.]+) ", tail)[-1])


async def measure(server, clients, options):
    rate = options.rate * options.size / 4
    reading = asyncio.gather(
        *(asyncio.to_thread(read_slowly, each, options.seconds, rate) for each in clients)
    )
    due = time.monotonic()
    while not reading.done():
        await server.api().publish("ticker", data=f"at {time.monotonic():.3f} ".ljust(options.size, "x"))
        due += 1 / options.rate
        await asyncio.sleep(due - time.monotonic())
    return reading.result()


if __name__ == "__main__":
    options = begin(__doc__, seconds=30.0, rate=100.0, size=2000)
    with ExitStack() as stack:
        path = f"{stack.enter_context(TemporaryDirectory())}/keepwire.sock"
        apps = [APP.config(when_slow="latest")]
        server = stack.enter_context(
            PinnedServer(tls=True, apps=apps, listen=[f"unix:{path}"], ping_interval=600)
        )
        upstream = f"127.0.0.1:{server.port}"
        ports = {
            "direct": int(server.tls_address.rpartition(":")[2]),
            "nginx": stack.enter_context(nginx(server.port)),
            "nginx, to a Unix socket": stack.enter_context(
                nginx(server.port, changes={upstream: f"unix:{path}"})
            ),
            "nginx, without sndbuf": stack.enter_context(nginx(server.port, changes={" sndbuf=16k": ""})),
            "Caddy": stack.enter_context(caddy(server.port)),
        }
        clients = [stack.enter_context(subscribed(port)) for port in ports.values()]
        for way, age in zip(ports, asyncio.run(measure(server, clients, options)), strict=True):
            show(f"age after {options.seconds:g} s, in seconds: {way}", age)
