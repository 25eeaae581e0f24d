"""A channel's epoch changes whenever its numbers could mislead, and not otherwise."""

import asyncio

import pytest

from tests.cluster.rig import HISTORY, Cluster, received, until_ready
from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with Cluster({}) as cluster:
        yield cluster


def position(message):
    return {"epoch": message["epoch"], "seq": message["seq"]}


async def test_events_that_passed_while_history_was_off_are_not_called_recovered(cluster, join):
    (node,), feeds = cluster.nodes, ["kept-alone", "kept-in-a-batch", "kept-unwritten", "kept-untouched"]
    await node.api().publish([feeds[0], feeds[1], feeds[3]])
    places = [position((await join(node, feed)).ack) for feed in feeds]

    node.configure(apps=[APP.config()])
    await asyncio.to_thread(node.upgrade)
    await node.api().publish(feeds[0], "unnumbered")
    await node.api().publish(feeds[1:3], "unnumbered")
    node.configure(apps=[APP.config(channels=HISTORY)])
    await asyncio.to_thread(node.upgrade)

    await node.api().publish(feeds)
    acks = [(await join(node, feed, resume=place)).ack for feed, place in zip(feeds, places, strict=True)]
    assert [ack["recovered"] for ack in acks] == [False, False, False, True]
    page = await node.api().get(f"channels/{feeds[0]}/history")
    assert [event["seq"] for event in page["events"]] == [1]


async def test_a_channel_that_never_had_an_event_reports_no_gap_when_its_epoch_expires(cluster, join, name):
    (node,), feed = cluster.nodes, f"kept-{name}"
    early = await join(node, feed)
    assert cluster.redis.client.expire(f"kw:{{1}}:head:{feed}", 0)
    await join(node, feed)
    assert await received(node, early, feed) == []


async def test_a_master_that_is_promoted_again_does_not_reuse_numbers_that_it_lost(cluster, join, name):
    (node,), (link,), feed = cluster.nodes, cluster.links, f"kept-{name}"

    async def copy(source, target):
        source.client.config_set("repl-diskless-sync-delay", 0)
        target.client.replicaof("127.0.0.1", source.port)
        await eventually(lambda: target.client.info()["master_link_status"] == "up")
        target.client.replicaof("NO", "ONE")

    async def switch_to(redis):
        entries, link.target_port = node.logs.count("joined the cluster"), redis.port
        link.cut()
        await eventually(lambda: node.logs.count("joined the cluster") > entries)
        await until_ready(node)

    with Redis() as spare:
        reader = await join(node, feed)
        await copy(cluster.redis, spare)
        await node.api().publish(feed, "never copied")
        place = position(await reader.next())
        await reader.close()
        await eventually(lambda: not cluster.redis.client.hexists("kw:{1}:channels", feed))
        await switch_to(spare)
        await copy(spare, cluster.redis)
        await switch_to(cluster.redis)
    await node.api().publish(feed, "missed")
    assert not (await join(node, feed, resume=place)).ack["recovered"]


async def test_a_channel_with_a_short_history_does_not_shorten_the_life_of_the_apps_sizes(cluster, name):
    redis, year = cluster.redis.client, 365 * 86400
    keys = "kw:{1}:history", "kw:{1}:history:expiry"
    await cluster.nodes[0].api().publish(f"kept-{name}")
    for key in keys:
        redis.expire(key, year)  # As a channel with a long `history_age` leaves them.
    await cluster.nodes[0].api().publish(f"kept-{name}")
    assert min(map(redis.ttl, keys)) > year // 2
