"""Real proxies in front: nginx and Caddy ending TLS, and nginx and HAProxy with the PROXY protocol."""

import asyncio
import itertools
import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from websockets.sync.client import connect as connect_websocket

from tests.support.caddy import caddy
from tests.support.client import RawSocket, handshake
from tests.support.nginx import nginx
from tests.support.server import APP, Server
from tests.support.services import free_port, require, wait_for_port
from tests.support.tls import certificate, client_context
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow
UNUSED_ADDRESSES = (f"127.0.1.{number}" for number in itertools.count(1))
NGINX_STREAM = """
load_module /usr/lib/nginx/modules/ngx_stream_module.so;
daemon off;
master_process off;
pid nginx.pid;
events {}
stream { server { listen 127.0.0.1:%d; proxy_pass %s; proxy_protocol on; } }
"""
HAPROXY = """
global
    maxconn 50
listen keepwire
    mode tcp
    timeout connect 1m
    timeout client 10m
    timeout server 10m
    bind 127.0.0.1:%d
    server keepwire %s send-proxy-v2 proxy-v2-options crc32c
"""
both_ports = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each address may make one request, which shows whom the server took a client for."""
    config = {
        "apps": [APP.config(address_rate="1/h", when_slow="latest")],
        "trusted_proxies": ["127.0.0.1"],
        "proxy_protocol": True,
        "ping_interval": 600,
        "request_timeout": 600,
    }
    with Server(config | certificate(tmp_path_factory.mktemp("certificates")), console=False) as server:
        yield server


def publish_as(server, address, data="{}"):
    headers = {"X-Forwarded-For": address}
    return asyncio.run(server.api().try_publish("news", data=data, headers=headers)).status


def was_seen(server, address):
    return {200: False, 429: True}[publish_as(server, address)]


def port_of(server, tls):
    return int((server.tls_address if tls else server.address).rpartition(":")[2])


def dial(port, source):
    return socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0))


@contextmanager
def subscriber(sock, tls, **options):
    url = f"{'wss' if tls else 'ws'}://localhost/app/{APP.key}?protocol=7"
    with connect_websocket(url, sock=sock, ssl=client_context() if tls else None, **options) as client:
        assert "connection_established" in client.recv(PATIENCE)
        client.send(json.dumps({"event": "pusher:subscribe", "data": {"channel": "news"}}))
        assert "subscription_succeeded" in client.recv(PATIENCE)
        yield client


def header(version, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    ours, name, code = ("::1", "TCP6", 0x21) if ":" in address else ("127.0.0.1", "TCP4", 0x11)
    if version == 1:
        return f"PROXY {name} {address} {ours} 40000 443\r\n".encode()
    body = socket.inet_pton(family, address) + socket.inet_pton(family, ours) + bytes(4)
    return b"\r\n\r\n\0\r\nQUIT\n\x21" + bytes([code]) + len(body).to_bytes(2) + body


@contextmanager
def forwarding(command, template, folder, address):
    folder.mkdir()
    Path(folder, "config").write_text(template % (port := free_port(), address))
    with subprocess.Popen([require(command[0]), *command[1:]], cwd=folder) as process:
        try:
            wait_for_port(port, process)
            yield port
        finally:
            process.kill()


def test_behind_each_proxy_a_client_has_its_own_address_and_stays_through_an_upgrade(server, tmp_path):
    with ExitStack() as stack:
        ways = {"nginx": (nginx(server.port), True), "Caddy": (caddy(server.port), True)}
        for name, command, template in (
            ("v1", ["nginx", "-p", ".", "-c", "config", "-e", "stderr"], NGINX_STREAM),
            ("v2", ["haproxy", "-db", "-f", "config"], HAPROXY),
        ):
            for tls, address in ((False, server.address), (True, server.tls_address)):
                way = f"{name}-{'tls' if tls else 'plain'}"
                ways[way] = forwarding(command, template, tmp_path / way, address), tls
        clients = {}
        for way, (proxy, tls) in ways.items():
            source, claimed = next(UNUSED_ADDRESSES), next(UNUSED_ADDRESSES)
            sock = dial(stack.enter_context(proxy), source)
            claim = {"X-Forwarded-For": claimed}
            clients[way] = stack.enter_context(subscriber(sock, tls, additional_headers=claim))
            assert was_seen(server, source) and not was_seen(server, claimed), way
        server.upgrade()
        assert publish_as(server, next(UNUSED_ADDRESSES), "after") == 200
        for client in clients.values():
            while json.loads(client.recv(PATIENCE))["data"] != "after":
                pass
            client.send('{"event": "pusher:ping", "data": {}}')
            assert "pusher:pong" in client.recv(PATIENCE)


@both_ports
@pytest.mark.parametrize("version", [1, 2])
def test_a_trusted_peer_may_name_an_ipv6_client(server, tls, version):
    claimed = f"2001:db8::{version}:{int(tls)}"
    sock = dial(port_of(server, tls), "127.0.0.1")
    sock.sendall(header(version, claimed))
    with subscriber(sock, tls):
        assert was_seen(server, claimed)


@both_ports
@pytest.mark.parametrize("version", [1, 2])
def test_another_peers_header_is_refused_and_it_connects_as_itself_without_one(server, tls, version):
    source, claimed = next(UNUSED_ADDRESSES), next(UNUSED_ADDRESSES)
    with dial(port_of(server, tls), source) as sock:
        sock.sendall(header(version, claimed) + handshake(APP))
        answer = sock.makefile("rb").read()
    assert b" 101 " not in answer and not was_seen(server, claimed)
    with subscriber(dial(port_of(server, tls), source), tls):
        assert was_seen(server, source)


@both_ports
@pytest.mark.parametrize(
    "bad",
    [b"PROXY TCP4 nobody 127.0.0.1 1 2\r\n", b"PROXY " + b"x" * 200, b"\r\n\r\n\0\r\nQUIT\n\x31\x11\0\0"],
)
def test_a_bad_header_closes_the_connection_and_is_counted(server, tls, bad):
    before = server.worker_stats()["counters"]["bad_proxy_headers"]
    with dial(port_of(server, tls), "127.0.0.1") as sock:
        sock.sendall(bad)
        with suppress(ConnectionResetError):
            assert sock.recv(1) == b""
    assert server.worker_stats()["counters"]["bad_proxy_headers"] == before + 1


def test_half_a_header_moves_in_an_upgrade(server):
    halves = []
    for version, tls in itertools.product([1, 2], [False, True]):
        sock, claimed = dial(port_of(server, tls), "127.0.0.1"), next(UNUSED_ADDRESSES)
        sock.sendall(header(version, claimed)[:18])
        halves.append((sock, tls, claimed, header(version, claimed)[18:]))
    server.upgrade()
    for sock, tls, claimed, rest in halves:
        sock.sendall(rest)
        with subscriber(sock, tls):
            assert was_seen(server, claimed)


async def test_the_nginx_site_lets_keepwire_see_a_slow_client(server):
    with nginx(server.port, tls=False) as port:
        options = {"receive_buffer": 16_384, "source": next(UNUSED_ADDRESSES)}
        async with await RawSocket.connect(f"127.0.0.1:{port}", APP, **options) as client:
            await client.subscribe("ticker")
            for number in range(100):
                backend = {"X-Forwarded-For": f"127.0.2.{number}"}
                await server.api().publish("ticker", data=str(number).ljust(9000), headers=backend)
            stale = 0
            while int((await client.next())["data"]) < 99:
                stale += 1
    assert stale < 50, "the rest waited in keepwire, where each replaced the one before"
