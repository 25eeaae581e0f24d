"""Redis goes away, or comes back with less than it had."""

import asyncio

import pytest

from keepwire.broker.redis.names import APP_SCRIPT, NODES_SCRIPT
from tests.cluster.rig import (
    ADDED,
    COUNTING,
    DEAD,
    GAP,
    REMOVED,
    Cluster,
    changes,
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
    with Cluster({}, webhook_leave_delay=3600) as cluster:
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


@pytest.mark.parametrize("asker", ["catching up", "resuming", "cache"])
async def test_a_crowd_that_asks_for_more_than_redis_would_buffer_does_not_cut_the_link(
    cluster, connect, name, asker
):
    (one, two), redis = cluster.nodes, cluster.redis.client
    feeds = [f"{'cache' if asker == 'cache' else 'kept'}-{name}-{number}" for number in range(200)]
    clients = [await connect(one, raw=True) for _ in feeds]
    asks = [client.subscription(feed) for client, feed in zip(clients, feeds, strict=True)]
    for client, ask in zip(clients, asks, strict=True) if asker != "cache" else ():
        ack = await client.subscribe(ask["channel"])
        if asker == "resuming":
            ask["resume"] = {"epoch": ack["epoch"], "seq": 0}
            await client.unsubscribe(ask["channel"])
    await cut_off(cluster, 0)
    for feed in feeds:
        await two.api().publish(feed, "large", "x" * 60_000)
    for client, ask in zip(clients, asks, strict=True) if asker != "catching up" else ():
        await client.send("pusher:subscribe", ask)
        await client.sync()

    redis.config_set("client-output-buffer-limit", "pubsub 3mb 0 0")
    try:
        before = cluster.names()
        cluster.links[0].resume()
        names = await eventually(lambda: cluster.names() - before)
        for client in clients:
            await client.until("large")
        assert names <= cluster.names()
    finally:
        redis.config_set("client-output-buffer-limit", "pubsub 32mb 8mb 60")


async def test_counts_and_watchlists_are_put_right_after_a_loss_of_data(cluster, join, connect, name):
    one, two = cluster.nodes
    leaver, counter = await join(two, name, app=COUNTING), await join(one, name, app=COUNTING)
    assert (await counter.next()).payload == {"subscription_count": 2}
    await leaver.send_signin(name)
    await leaver.until("pusher:signin_success")
    # A watcher that signs in while this news is on its way is told of it twice.
    await eventually(lambda: cluster.redis.client.hexists(f"kw:{{{COUNTING.id}}}:users", name))
    assert await received(two, counter, name) == []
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
    """Another release has loaded only those that it shares with this one."""
    (one, two), feed = cluster.nodes, f"kept-{name}"
    client, reload = await join(one, feed), cluster.redis.client.pipeline()
    reload.script_flush().script_load(NODES_SCRIPT.source).script_load(APP_SCRIPT.source).execute()

    async def accepted():
        return (await two.api().try_publish(feed)).status == 200

    await eventually(accepted)
    await client.expect("e")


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


async def test_a_node_with_much_to_state_renews_its_lease_on_the_way(cluster, connect, name):
    """A Redis that hears from many such nodes at once may need longer than a lease for each."""
    node, link, names = cluster.nodes[0], cluster.links[0], cluster.names()

    async def fill(number):
        client = await connect(node, COUNTING, raw=True)
        for room in range(30):
            await client.subscribe(f"presence-{name}-{number}-{room}", "ann")

    await asyncio.gather(*map(fill, range(100)))
    link.uploaded.clear()
    link.cut()
    await eventually(lambda: cluster.names() - names)
    await until_ready(node)
    assert any(b"\r\nrenew\r\n" in between for between in link.uploaded.split(b"\r\nstate\r\n")[1:-1])
