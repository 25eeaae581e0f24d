"""A node is killed or frozen."""

import os
import signal
import time

import pytest

from tests.cluster.rig import ADDED, COUNTING, REMOVED, Cluster, changes, received, until_ready, users
from tests.support.api import App
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
SINGLE = App.numbered(3)


@pytest.fixture(scope="module")
def running():
    with Cluster({}, {}, {}, apps=[SINGLE.config(max_connections=1)], webhook_leave_delay=3) as cluster:
        yield cluster


@pytest.mark.parametrize("fate", ["killed", "frozen"])
async def test_it_loses_its_members_and_counts_within_15_seconds(cluster, join, connect, name, fate):
    (one, two, doomed), room = cluster.nodes, f"presence-{name}"
    await join(doomed, room, "both")
    await join(two, room, "both")
    lost, ann = await join(doomed, room, "lost"), await join(one, room, "ann")
    await join(doomed, f"alone-{name}")
    reader = await join(doomed, f"kept-{name}")
    await join(doomed, name, app=COUNTING)
    counter = await join(one, name, app=COUNTING)
    assert (await counter.next()).payload == {"subscription_count": 2}
    await connect(doomed, SINGLE)
    hooks = await cluster.webhooks(room)

    doomed.kill() if fate == "killed" else cluster.freeze(doomed)
    since = time.monotonic()
    await one.api().publish(f"kept-{name}", "before the burial")
    assert changes([await ann.expect(REMOVED)]) == ["-lost"]
    assert (await counter.next()).payload == {"subscription_count": 1}
    await eventually(
        lambda: {"name": "member_removed", "channel": room, "user_id": "lost"} in cluster.backend.events
    )
    assert time.monotonic() - since < 15

    assert await users(two, room) == ["ann", "both"]
    assert await received(two, ann, room) == []
    assert await cluster.webhooks(room, [one, two]) == [*hooks, "member_removed lost"]
    assert await cluster.webhooks(f"alone-{name}", [one, two]) == ["channel_occupied", "channel_vacated"]
    await (await connect(two, SINGLE)).close()
    if fate == "killed":
        return

    await one.api().publish(f"kept-{name}", "after the burial")
    cluster.thaw(doomed)
    assert changes([await ann.expect(ADDED)]) == ["+lost"]
    await until_ready(doomed)
    assert await users(doomed, room) == ["ann", "both", "lost"]
    assert (await counter.next()).payload == {"subscription_count": 2}
    assert [m.event for m in await received(one, reader, f"kept-{name}")] == [
        "before the burial",
        "after the burial",
    ]
    await one.api().publish(room, "back")
    assert changes([m for m in await lost.until("back") if m.event != "marker"]) == ["+ann"]
    assert await cluster.webhooks(room) == sorted([*hooks, "member_removed lost", "member_added lost"])


async def test_a_crashed_workers_successor_buries_it_without_waiting_for_its_lease(cluster, join, name):
    (one, two, _), room = cluster.nodes, f"presence-{name}"
    await join(two, room, "lost")
    ann, buried = await join(one, room, "ann"), one.worker_stats()["counters"]["buried_nodes"]
    os.kill(two.worker_pid, signal.SIGKILL)
    assert changes([await ann.expect(REMOVED)]) == ["-lost"]
    assert one.worker_stats()["counters"]["buried_nodes"] == buried
    await cluster.heal()
    assert await received(two, ann, room) == []
