"""A node comes back to Redis with much to catch up on, or much to tell."""

import asyncio

import pytest

from keepwire.broker.redis.names import APP_SCRIPT, NODES_SCRIPT
from tests.cluster.rig import COUNTING, GAP, changes, cut_off, received, until_ready
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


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


async def test_a_node_with_much_to_register_renews_its_lease_on_the_way(cluster, connect, name):
    """A Redis that hears from many such nodes at once may need longer than a lease for each."""
    node, link, names = cluster.nodes[0], cluster.links[0], cluster.names()

    async def fill(number):
        client = await connect(node, COUNTING, raw=True)
        for room in range(30):
            await client.subscribe(f"presence-{name}-{number}-{room}", "ann")

    await asyncio.gather(*map(fill, range(100)))
    link.uploaded.clear()
    link.delay = 0.1
    link.cut()
    try:
        await eventually(
            lambda: any(b"\r\nrenew\r\n" in each for each in link.uploaded.split(b"\r\nregister\r\n")[1:-1])
        )
    finally:
        link.delay = 0
    await until_ready(node)
    assert cluster.names() - names


@pytest.mark.parametrize("waiting", ["nothing", "a join", "a sign-in"])
async def test_a_watcher_hears_each_change_once_whatever_waited_for_redis(cluster, connect, name, waiting):
    (one, two), comer, goer = cluster.nodes, f"comer-{name}", f"goer-{name}"
    leaver, watcher, late = await connect(two), await connect(one), await connect(one)
    await leaver.signin(goer)
    await eventually(lambda: cluster.redis.client.hexists(f"kw:{{{APP.id}}}:users", goer))
    await watcher.signin("watcher", watchlist=[comer, goer])
    assert statuses([await watcher.next()]) == [f"{comer} offline", f"{goer} online"]
    await cut_off(cluster, 0)
    await leaver.close()
    await (await connect(two)).signin(comer)
    await eventually(lambda: not cluster.redis.client.hexists(f"kw:{{{APP.id}}}:users", goer))
    if waiting == "a join":
        await watcher.send("pusher:subscribe", {"channel": name})
    elif waiting == "a sign-in":
        await late.send_signin("late", watchlist=[comer, goer])
    cluster.links[0].resume()
    await until_ready(one)

    for client in (watcher, late) if waiting == "a sign-in" else (watcher,):
        await client.send("pusher:subscribe", {"channel": f"end-{name}"})
        heard = [await client.next()]
        while heard[-1].get("channel") != f"end-{name}":
            heard.append(await client.next())
        assert statuses(heard) == [f"{comer} online", f"{goer} offline"]


def statuses(messages):
    events = [each for m in messages if m.event.endswith("watchlist_events") for each in m.payload["events"]]
    return sorted(f"{user} {event['name']}" for event in events for user in event["user_ids"])
