"""One account's webhooks take only its share of what a worker has for them."""

import asyncio
import socket

import psutil
import pytest

from keepwire.limits.budget import Budget
from keepwire.settings.tenancy import Account
from keepwire.webhooks import client, delivery_log, endpoint, misses
from keepwire.webhooks.changes import COMMIT_BYTES, Changes, merged
from keepwire.webhooks.client import WebhookClient
from keepwire.webhooks.records import Delivery
from tests.support.waiting import PATIENCE, eventually
from tests.webhooks.dns import stall_slow_names


@pytest.fixture
def crowded(start, receiver):
    """The rig's own app is the neighbour. `rig.noisy` are the apps of one other account."""

    def crowded(urls, apps=1, descriptors=None, **byte_limits):
        rig = start(receiver, limits={"descriptors": descriptors}, webhook_networks=["127.0.0.1"])
        for name, limit in byte_limits.items():
            getattr(rig.service, name).limit = limit
        hooks = [{"url": url} for url in urls]
        others = [rig.app(hooks, id=f"n{n}", key=f"n{n}", account="noisy") for n in range(apps)]
        rig.directory.replace_stored((), [Account(name="noisy")], others)
        rig.noisy = [rig.directory.by_id[app.id] for app in others]
        rig.owner = rig.noisy[0].owner
        return rig

    return crowded


@pytest.fixture
def silent(monkeypatch):
    """The URL of a port that takes connections and never answers."""
    monkeypatch.setattr(client, "TIMEOUT", 10 * PATIENCE)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"


async def test_a_thousand_hanging_endpoints_leave_a_neighbour_all_its_requests(crowded, receiver, silent):
    rig, descriptors = crowded([silent] * 20, apps=50, descriptors=224), psutil.Process().num_fds()
    budget = rig.service.request_budget
    for policy in rig.noisy:
        rig.emit(policy=policy)
    await eventually(lambda: not budget.admits(rig.owner, 1))

    receiver.gate.clear()
    for number in range(20):
        rig.emit(channel=f"private-{number}")
    await eventually(lambda: len(receiver.calls) == endpoint.MAX_REQUESTS)
    assert psutil.Process().num_fds() - descriptors < 224
    receiver.gate.set()
    await rig.counted(delivered=20)


async def test_a_turn_of_the_loop_starts_few_requests_and_a_neighbours_is_among_the_first(
    crowded, silent, monkeypatch
):
    rig, started = crowded([silent] * 20, apps=50), []

    async def post(_, policy, *__):
        started.append(policy.owner)
        await asyncio.Future()

    monkeypatch.setattr(WebhookClient, "post", post)
    await rig.service.settle(0)
    for policy in (*rig.noisy, rig.policy):
        rig.emit(policy=policy)
    await rig.service.pause()
    rig.service.resume()
    rig.skip(0)
    assert 0 < rig.service.request_budget.used <= 4
    await eventually(lambda: len(started) > 4)
    assert rig.policy.owner in started[:4]


async def test_an_owner_may_have_a_request_when_others_have_taken_all(crowded, silent):
    rig = crowded([silent], descriptors=2)
    rig.emit(policy=rig.noisy[0])
    await eventually(lambda: rig.service.request_budget.used == rig.service.request_budget.limit)
    rig.emit()
    await rig.counted(delivered=1)


async def test_connections_to_many_hosts_are_not_all_left_open(crowded, listen):
    hosts = [await listen() for _ in range(12)]
    rig = crowded([host.url for host in hosts], descriptors=16)
    rig.emit(policy=rig.noisy[0])
    await eventually(lambda: rig.service.counters("n0")["delivered"] == 12)
    ports = {host.port for host in hosts}

    def left_open():
        """Another test may have left a half-closed one, to a port that has been given out again."""
        found = psutil.Process().net_connections()
        return sum(each.status == psutil.CONN_ESTABLISHED and each.raddr.port in ports for each in found)

    await eventually(lambda: 0 < left_open() <= 4)


async def test_lookups_that_never_end_leave_room_for_a_neighbours(start, receiver, monkeypatch):
    answer = stall_slow_names(monkeypatch)
    rig = start({"url": f"http://quick.test:{receiver.port}/"}, limits={"descriptors": 12})
    rig.store([{"url": f"http://slow{n}.test:{receiver.port}/"} for n in range(20)], id="2", key="2")
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "TIMEOUT", 0.01)
            rig.emit(policy=rig.directory.by_id["2"])
            await eventually(lambda: rig.service.counters("2")["failed_attempts"] == 20)
        assert rig.service.lookup_budget.used <= 9
        rig.emit()
        await rig.counted(delivered=1, failed_attempts=0)
    finally:
        answer.set()
    await eventually(lambda: not rig.service.lookup_budget.used)


async def test_many_small_queues_of_one_owner_do_not_push_out_a_neighbours_larger_one(crowded, silent):
    rig = crowded([silent] * 20, apps=5, queue_budget=300_000)
    for _ in range(10):
        rig.emit("x" * 10_000)
    for policy in rig.noisy * 10:
        rig.emit("x" * 1000, policy=policy)
    assert rig.service.queue_budget.used <= 300_000
    assert rig.service.counters("n0")["dropped"]
    await rig.counted(delivered=10, dropped=0)


async def test_a_large_event_drops_only_a_few_small_ones_at_once(crowded, silent):
    rig = crowded([silent], queue_budget=1_000_000)
    for _ in range(2000):
        rig.emit(policy=rig.noisy[0])
    for _ in range(30):
        before = rig.service.counters("n0")["dropped"]
        rig.emit("x" * 100_000, policy=rig.noisy[0])
        assert rig.service.counters("n0")["dropped"] - before <= 33
        assert rig.service.queue_budget.used < 1_250_000


async def test_a_mass_departure_neither_hurries_nor_delays_a_neighbours_leave(crowded, receiver, silent):
    rig = crowded([silent], absence_budget=500_000)
    for number in range(5000):
        rig.service.presence(rig.noisy[0], "presence-big", str(number), False)
    rig.presence("presence-room", "ann", False)
    assert rig.service.counters("n0")["pending"] and not rig.counters["pending"]
    assert rig.service.counters("n0")["undelayed"] == rig.service.counters("n0")["pending"]
    rig.skip(4)
    assert rig.counters["pending"] == 1
    assert rig.service.absence_budget.held[rig.owner] > 300_000
    await eventually(lambda: not rig.service.absence_budget.used)


async def test_a_neighbours_cache_misses_are_still_merged(crowded, silent, monkeypatch):
    monkeypatch.setattr(misses, "MAX_CHANNELS", 50)
    rig = crowded([silent])
    for number in range(100):
        rig.service.emit(rig.noisy[0], {"name": "cache_miss", "channel": f"cache-{number}"})
    for _ in range(3):
        rig.service.emit(rig.policy, {"name": "cache_miss", "channel": "cache-a"})
    assert rig.counters["pending"] == 1


async def test_a_neighbours_reports_and_lost_deliveries_are_remembered(crowded, silent, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_DELIVERIES", 0)
    rig = crowded([silent], apps=delivery_log.MAX_REPORTED_APPS + 10)
    for policy in (rig.policy, *rig.noisy):
        rig.emit("x" * 10_000, policy=policy)
    (report,) = rig.deliveries
    assert not rig.service.deliveries("n0")
    monkeypatch.setattr(endpoint, "MAX_DELIVERIES", 1)
    assert rig.service.retry("1", report["id"])
    await rig.counted(delivered=1)


def test_the_journal_commits_owners_in_turn_and_its_largest_loses():
    changes = Changes(Budget(2_000_000))
    for owner, count in (("early", 1), ("noisy", 500), ("late", 1)):
        for number in range(count):
            delivery = Delivery(0, f"{owner}{number}", owner, "hook", "url", (), 10_000, 0)
            changes.set_delivery(owner, delivery.id, delivery, 0)
    assert {part.owner for part in changes.shed()} == {"noisy"}
    parts = changes.take()
    assert {part.owner for part in parts} == {"early", "noisy", "late"}
    assert sum(part.size for part in parts) < 2 * COMMIT_BYTES


def test_a_disk_that_never_catches_up_is_not_left_with_ended_deliveries():
    changes, file, most = Changes(Budget(1_000_000)), {}, 0
    for turn in range(200):
        for number in range(100):  # Four commits' worth.
            delivery = Delivery(0, f"{turn}.{number}", "noisy", "hook", "url", (), 10_000, 0)
            changes.set_delivery("noisy", delivery.id, delivery, 0)
            changes.set_delivery("noisy", f"{turn - 3}.{number}", None, 0)
            changes.shed()
        file |= merged(changes.take()).deliveries
        changes.finish(True)
        most = max(most, sum(map(bool, file.values())))
        assert not changes.budget.over
    assert 0 < most <= 400


async def test_all_that_an_owner_holds_stays_within_the_workers_part_for_webhooks(start, silent):
    rig = start(*[{"url": f"{silent}{number}"} for number in range(2)], memory_budget="96MB")
    budget = rig.service.budget
    for number in range(3000):
        rig.presence("presence-big", str(number), False)
        rig.emit("x" * 1000)
    assert budget.limit == rig.settings.memory.webhooks
    assert budget.limit * 0.8 < budget.held[rig.policy.owner] <= budget.limit
    assert rig.counters["dropped"] and rig.counters["unjournaled"] and rig.counters["undelayed"]


async def test_the_log_forgets_a_deleted_app(crowded, silent, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_DELIVERIES", 0)
    rig = crowded([silent])
    for policy in (rig.policy, *rig.noisy):
        rig.emit(policy=policy)
    await rig.service.pause()
    assert "webhook-tally:n0" in dict(rig.service.capture())
    rig.directory.replace_stored((), (), ())
    rig.service.sweep()
    rig.service.resume()
    await rig.service.pause()  # The journal has now removed its copy too.
    assert "n0" not in repr(dict(rig.service.capture()))
    assert rig.service.budget.held.keys() == {rig.policy.owner}
    assert rig.counters["dropped"] == len(rig.deliveries) == 1


@pytest.mark.parametrize("meanwhile", ["restart", "upgrade"])
async def test_an_app_that_is_given_a_deleted_apps_id_gets_nothing_of_its_webhooks(
    start, receiver, meanwhile
):
    receiver.status = 500
    rig = start(receiver, stored=True, webhook_networks=["127.0.0.1"])
    rig.presence("presence-room", "ann", True)
    rig.emit("the first app's")
    await rig.counted(failed_attempts=2)
    rig.presence("presence-room", "ann", False)
    earlier = [report["id"] for report in rig.deliveries]

    rig.store([receiver], incarnation=5)
    heir, receiver.status = rig.directory.by_id["1"], 200
    receiver.calls.clear()
    await getattr(rig, meanwhile)()
    assert not rig.service.deliveries(heir.identity)
    assert not any(rig.service.retry(heir.identity, each) for each in earlier)
    rig.skip(60)
    rig.emit("the heir's", policy=heir)
    await eventually(lambda: rig.service.counters(heir.identity)["delivered"])
    rig.skip(400)
    await rig.idle()
    assert [event["data"] for event in await receiver.wait_for(1)] == ["the heir's"]
    assert sum(rig.service.counters(heir.identity).values()) == 1
