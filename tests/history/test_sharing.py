"""Owners share history's queue, disk and memory."""

import asyncio
import time

import pytest

from keepwire.broker.idempotency import digest
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.index import AppIndex
from keepwire.broker.memory.history.writer import GROUP_SIZE
from tests.support.waiting import eventually

YEAR = 365 * 86400


def names(count):
    return [f"c{number}" for number in range(count)]


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), real(*arguments))[1])
    return calls


async def test_a_flood_fills_only_its_own_part_of_the_queue_and_a_neighbour_goes_next(rig):
    rig.history.queue_budget.limit = 8_000_000
    flood = [rig.publish("a", *names(10), data="x" * 100_000) for _ in range(16)]
    assert await asyncio.gather(*(rig.publish("b", "news") for _ in range(93))) == [True] * 93
    assert sum(each.done() and each.result() is True for each in flood) <= 2
    refusals = rig.refused(await asyncio.gather(*flood))
    assert 0 < len(refusals) < 16 and {each.cause for each in refusals} == {"history_behind"}
    assert rig.history.queue_budget.held == {}


async def test_groups_are_bounded_in_bytes_and_shared(rig, monkeypatch):
    await rig.position("a", "news"), await rig.position("b", "news")
    commits = spy(monkeypatch, file, "append")
    flood = [rig.publish("a", "news", data="x" * 50_000) for _ in range(40)]
    await asyncio.gather(*flood, rig.publish("b", "news", data="small"))
    groups = [values[file.COLUMNS - 1 :: file.COLUMNS] for values, _ in commits]
    assert "small" in groups[0]
    assert max(sum(map(len, group)) for group in groups) <= GROUP_SIZE


async def test_a_large_publish_is_read_back_whole(rig):
    data = '"é' * 40_000
    await rig.publish("a", *names(5), data=data)
    await rig.publish("a", "c4", data=data)
    first, second = [(await rig.read("a", "c4", after)).events[0].payload for after in (0, 1)]
    assert first == second.replace(b'"seq":2', b'"seq":1')


async def test_a_neighbours_read_does_not_wait_behind_many_loads(rig):
    await rig.fill("a", names(100), data="x" * 60_000)
    await rig.publish("b", "news")
    await rig.stop()
    await rig.start()
    flood = [rig.read("a", name) for name in names(100)]
    assert len((await rig.read("b", "news")).events) == 1
    assert sum(each.done() for each in flood) < 10
    assert {len(page.events) for page in await asyncio.gather(*flood)} == {1}


async def test_a_flood_does_not_push_a_neighbour_out_of_the_tail(rig):
    rig.history.tail_budget.limit = 200_000
    await rig.publish("b", "news")
    await rig.fill("a", ["news"] * 1000, data="x" * 1000)
    assert rig.history.tail_budget.used <= 200_000
    assert rig.read("b", "news").done()
    rig.history.tail_budget.limit = 1
    assert (await rig.read("a", "news")).events[0].seq == 1


async def test_trimming_for_one_large_event_goes_in_slices_and_holds_up_only_its_app(rig, monkeypatch):
    rig.configure("a", max_history_size=1_000_000)
    await rig.fill("a", names(2) * 3500)
    await rig.position("b", "news")
    steps, cleanups = spy(monkeypatch, AppIndex, "trim_oldest"), spy(monkeypatch, file, "clean")
    await rig.publish("a", *names(9), data="x" * 100_000)
    own = rig.publish("a", "news")
    await rig.publish("b", "news")
    assert len(steps) < 3000 and not own.done()
    await own
    assert len(steps) > 5000

    async def tidy():
        return await rig.upkeep() and not rig.index("a").trimmed.size

    await eventually(tidy)
    assert rig.index("a").size <= 1_000_000
    assert max(len(cleanup.rows) for cleanup, _ in cleanups) <= 1000


@pytest.mark.slow
async def test_new_channels_cannot_outrun_forgetting(rig):
    rig.configure("a", max_history_size=1_000_000)
    index, most = rig.index("a"), 0
    for start in range(0, 30_000, 1000):
        await rig.publish("a", *(f"c{number}" for number in range(start, start + 1000)))
        most = max(most, len(index.channels))
    assert most < 5000
    await rig.upkeep()
    await rig.upkeep()
    assert len(index._by_age) + len(index._unsorted) < 5000


@pytest.mark.parametrize("channels", [names(3000), ["one"] * 60_000], ids=["channels", "events"])
async def test_when_the_index_is_full_its_largest_owner_gives_way(rig, channels):
    budget = rig.history.index_budget
    place = await rig.position("b", "news")
    await rig.fill("b", ["news"] * 1000)
    await rig.fill("a", channels)
    budget.limit = 1_000_000

    async def fits():
        return await rig.upkeep() and not budget.over

    await eventually(fits)
    assert 0 < budget.held[rig.policy("a").owner] == rig.index("a").memory
    assert rig.node.scheduler.counters["history_squeezes"]
    assert rig.recovers("b", "news", place)


@pytest.mark.parametrize("then", ["nothing", "a publish", "a restart"])
async def test_history_ages_after_the_clock_was_far_ahead(rig, clock, then):
    clock(YEAR)
    await rig.publish("a", "brief")
    clock(0)
    if then == "a publish":
        await rig.publish("a", "brief")
    elif then == "a restart":
        await rig.stop()
        await rig.start()
    await rig.upkeep()
    assert (await rig.read("a", "brief")).window.first == 1
    clock(61)
    await rig.upkeep()
    assert (await rig.read("a", "brief")).events == []


async def test_cached_events_and_keys_age_after_the_clock_was_far_ahead(rig, clock, monkeypatch):
    broker = rig.node.broker
    monkeypatch.setattr(rig.node.scheduler, "in_background", list)  # The rig's scheduler is not running.
    for ahead in (YEAR, 0):
        clock(ahead)
        await rig.publish("a", f"cache-{ahead}")
        broker.keys.add(digest("a", str(ahead)), time.time(), "a")
    broker.sweep()
    assert digest("a", str(YEAR)) not in broker.keys
    assert broker.cache.get("a", f"cache-{YEAR}") and digest("a", "0") in broker.keys
    clock(1801)
    broker.sweep()
    assert not broker.cache.budget.used and not broker.keys.budget.used
