"""Servers on Redis go to their holder and come back, perhaps with another number of workers."""

from asyncio import to_thread

import pytest

from tests.cluster.rig import ADDED, GAP, HISTORY, REMOVED
from tests.node.crowd import CONFIG, crowd
from tests.support import tls
from tests.support.client import RawSocket
from tests.support.holder import replace
from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.waiting import eventually
from tests.tls.peer import TlsSocket

pytestmark = pytest.mark.slow


@pytest.fixture
def redis():
    with Redis() as redis:
        yield redis


async def test_the_number_of_workers_may_change(held, redis, closing, tmp_path):
    server = held(CONFIG | tls.certificate(tmp_path) | {"redis": redis.url, "workers": 3})
    secure = [await closing(TlsSocket(await RawSocket.open(server.tls_address))).join("a") for _ in range(12)]
    async with crowd(server, idle=30):
        assert all(server.worker_stats(index)["sockets"] for index in range(3))
        for workers in (2, 1, 2):
            await to_thread(replace, server, workers=workers)
    await server.api().publish("a")
    assert [await each.until("e") for each in secure] == [[]] * 12
    assert "Traceback" not in server.logs and server.worker_stats()["counters"]["hold_gaps"] == 0


async def test_the_webhooks_of_a_worker_that_goes_are_sent_once(held, redis, connect, receiver):
    receiver.status, hooks = 500, [{"url": receiver.url}]
    server = held({"redis": redis.url, "workers": 2, "apps": [APP.config(webhooks=hooks)]})
    for number in range(10):
        await (await connect(server)).subscribe(f"c{number}")
    await eventually(lambda: all((server.data_dir / f"webhooks-{index}.db").exists() for index in (0, 1)))
    await to_thread(server.stop)
    receiver.status = 200
    server.configure(workers=1)
    await to_thread(server.start)
    await receiver.wait_for(10)
    await to_thread(replace, server, workers=2)
    await (await connect(server)).subscribe("last")
    await eventually(lambda: ("channel_occupied", "last") in receiver.summary)
    assert sorted(name for _, name in receiver.summary) == [*(f"c{n}" for n in range(10)), "last"]


async def test_the_cluster_keeps_a_held_nodes_members_and_its_clients_learn_what_they_missed(
    held, serve, redis, connect, receiver
):
    hooks = [{"url": receiver.url, "channels": ["presence-*", "counted"]}]
    app = APP.config(channels=HISTORY, webhooks=hooks, subscription_count=True)
    config = {"redis": redis.url, "apps": [app], "webhook_leave_delay": 0}
    hurried = {"_KEEPWIRE_CLUSTER_TIME_SCALE": "0.4"}
    server, other = held(config, env=hurried), serve(config, env=hurried, console=False)
    member, reader, plain, banned = [await connect(server) for _ in range(4)]
    watcher, passing = await connect(other), await connect(other)
    await member.subscribe("presence-kept-room", "ann")
    await reader.subscribe("kept-a")
    await plain.subscribe("counted")
    await banned.signin("eve")
    await watcher.subscribe("presence-kept-room", "watcher")
    await receiver.wait_for(5)
    await member.expect(ADDED)

    await to_thread(server.stop)
    ((name, _),) = redis.client.zrange("kw:{:nodes}:held", 0, -1, withscores=True)
    lease = redis.client.zscore("kw:{:nodes}:leases", name)
    await other.api().publish(["kept-a", "counted"], "missed")
    await other.api().post("users/eve/terminate_connections", {})
    await passing.subscribe("presence-kept-room", "bob")
    await eventually(lambda: redis.client.time()[0] * 1000 > lease + 1000)
    await to_thread(server.start)

    assert [each["seq"] for each in await reader.until("missed") + await reader.sync() if "seq" in each] == []
    assert (await member.expect(ADDED)).payload["user_id"] == "bob"
    assert "missed" not in [each.event for each in await plain.until(GAP)]
    assert await banned.closed() == 4009
    assert server.worker_stats()["counters"]["hold_gaps"] == 1
    await member.close()
    assert [each.event for each in await watcher.until(REMOVED)] == [ADDED]
    await receiver.wait_for(7)
    assert receiver.summary[5:] == [("member_added", "bob"), ("member_removed", "ann")]


async def test_connections_drain_when_redis_is_turned_on_or_off(held, redis, connect):
    server = held({"apps": [APP.config(channels=HISTORY)]})
    for times, url in enumerate((redis.url, None), 1):
        client = await connect(server)
        await client.subscribe("presence-kept-a", "ann")
        await to_thread(replace, server, redis=url)
        assert await client.closed() == 4200
        assert server.logs.count("since redis has been turned on or off") == times

        async def is_empty():
            return await server.api().get("channels") == {"channels": {}}

        await eventually(is_empty)
    assert "Traceback" not in server.logs
