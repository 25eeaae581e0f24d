"""Redis goes away, or comes back with less than it had."""

import asyncio

import pytest

from tests.cluster.rig import (
    ADDED,
    COUNTING,
    DEAD,
    GAP,
    HURRIED,
    REMOVED,
    Cluster,
    changes,
    cut_off,
    received,
    until_ready,
    users,
)
from tests.support.api import fetch
from tests.support.client import SUBSCRIBED
from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
OUTAGES = {
    "killed": lambda cluster: cluster.redis.kill(),
    "frozen": lambda cluster: cluster.redis.freeze(),
    "links stalled": lambda cluster: [link.stall() for link in cluster.links],
}


@pytest.fixture(scope="module")
def running():
    with Cluster({}, {}, time_scale=HURRIED) as cluster:
        yield cluster


async def lose_data(cluster, how, meanwhile=None):
    names = cluster.names()
    if how == "flush":
        cluster.redis.client.flushall()
    else:
        cluster.redis.kill()
    if meanwhile:
        await meanwhile()
    if how != "flush":
        cluster.redis.start()
    (cluster.redis.folder / "dump.rdb").unlink(missing_ok=True)
    await cluster.until_all_renamed(names)


@pytest.mark.parametrize("outage", OUTAGES)
async def test_while_redis_is_away_clients_stay_and_no_publish_is_accepted(
    cluster, join, connect, name, outage
):
    (one, two), room = cluster.nodes, f"presence-{name}"
    bob, ann = await join(two, room, "bob"), await join(one, room, "ann")
    await bob.expect(ADDED)
    OUTAGES[outage](cluster)
    answer = await one.api().try_publish(f"nowhere-{name}")  # Before the node can have noticed.
    assert (answer.status, answer.cause) == (503, "redis_away")
    await until_ready(one, two, ready=False)
    assert (await fetch(one.address, "/up")).status == 200
    assert (await two.api().try_publish(room)).status == 503
    assert (await two.api().request("GET", "channels")).status == 503
    await ann.send("client-wave", channel=room)
    await ann.expect("pusher:error")
    late = await connect(one)
    await late.send("pusher:subscribe", late.subscription(room, "cy"))
    assert await late.sync() == []

    await cluster.heal()
    await late.expect(SUBSCRIBED)
    assert await users(two, room) == ["ann", "bob", "cy"]
    assert changes([await ann.next(), await bob.next()]) == ["+cy", "+cy"]
    assert await received(two, ann, room) == await bob.until("marker") == []
    assert await cluster.webhooks(room) == [
        "channel_occupied",
        *(f"member_added {user}" for user in ("ann", "bob", "cy")),
    ]


async def test_nothing_is_kept_for_those_who_come_and_go_while_redis_is_away(cluster, connect, open_socket):
    node = cluster.nodes[0]

    def held():
        stats = node.worker_stats()
        return stats["sockets"], stats["channels"], stats["timers"]

    await eventually(lambda: held() == (0, 0, 0))
    cluster.redis.kill()
    await until_ready(node, ready=False)
    back_end = await open_socket(node)
    answers = await back_end.pipeline([node.api().publish_wire("lost", data="x" * 1000)] * 500)
    assert {answer.status for answer in answers} == {503}
    back_end.abort()
    for number in range(50):
        client = await connect(node, raw=True)
        await client.send("pusher:subscribe", client.subscription(f"presence-{number}", "ann"))
        await client.sync()
        client.abort()
    await eventually(lambda: held() == (0, 0, 0))

    await cluster.heal()
    assert await node.api().get("channels") == {"channels": {}}
    assert cluster.redis.client.pubsub_channels("*presence-*") == []


async def test_each_node_limits_alone_while_redis_is_away(serve):
    with Redis() as redis:
        redis.kill()
        node = serve({"redis": redis.url, "apps": [APP.config(publish_rate="2/h")]}, console=False)
        assert [(await node.api().try_publish("a")).status for _ in range(3)] == [503, 503, 429]
        redis.start()
        await until_ready(node)
        await node.api().publish("a")


@pytest.mark.parametrize("loss", ["flush", "empty restart", "older save"])
async def test_after_a_loss_of_data_the_epoch_changes_and_presence_is_rebuilt_without_flapping(
    cluster, join, name, loss
):
    (one, two), room, feed = cluster.nodes, f"presence-{name}", f"kept-{name}"
    reader, early = await join(one, feed), await join(two, room, "early")
    await two.api().publish(feed)
    if loss == "older save":
        cluster.redis.client.save()
    await two.api().publish(feed)
    last = (await reader.take(2))[-1]
    await early.close()
    await eventually(lambda: {"name": "channel_vacated", "channel": room} in cluster.backend.events)
    leaver, bob, ann = (
        await join(two, room, "leaver"),
        await join(two, room, "bob"),
        await join(one, room, "ann"),
    )
    await bob.until(ADDED)
    hooks = await cluster.webhooks(room)

    await lose_data(cluster, loss, leaver.close)

    gap = await reader.expect(GAP)
    assert gap["epoch"] != last["epoch"]
    await two.api().publish(feed, "after")
    after = await reader.expect("after")
    assert (after["epoch"], after["seq"]) == (gap["epoch"], gap["seq"] + 1)
    for seq in (1, 2):
        assert not (await join(two, feed, resume={"epoch": last["epoch"], "seq": seq})).ack["recovered"]
    for client in (ann, bob):
        assert changes([await client.expect(REMOVED)]) == ["-leaver"]
    assert await received(one, ann, room) == await bob.until("marker") == []
    assert await users(one, room) == ["ann", "bob"]
    assert await cluster.webhooks(room) == sorted([*hooks, "member_removed leaver"])


async def test_a_join_that_meets_an_emptied_redis_still_causes_its_webhooks(cluster, join, connect, name):
    node, room = cluster.nodes[0], f"presence-{name}"
    await join(node, name)
    client = await connect(node)
    await lose_data(cluster, "flush", lambda: client.subscribe(room, "ann"))
    assert await cluster.webhooks(room) == ["channel_occupied", "member_added ann"]


async def test_a_leave_that_was_waiting_out_its_delay_in_a_lost_redis_is_still_reported(join, name):
    with Cluster({}, webhook_leave_delay=3) as cluster:
        (node,), room = cluster.nodes, f"presence-{name}"
        ann, _, bob = [await join(node, room, user) for user in ("ann", "stayer", "bob")]
        await ann.close()
        await eventually(lambda: "member_removed" in str(cluster.backend.events))
        await bob.close()
        await eventually(lambda: cluster.redis.client.exists("kw:{1}:due"))
        await lose_data(cluster, "empty restart")
        removed = [hook for hook in await cluster.webhooks(room) if "removed" in hook]
        assert removed == ["member_removed ann", "member_removed bob"]


async def test_such_a_leave_is_remembered_through_an_upgrade(join, name):
    with Cluster({}, time_scale=HURRIED, webhook_leave_delay=3600) as cluster:
        (node,), room = cluster.nodes, f"presence-{name}"
        _, bob = [await join(node, room, user) for user in ("stayer", "bob")]
        await bob.close()
        await eventually(lambda: cluster.redis.client.exists("kw:{1}:due"))
        node.configure(webhook_leave_delay=0.1)
        await asyncio.to_thread(node.upgrade)
        await lose_data(cluster, "empty restart")
        await eventually(lambda: "member_removed" in str(cluster.backend.events))
        assert [hook for hook in await cluster.webhooks(room) if "removed" in hook] == ["member_removed bob"]


async def test_the_first_node_back_accepts_no_publish_that_the_others_would_miss(cluster, join, name):
    one, two = cluster.nodes
    client = await join(two, name)
    cluster.redis.kill()
    await until_ready(one, two, ready=False)
    cluster.links[1].stall()
    cluster.redis.start()
    await eventually(lambda: cluster.redis.client.exists("kw:{:nodes}:leases"))

    async def accepted():
        return (await one.api().try_publish(name, "retried")).status == 200

    for _ in range(5):
        if went := await accepted():
            break
    cluster.links[1].resume()
    await eventually(lambda: went or accepted())
    await until_ready(two)
    assert [m.event for m in await received(two, client, name)] == ["retried"]


async def test_a_node_does_not_wait_for_ever_for_one_that_stays_away(cluster):
    await cut_off(cluster, 1)
    names = cluster.names()
    cluster.links[0].cut()
    await eventually(lambda: cluster.names() - names)
    await until_ready(cluster.nodes[0])


async def test_counts_and_watchlists_are_put_right_after_a_loss_of_data(cluster, join, connect, name):
    one, two = cluster.nodes
    leaver, counter = await join(two, name, app=COUNTING), await join(one, name, app=COUNTING)
    assert (await counter.next()).payload == {"subscription_count": 2}
    await leaver.send_signin(name)
    await leaver.until("pusher:signin_success")
    watcher = await connect(one, COUNTING)
    await watcher.signin("watcher", watchlist=[name])
    while (await watcher.next()).payload["events"] != [{"name": "online", "user_ids": [name]}]:
        pass
    await lose_data(cluster, "empty restart", leaver.close)
    assert (await counter.next()).payload == {"subscription_count": 1}
    assert (await watcher.next()).payload["events"] == [{"name": "offline", "user_ids": [name]}]


async def test_a_full_redis_gets_503_and_serves_again_when_it_has_room(cluster, join, name):
    (one, two), feed = cluster.nodes, f"kept-{name}"
    client = await join(one, feed)
    assert await received(two, client, feed) == []
    cluster.redis.client.config_set("maxmemory", 1)
    try:
        assert (await two.api().try_publish(feed, "refused")).status == 503
        await asyncio.gather(until_ready(one, ready=False), until_ready(two, ready=False))
        tries = cluster.links[0].connections
        await eventually(lambda: cluster.links[0].connections > tries + 6)
        assert cluster.redis.client.zcard(DEAD) <= 2  # Trying again does not fill it further.
    finally:
        cluster.redis.client.config_set("maxmemory", 0)
    await cluster.heal()
    assert await received(two, client, feed) == []


async def test_frames_that_wait_behind_a_subscribe_count_as_unfinished_input(serve, connect):
    with Redis() as redis:
        node = serve({"redis": redis.url, "inbox_budget": "1MB"}, console=False)
        clients = [await connect(node, raw=True) for _ in range(10)]
        redis.kill()
        await until_ready(node, ready=False)
        for client in clients:
            for _ in range(5):
                await client.send("pusher:subscribe", {"channel": "a", "padding": "x" * 50_000})
        await eventually(lambda: node.worker_stats()["apps"][0]["refusals"].get("inbox_budget", 0) >= 5)
        assert node.worker_stats()["budgets"]["messages"]["used"] <= 1024 * 1024
