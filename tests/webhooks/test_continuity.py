"""Restarts and upgrades."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest

from keepwire.webhooks import endpoint, journal
from tests.support.server import APP
from tests.support.waiting import PATIENCE, eventually


def journaled(folder, kind):
    with closing(sqlite3.connect(folder / "webhooks-0.db")) as db:
        return [key for (key,) in db.execute("SELECT key FROM entries WHERE kind = ?", [kind])]


async def test_no_journal_is_made_while_there_is_nothing_to_keep(start, receiver, tmp_path):
    rig = start({"url": receiver.url, "channels": ["other"]})
    rig.presence("news", None, True)
    await rig.upgrade()
    await rig.restart()
    assert not list(tmp_path.iterdir())


async def test_a_webhook_is_in_the_journal_before_it_is_sent(start, receiver, tmp_path):
    rig = start(receiver)
    rig.emit()
    await rig.idle()
    with closing(sqlite3.connect(tmp_path / "webhooks-0.db", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")  # A slow disk.
        rig.presence("news", None, True)
        rig.skip(0.5)
        await rig.service.settle(PATIENCE)
        assert len(receiver.calls) == 1
        rig.service.resume()
        rig.skip(0.6)  # But it does not wait for ever.
        await rig.counted(delivered=2)


@pytest.mark.parametrize("batch", [False, True])
async def test_pending_webhooks_survive_a_long_stop_in_order(start, receiver, tmp_path, batch):
    rig = start({"url": receiver.url, "batch": batch})
    for number in range(20):
        rig.emit(f'{number} "\0é')
    await rig.service.settle(0)
    await rig.service.pause()
    ids = journaled(tmp_path, "delivery")
    rig.clock.now += 3600
    await rig.restart()
    await rig.idle()
    assert [event["data"] for event in receiver.events] == [f'{number} "\0é' for number in range(20)]
    assert [call.id for call in receiver.calls] == sorted(ids)
    await rig.service.close(0)
    assert journaled(tmp_path, "delivery") == []


async def test_webhooks_wait_for_a_stored_app_that_is_not_loaded_yet(start, receiver):
    rig = start(receiver, stored=True, webhook_networks=["127.0.0.1"])
    rig.emit()
    rig.directory.replace_stored((), (), ())
    await rig.counted(failed_attempts=1, pending=1)
    rig.store([receiver])
    rig.skip(1)
    await rig.counted(delivered=1)


async def test_a_stop_delivers_what_it_can_and_keeps_the_rest(start, listen, tmp_path):
    healthy, failing = await listen(), await listen()
    failing.status = 500
    rig = start({"url": healthy.url, "batch": True}, failing)
    for _ in range(3):
        rig.emit()
    await rig.service.close(PATIENCE)
    assert len(healthy.events) == 3
    assert sorted(journaled(tmp_path, "delivery")) == [call.id for call in failing.calls]


async def test_a_damaged_journal_is_set_aside(start, receiver, tmp_path):
    (tmp_path / "webhooks-0.db").write_bytes(b"not a database" * 100)
    rig = start(receiver)
    rig.presence("news", None, True)
    await rig.counted(delivered=1, unjournaled=0)
    assert (tmp_path / "webhooks-0.damaged").read_bytes() == b"not a database" * 100
    assert len(journaled(tmp_path, "announced")) == 1


async def test_webhooks_go_out_when_the_journal_cannot_be_written(start, receiver, tmp_path):
    rig = start(receiver)
    (tmp_path / "webhooks-0.db").mkdir()
    rig.emit()
    await rig.counted(delivered=1, unjournaled=1)


async def test_what_the_journal_could_not_take_is_written_once_it_can(start, receiver, tmp_path):
    rig = start(receiver)
    (tmp_path / "webhooks-0.db").mkdir()
    rig.presence("news", None, True)
    await rig.counted(delivered=1)
    receiver.status = 500
    rig.emit()
    await rig.counted(failed_attempts=1, unjournaled=2)
    (tmp_path / "webhooks-0.db").rmdir()
    rig.skip(1.1)
    await eventually(lambda: not rig.service.unsaved_budget.used)
    assert journaled(tmp_path, "announced") == ['["1","news"]']
    assert journaled(tmp_path, "delivery") == [receiver.calls[-1].id]


async def test_a_journal_that_is_out_of_reach_is_left_for_the_next_start(start, receiver, monkeypatch):
    def out_of_reach(*_, **__):
        raise sqlite3.OperationalError("unable to open database file")

    receiver.status = 500
    rig = start(receiver)
    rig.emit()
    await rig.counted(failed_attempts=1)
    receiver.status = 200
    with monkeypatch.context() as patch:
        patch.setattr(journal, "connect", out_of_reach)
        await rig.restart()
    await rig.restart()
    await rig.counted(delivered=1)


async def test_one_unreadable_delivery_costs_no_other(start, receiver, tmp_path):
    rig = start(receiver)
    await rig.service.settle(0)
    rig.emit("spoilt")
    rig.emit("whole")
    await rig.service.pause()
    with closing(sqlite3.connect(tmp_path / "webhooks-0.db", isolation_level=None)) as db:
        db.execute("UPDATE entries SET value = '{' WHERE value LIKE '%spoilt%'")
    await rig.restart()
    assert [event["data"] for event in await receiver.wait_for(1)] == ["whole"]


async def test_webhooks_keep_their_order_after_the_clock_was_far_ahead(start, receiver, monkeypatch):
    rig, ahead = start(receiver), time.time_ns() + 10**17
    for data in ("first", "second"):
        await rig.service.settle(0)
        with monkeypatch.context() as patch:
            if data == "first":
                patch.setattr(time, "time_ns", lambda: ahead)
            rig.emit(data)
        await rig.service.pause()
        await rig.service.close(0)
        rig._replace().start(resumed=False)
    assert [event["data"] for event in await receiver.wait_for(2)] == ["first", "second"]


async def test_an_upgrade_carries_queues_delays_counters_and_reports(start, receiver, monkeypatch):
    monkeypatch.setattr(endpoint, "_PART", 2)
    miss = {"name": "cache_miss", "channel": "cache-a"}
    receiver.status = 500
    rig = start(receiver)
    rig.service.emit(rig.policy, miss)
    await rig.counted(failed_attempts=1)
    receiver.status = 200
    rig.presence("gone", None, False)
    rig.presence("back", None, False)
    counters, deliveries = rig.counters, rig.deliveries

    await rig.upgrade()
    assert (rig.counters, rig.deliveries) == (counters, deliveries)
    await rig.upgrade(in_the_pause=lambda: [rig.emit(number) for number in range(7)])
    rig.service.emit(rig.policy, miss)
    rig.presence("back", None, True)
    await rig.counted(delivered=7, pending=1)
    rig.skip(4)
    await rig.idle()
    assert [event["data"] for event in receiver.events[:7]] == list("0123456")
    assert sorted(receiver.summary[7:]) == [("cache_miss", "cache-a"), ("channel_vacated", "gone")]


async def test_a_lost_delivery_can_be_retried_after_an_upgrade(start, receiver, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_DELIVERIES", 1)
    rig = start(receiver)
    rig.emit("dropped")
    rig.emit("kept")
    lost = rig.deliveries[0]["id"]
    await rig.idle()
    await rig.upgrade()
    assert rig.service.retry(APP.id, lost)
    await rig.idle()
    assert [event["data"] for event in receiver.events] == ["kept", "dropped"]


async def test_what_happens_in_the_pause_is_journaled_by_the_successor_alone(start, receiver, tmp_path):
    rig = start(receiver)
    rig.presence("before", None, True)
    await rig.service.pause()
    rig.presence("during", None, True)
    await rig.service.pause()  # It would wait for a write, had one begun.
    assert journaled(tmp_path, "announced") == ['["1","before"]']
    await rig.upgrade()
    await rig.counted(delivered=2)
    assert len(journaled(tmp_path, "announced")) == 2


async def test_settling_lets_a_request_finish_so_that_it_is_not_repeated(start, receiver):
    receiver.gate.clear()
    rig = start(receiver)
    rig.emit(1)
    rig.emit(2)
    await eventually(lambda: receiver.calls)
    asyncio.get_running_loop().call_soon(receiver.gate.set)
    await rig.service.settle(PATIENCE)
    assert (rig.counters["delivered"], len(receiver.calls)) == (1, 1)
    await rig.upgrade()
    await rig.idle()
    assert [call.events[0]["data"] for call in receiver.calls] == ["1", "2"]


async def test_a_request_cut_off_by_an_upgrade_is_repeated_first_with_its_id(start, receiver):
    receiver.gate.clear()
    rig = start(receiver)
    rig.emit(1)
    rig.skip(0.01)
    rig.emit(2)
    await eventually(lambda: receiver.calls)
    await rig.upgrade()
    receiver.gate.set()
    await rig.idle()
    assert [call.events[0]["data"] for call in receiver.calls] == ["1", "1", "2"]
    assert receiver.calls[0].id == receiver.calls[1].id


async def test_sending_resumes_after_a_failed_upgrade(start, receiver):
    rig = start(receiver)
    await rig.service.pause()
    rig.emit()
    rig.service.resume()
    await rig.counted(delivered=1)


async def test_captured_records_never_change_and_few_differ_after_one_event(start, receiver):
    rig = start(receiver)
    await rig.service.pause()
    for number in range(2000):
        rig.emit(number)
    records = list(rig.service.capture())
    first, as_text = dict(records), repr(records)
    assert len(first) == len(records)
    rig.presence("news", None, False)
    rig.emit()
    changed = [key for key, record in rig.service.capture() if first.get(key) != record]
    assert [key.partition(":")[0] for key in changed] == [
        "webhook-absent",
        "webhook-unsaved",
        "webhook-queued",
    ]
    assert repr(records) == as_text
