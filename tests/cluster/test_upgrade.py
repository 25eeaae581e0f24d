"""One machine is upgraded, and neither its clients nor the cluster notice."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.cluster.rig import COUNTING, DEAD, Cluster, changes, received, until_ready
from tests.node.crowd import crowd
from tests.node.faults import Faults
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def running(faults):
    with Cluster({}, {"workers": 2}, env=faults.env, write_timeout=100) as cluster:
        yield cluster


@pytest.fixture
def unnoticed(cluster, join, open_socket, name):
    """`async with unnoticed(node)`: its own crowd, and a stream of events from the other machine."""

    @asynccontextmanager
    async def unnoticed(node):
        (other,) = set(cluster.nodes) - {node}
        room, feeds = f"presence-{name}", [f"kept-{name}", f"plain-{name}"]
        watcher = await join(other, room, "watcher")
        stayers = [await join(node, room, f"stayer-{n}") for n in range(6)]
        readers = [await join(node, feed) for feed in feeds * 4]
        back_end, names, sent, done = await open_socket(other), cluster.names(), 0, asyncio.Event()
        newcomers = []

        async def publish():
            nonlocal sent
            while not done.is_set():
                batch = [other.api().publish_wire(feed, data=str(sent)) for feed in feeds]
                for client, expected in newcomers[-2:]:
                    batch.append(other.api().publish_wire(client.ack["channel"], data=str(sent)))
                    expected.append(sent)
                assert {answer.status for answer in await back_end.pipeline(batch)} == {200}
                sent += 1

        async def open_new_channels():
            while not done.is_set():
                newcomers.append((await join(node, f"new-{name}-{len(newcomers)}"), []))
                await asyncio.sleep(0.03)  # The pace.

        async with crowd(node), asyncio.TaskGroup() as tasks:
            tasks.create_task(publish())
            tasks.create_task(open_new_channels())
            yield
            done.set()

        await other.api().publish(feeds, "end")
        for reader in readers:
            assert [m.payload for m in await reader.until("end")] == list(range(sent))
        for client, expected in newcomers:
            assert [m.payload for m in await received(other, client, client.ack["channel"])] == expected
        assert changes(await received(other, watcher, room)) == [f"+stayer-{n}" for n in range(6)]
        assert await stayers[-1].until("marker") == []
        assert cluster.names() == names
        assert not [hook for hook in await cluster.webhooks(room) if "removed" in hook]

    return unnoticed


@pytest.mark.parametrize("machine", [0, 1], ids=["one worker", "two workers"])
async def test_an_upgrade_under_traffic_loses_repeats_and_reorders_nothing(cluster, unnoticed, machine):
    node = cluster.nodes[machine]
    before = {child["pid"] for child in node.status()["children"]}
    async with unnoticed(node):
        report = await asyncio.to_thread(node.upgrade)
    assert report["connections"] >= 14
    assert not before & {child["pid"] for child in node.status()["children"]}


async def test_an_upgrade_that_fails_at_the_last_step_changes_nothing(cluster, unnoticed, faults):
    node = cluster.nodes[1]
    before = node.status()["children"]
    faults.plan("commit", "SIGKILL")  # The old worker has frozen, and must take back what it left aside.
    async with unnoticed(node):
        assert (await asyncio.to_thread(node.cli, "upgrade", check=False)).returncode != 0
    assert faults.reached()
    assert node.status()["children"] == before


async def test_a_node_that_knew_an_app_only_from_a_burial_hears_its_terminations_afterwards(cluster, connect):
    node, redis, dead = cluster.nodes[0], cluster.redis.client, "gone/worker-0/0"
    cluster.links[1].stall()  # So the burial falls to the first.
    redis.sadd(f"kw:{{:nodes}}:apps:{dead}", COUNTING.id)
    redis.zadd(DEAD, {dead: 0})
    await eventually(lambda: redis.zscore(DEAD, dead) is None)
    await cluster.heal()
    await asyncio.to_thread(node.upgrade)
    client = await connect(node, COUNTING)
    await client.signin("ann")
    await client.subscribe("news")  # It is answered after the sign-in has reached Redis.
    await node.api(COUNTING).post("users/ann/terminate_connections", {})
    assert await client.closed() == 4009


async def test_no_worker_commits_before_the_last_is_prepared(cluster, faults):
    node = cluster.nodes[1]
    before = node.status()["children"]
    faults.plan("hello", "wait")
    upgrade = asyncio.create_task(asyncio.to_thread(node.cli, "upgrade", check=False))
    await eventually(faults.reached)
    faults.plan("start", "exit")  # For the second worker.
    faults.release()
    assert "worker-1" in (await upgrade).stderr
    assert node.status()["children"] == before


@pytest.mark.parametrize("step", ["hello", "later copy"])
async def test_an_upgrade_during_which_redis_is_lost_fails_and_the_old_worker_recovers(
    cluster, faults, join, name, step
):
    (node, other), feed = cluster.nodes, f"kept-{name}"
    reader, pid, names = await join(node, feed), node.worker_pid, cluster.names()
    faults.plan(step, "wait")
    upgrade = asyncio.create_task(asyncio.to_thread(node.cli, "upgrade", check=False))
    await eventually(faults.reached)
    cluster.links[0].cut()
    await other.api().publish(feed, "meanwhile")
    await eventually(lambda: cluster.names() - names)
    faults.release()
    assert "Redis" in (await upgrade).stderr
    await until_ready(node)
    assert node.worker_pid == pid
    assert [m.event for m in await received(other, reader, feed)] == ["meanwhile"]
