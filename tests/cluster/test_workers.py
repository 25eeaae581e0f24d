"""Several workers on one machine."""

import asyncio
import os
import signal

import pytest

from tests.cluster.rig import Cluster, received
from tests.support.client import handshake
from tests.support.redis import Redis
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with Cluster({"workers": 3}) as cluster:
        yield cluster


def sockets(node):
    return [node.worker_stats(index)["sockets"] for index in range(node.config["workers"])]


def test_several_workers_without_redis_is_a_clear_error(tmp_path):
    server = Server(folder=tmp_path)
    result = server.cli("serve", "--config", server.config_path, "--workers", "2", check=False)
    assert result.returncode == 2
    assert "workers = 2 needs redis" in result.stderr


@pytest.mark.parametrize("at_once", [1, 50])
async def test_workers_share_connections_evenly_and_act_as_one(cluster, join, name, at_once):
    (node,), clients = cluster.nodes, []
    await eventually(lambda: sockets(node) == [0, 0, 0])
    while len(clients) < 300:
        clients += await asyncio.gather(*(join(node, name) for _ in range(at_once)))
    assert min(sockets(node)) >= 80, sockets(node)
    await node.api().publish(name, "hello")
    for client in clients:
        await client.expect("hello")


async def test_the_others_do_not_wait_for_a_frozen_worker(cluster, join, name):
    (node,) = cluster.nodes
    cluster.freeze(node)
    clients = [await join(node, name) for _ in range(30)]
    assert await received(node, clients[0], name) == []


async def test_a_crash_costs_one_workers_connections_and_its_successor_catches_up(cluster, join, name):
    (node,) = cluster.nodes
    await eventually(lambda: sockets(node) == [0, 0, 0])
    for _ in range(60):
        await join(node, name)
    before, names = sockets(node), cluster.names()
    os.kill(node.worker_pid, signal.SIGKILL)
    await eventually(lambda: cluster.names() - names)
    assert sockets(node) == [0, *before[1:]]
    for _ in range(50):
        await join(node, name)
    assert sockets(node)[0] >= 25  # With only its share of the new ones it would have 17.


async def test_a_full_worker_leaves_connections_to_the_others_until_all_are_full(serve, open_socket):
    with Redis() as redis:
        node = serve({"redis": redis.url, "workers": 2}, wrapper=["prlimit", "--nofile=100"], console=False)
        statuses = []
        while 503 not in statuses:
            socket = await open_socket(node)
            await socket.write(handshake(node.app))
            statuses.append((await socket.response()).status)
        # Each worker has room for 52, of which one tenant gets 50. The refused socket is still open.
        assert sorted(sockets(node)) == [50, 51]
        assert statuses == [101] * 100 + [503]
