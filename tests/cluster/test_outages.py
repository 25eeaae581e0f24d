"""Redis goes away, or comes back with less than it had."""

import asyncio

import pytest

from tests.cluster.rig import ADDED, COUNTING, GAP, REMOVED, changes, received, until_ready, users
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


async def cut_off(cluster, index):
    cluster.links[index].stall()
    cluster.links[index].cut()
    await until_ready(cluster.nodes[index], ready=False)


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
        node = serve({"redis": redis.url, "apps": [APP.config(publish_rate="2/h")]})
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


async def test_a_node_that_was_cut_off_catches_up_and_reports_what_it_cannot(
    cluster, join, open_socket, name
):
    (one, two), kept, short, room = cluster.nodes, f"kept-{name}", f"short-{name}", f"presence-{name}"
    reader, loser = await join(one, kept), await join(one, short)
    leaver, ann = await join(two, room, "leaver"), await join(one, room, "ann")
    back_end = await open_socket(two)
    await cut_off(cluster, 0)
    await leaver.close()
    await join(two, room, "bob")
    await back_end.pipeline([two.api().publish_wire(short)] * 30)
    events = [two.api().publish_wire(kept, data=str(number)) for number in range(2000)]
    await back_end.pipeline(events[:1200])
    cluster.links[0].resume()
    for start in range(1200, 2000, 10):  # These race with the filling.
        await back_end.pipeline(events[start : start + 10])

    assert [m.payload for m in await reader.take(2000)] == list(range(2000))
    assert await received(two, reader, kept) == []
    gap = await loser.expect(GAP)
    assert (gap["epoch"], gap["seq"]) == (loser.ack["epoch"], 30)
    assert sorted(changes(await ann.take(2))) == ["+bob", "-leaver"]
    assert await received(two, ann, room) == []


async def test_nodes_load_their_scripts_again(cluster, join, name):
    client, names = await join(cluster.nodes[0], f"kept-{name}"), cluster.names()
    cluster.redis.client.script_flush()
    await cluster.until_all_renamed(names)
    assert await received(cluster.nodes[1], client, f"kept-{name}") == []


async def test_a_full_redis_gets_503_and_serves_again_when_it_has_room(cluster, join, name):
    (one, two), feed = cluster.nodes, f"kept-{name}"
    client = await join(one, feed)
    assert await received(two, client, feed) == []
    cluster.redis.client.config_set("maxmemory", 1)
    try:
        assert (await two.api().try_publish(feed, "refused")).status == 503
        await asyncio.gather(until_ready(one, ready=False), until_ready(two, ready=False))
    finally:
        cluster.redis.client.config_set("maxmemory", 0)
    await cluster.heal()
    assert await received(two, client, feed) == []
