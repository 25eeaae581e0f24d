"""Many connections, on plain blocking sockets so that the test is not the bottleneck."""

import asyncio
import json
import os
import resource
import socket
import struct
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import psutil
import pytest

from tests.support.client import CLOSE, RawSocket, frame, handshake
from tests.support.server import APP
from tests.support.services import require
from tests.support.waiting import PATIENCE, eventually, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def many_descriptors():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def join(server, channels):
    """Connects one socket for each channel, and returns them once all are subscribed."""
    sockets, request = [], handshake(APP)
    for channel in channels:
        sock = socket.socket()
        sock.settimeout(PATIENCE)
        sock.connect((server.host, server.port))
        sock.sendall(request + frame(json.dumps({"event": "pusher:subscribe", "data": {"channel": channel}})))
        sockets.append(sock)
    for sock in sockets:
        data = b""
        while b"subscription_succeeded" not in data:
            data += (more := sock.recv(4096))
            assert more, data
    return sockets


def leave(sock, how):
    if how == "close frame":
        sock.sendall(frame(b"\x03\xe8", CLOSE))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", how != "fin", 0))
    sock.close()


def figures(server):
    stats = server.worker_stats()
    return {name: stats[name] for name in ("sockets", "timers", "channels")} | stats["outbox"]


@pytest.mark.timeout(300)
def test_statistics_stay_live_and_exact_while_5000_connections_churn_on_one_core(serve):
    core = str(min(os.sched_getaffinity(0)))
    server, done = serve(wrapper=[require("taskset"), "--cpu-list", core]), Event()

    def poll(read):
        """Up to 100 times a second. Returns the connection count of each answer."""
        counts = []
        while not done.wait(0.01 - time.monotonic() % 0.01):
            counts.append(read())
        return counts

    def signed():
        return asyncio.run(server.api().get("stats"))["connections"]

    def console():
        return server.stats()["totals"]["connections"]

    held = deque(join(server, [f"room-{n % 100}" for n in range(5000)]))
    try:
        wait_until(lambda: console() == 5000)
        with ThreadPoolExecutor() as threads:
            pollers = [threads.submit(poll, read) for read in (signed, console)]
            try:
                for _ in range(150):
                    for _ in range(100):
                        leave(held.popleft(), "reset")
                    held += join(server, [f"room-{n}" for n in range(100)])
            finally:
                done.set()
        for poller in pollers:
            assert len(counts := poller.result()) >= 10
            assert min(counts) >= 4800 and max(counts) <= 5200

        wait_until(lambda: signed() == console() == 5000)
        stats = asyncio.run(server.api().get("stats"))
        assert (stats["occupancy"]["channels"], stats["occupancy"]["subscriptions"]) == (100, 5000)
        assert (stats["counters"]["connects"], stats["counters"]["disconnects"]) == (20_000, 15_000)
        assert server.status()["restarts"] == 0
    finally:
        for sock in held:
            sock.close()


@pytest.mark.timeout(400)
def test_100_000_connections_come_and_go_and_leave_nothing_behind(serve):
    server = serve({"ping_interval": 2, "pong_timeout": 3}, console=False)
    worker = psutil.Process(server.worker_pid)

    def churn(start, count):
        """One in a hundred just falls silent, so that only the server's timers can end it."""
        silent = []
        for first in range(start, start + count, 100):
            vanishing, *others = join(server, [f"room-{n}" for n in range(first, first + 100)])
            silent.append(vanishing)
            for n, sock in enumerate(others):
                leave(sock, "fin" if n < 5 else "close frame" if n < 30 else "reset")
        wait_until(lambda: figures(server)["sockets"] == 0)
        for sock in silent:
            sock.close()

    def at_rest():
        now = figures(server)
        return [now[name] for name in ("sockets", "timers", "channels", "count", "bytes")] == [0] * 5

    assert at_rest()
    descriptors = worker.num_fds()
    churn(0, 20_000)
    warm = worker.memory_info().rss
    churn(20_000, 80_000)

    wait_until(at_rest)
    wait_until(lambda: worker.num_fds() <= descriptors)
    assert worker.memory_info().rss - warm < 80_000 * 16, "the smallest object that could leak has 16 bytes"
    counters = asyncio.run(server.api().get("stats"))["counters"]
    assert counters["connects"] == counters["disconnects"] == 100_000


def test_the_soft_descriptor_limit_is_raised(serve):
    server = serve(wrapper=[require("prlimit"), "--nofile=256:4096"], console=False)
    assert resource.prlimit(server.worker_pid, resource.RLIMIT_NOFILE) == (4096, 4096)


async def test_at_the_descriptor_limit_newcomers_are_refused_and_the_rest_are_served(serve, connect, closing):
    server = serve(wrapper=[require("prlimit"), "--nofile=200:200"], console=False)
    client, back_end = await connect(server), closing(await RawSocket.open(server.address))
    await client.subscribe("a")
    assert (await back_end.pipeline([server.api().publish_wire("b")]))[0].status == 200
    crowd, statuses = [], []
    for _ in range(250):
        crowd.append(closing(await RawSocket.open(server.address)))
        with suppress(ConnectionError):
            await crowd[-1].write(handshake(APP))
        statuses.append((await crowd[-1].response()).status)
    admitted = statuses.count(101)
    assert admitted > 100 and statuses[admitted:] == [503] * (250 - admitted)

    assert (await back_end.pipeline([server.api().publish_wire("a")]))[0].status == 200
    await client.expect("e")
    newcomer = closing(await RawSocket.open(server.address))
    assert (await newcomer.pipeline([server.api().publish_wire("a")]))[0].status == 200
    newcomer.abort()
    stats = server.worker_stats()
    assert stats["apps"][0]["refusals"]["descriptor_limit"] == 250 - admitted > 50
    assert stats["counters"]["descriptor_evictions"] > 50
    for each in crowd:
        each.abort()
    await eventually(lambda: server.worker_stats()["sockets"] == 2)
    assert await (await connect(server)).sync() == []


async def test_a_worker_that_cannot_accept_at_all_does_not_spin(serve, connect, open_socket):
    server = serve(console=False)
    client, worker = await connect(server), psutil.Process(server.worker_pid)
    limits = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    waiting = await open_socket(server)
    await waiting.write(handshake(APP))
    await eventually(lambda: "cannot accept" in server.logs)
    assert await client.sync() == []
    await eventually(lambda: all(worker.status() == psutil.STATUS_SLEEPING for _ in range(50)))
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, limits)
    assert (await waiting.response()).status == 101
