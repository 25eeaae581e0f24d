"""Any machine's console shows the whole cluster."""

import asyncio
import re
from functools import partial

import pytest

from tests.cluster.rig import Cluster, until_ready
from tests.console.support import client_of, ok
from tests.support.server import ADMIN_TOKEN
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with Cluster({}, {}, console=True, write_timeout=100) as cluster:
        yield cluster


@pytest.fixture
def consoles(cluster):
    one, two = (client_of(node.console_address, ADMIN_TOKEN) for node in cluster.nodes)
    with one, two:
        yield one, two


async def test_figures_count_each_channel_and_user_once_and_metrics_stay_with_the_machine(
    cluster, consoles, connect, name
):
    (one, two), room = cluster.nodes, f"presence-kept-{name}"
    for node in (one, two, two):
        client = await connect(node)
        await client.signin("ann")
        await client.subscribe(room, "ann")
    await one.api().publish(room)

    for node, console, own in zip(cluster.nodes, consoles, (1, 2), strict=True):
        stats = node.stats()
        totals, occupancy = stats["totals"], stats["totals"]["occupancy"]
        assert (totals["connections"], totals["users"], totals["counters"]["events"]) == (3, 1, 1)
        assert (occupancy["channels"], occupancy["presence_members"], occupancy["subscriptions"]) == (1, 1, 3)
        assert totals["history_bytes"] == (await one.api().get("stats"))["history_bytes"] > 0
        assert [each["name"] for each in stats["workers"]] == sorted(
            each.worker_stats()["node"] for each in cluster.nodes
        )
        assert ok(console.get("apps/1/channels"))["channels"] == [
            {"name": room, "subscription_count": 3, "user_count": 1, "has_history": True}
        ]
        series = re.findall(r"^keepwire_connections\{.*", node.console_get("/metrics"), re.MULTILINE)
        assert series == [f'keepwire_connections{{app_id="1",worker="worker-0"}} {own}.0']

    def charted(console):
        chart = ok(console.get("charts"))
        return (chart["connections"][-1], chart["channels"][-1]) == (3, 1)

    for console in consoles:
        await eventually(partial(charted, console))


async def test_the_debug_console_shows_other_machines_and_its_cursor_works_on_any(
    cluster, consoles, join, name
):
    after = ok(consoles[0].get("apps/1/events"))["next"]
    clients = [await join(node, name) for node in cluster.nodes]
    seen = ok(consoles[0].get("apps/1/events", params={"after": after}))
    assert [each["socket_id"] for each in seen["events"] if each["kind"] == "subscribe"] == [
        client.socket_id for client in clients
    ]
    ok(consoles[1].post("apps/1/events", json={"channel": name, "event": "sent", "data": ""}))
    await clients[0].expect("sent")
    later = ok(consoles[1].get("apps/1/events", params={"after": seen["next"]}))["events"]
    assert [each["event"] for each in later] == ["sent"]


async def test_a_slow_connection_on_another_machine_is_listed(cluster, consoles, connect, name):
    slow = await connect(cluster.nodes[1], raw=True, receive_buffer=4096)
    await slow.subscribe(name)
    for _ in range(5):
        await cluster.nodes[0].api().publish(name, data="x" * 90_000)
    (listed,) = await eventually(lambda: ok(consoles[0].get("apps/1/slowest"))["connections"])
    assert listed["socket_id"] == slow.socket_id


async def test_another_machines_failed_webhook_is_listed_and_can_be_sent_again(cluster, consoles, join, name):
    await cluster.webhooks(name)
    cluster.backend.status = 400
    await join(cluster.nodes[1], name)

    def refused():
        return [
            each
            for each in ok(consoles[0].get("apps/1/deliveries"))["deliveries"]
            if each["http_status"] == 400
        ]

    (delivery,) = await eventually(refused)
    cluster.backend.status = 200
    ok(consoles[0].post(f"apps/1/deliveries/{delivery['id']}/retry"))
    await eventually(lambda: {"name": "channel_occupied", "channel": name} in cluster.backend.events)


@pytest.mark.parametrize("lost", ["Redis", "worker-0"])
async def test_sums_that_cannot_be_had_are_null_and_metrics_go_on(cluster, consoles, lost):
    one, two = cluster.nodes
    cluster.redis.kill() if lost == "Redis" else cluster.freeze(two)
    answer = await asyncio.to_thread(consoles[0].get, f"{consoles[0].root}/stats")
    assert (answer.status_code, answer.json()["totals"]) == (503, None)
    assert f"{lost} does not answer" in answer.json()["error"]
    assert re.findall(r"^keepwire_worker_up.*", one.console_get("/metrics"), re.MULTILINE) == [
        'keepwire_worker_up{worker="worker-0"} 1.0'
    ]
    await cluster.heal()
    await until_ready(one, two)
    assert len(one.stats()["workers"]) == 2
