"""Whenever numbering cannot be proved unbroken, the epoch changes; and otherwise it stays."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from keepwire.broker.memory.history import file, witness
from tests.history.conftest import RULES
from tests.support.waiting import eventually

ONLY_OTHER = [{"match": "other", "history": 10}]


def fail(*_):
    raise sqlite3.OperationalError("database or disk is full")


async def pass_one_unnumbered(rig, *channels):
    rig.configure("a", channels=ONLY_OTHER)
    await rig.publish("a", *channels)
    rig.configure("a", channels=RULES)


async def test_an_event_that_passed_while_history_was_off_ends_the_epoch_at_once(rig):
    await rig.publish("a", "written", "other")
    places = {name: await rig.position("a", name) for name in ("written", "unwritten", "other")}
    await pass_one_unnumbered(rig, "written", "unwritten")
    for _ in range(2):
        assert [name for name, place in places.items() if rig.recovers("a", name, place)] == ["other"]
        await rig.publish("a", *places)

    later = await rig.position("a", "written")
    await rig.kill()
    await rig.start()
    assert [name for name, place in places.items() if rig.recovers("a", name, place)] == ["other"]
    assert later.seq == 2 and rig.recovers("a", "written", later)


async def test_a_break_in_a_long_channel_leaves_none_of_its_rows_behind(rig):
    await rig.fill("a", ["long"] * 3500)
    await pass_one_unnumbered(rig, "long")
    await rig.publish("a", "long")
    await rig.stop()
    await rig.start()
    assert [event.seq for event in (await rig.read("a", "long")).events] == [1]


@pytest.mark.parametrize("end", ["kill", "stop"])
async def test_a_break_that_never_reached_the_file_outlives_the_process(rig, monkeypatch, end):
    await rig.publish("a", "news")
    place = await rig.position("a", "news")
    with monkeypatch.context() as patch:
        patch.setattr(file, "clean", fail)
        await pass_one_unnumbered(rig, "news")
        assert await rig.publish("a", "news") is True
        await getattr(rig, end)()
    assert not (await rig.start()).recovers("a", "news", place)


async def test_an_upgrade_carries_a_break_that_is_not_in_the_file_yet(rig):
    await rig.publish("a", "news", "other")
    places = {name: await rig.position("a", name) for name in ("news", "other")}
    old, new = rig.node.broker.handover, type(rig.node)(rig.node.settings, 0, ())
    old.begin()
    await new.broker.handover.prepare()
    await pass_one_unnumbered(rig, "news")
    for _, record in old.capture({}):
        new.broker.handover.restore(record)
    await new.broker.handover.catch_up((), final=True)
    await rig.kill()
    rig.node, rig.history = new, new.broker.store
    rig.configure("a")
    new.broker.handover.take_over()
    await rig.publish("a", "news")
    assert [name for name, place in places.items() if rig.recovers("a", name, place)] == ["other"]


@pytest.mark.parametrize("events_pass", [False, True])
async def test_a_file_that_could_not_be_opened_keeps_its_epoch_only_if_it_missed_nothing(
    rig, monkeypatch, events_pass
):
    await rig.publish("a", "news")
    place = await rig.position("a", "news")
    await rig.stop()
    with monkeypatch.context() as patch:
        patch.setattr(file, "begin", fail)
        await rig.start()
    assert (await rig.publish("a", "news")).cause == "history_unavailable"
    if events_pass:
        await pass_one_unnumbered(rig, "news")
    await rig.upkeep()
    assert rig.recovers("a", "news", place) != events_pass


@pytest.mark.parametrize("end", ["kill", "stop"])
@pytest.mark.parametrize("restore", ["beside", "in place", "the database alone"])
async def test_a_restored_copy_does_not_give_out_numbers_again(rig, tmp_path, end, restore):
    await rig.publish("a", "news")
    await getattr(rig, end)()
    shutil.copytree(rig.folder, tmp_path / "copy")
    await (await rig.start()).publish("a", "news")
    place = await rig.position("a", "news")
    await getattr(rig, end)()

    if restore == "beside":
        rig.folder = tmp_path / "copy"
    elif restore == "in place":
        await asyncio.sleep(witness._LATEST + 0.05)  # No backup is restored sooner.
        shutil.copytree(tmp_path / "copy", rig.folder, dirs_exist_ok=True)
    else:
        shutil.copy(tmp_path / "copy" / "history-0.db", rig.folder)
    await (await rig.start()).publish("a", "news")
    assert (await rig.position("a", "news")).seq == place.seq
    assert not rig.recovers("a", "news", place)


async def test_a_spell_in_a_cluster_ends_the_epoch(rig):
    place = await rig.position("a", "news")
    await rig.stop()
    type(rig.node)(rig.node.settings.model_copy(update={"redis": "redis://127.0.0.1:1"}), 0, ())
    assert not (await rig.start()).recovers("a", "news", place)


async def test_a_channel_whose_events_have_all_gone_keeps_its_place_through_a_crash(rig, clock):
    await rig.publish("a", "brief", "brief")
    place = await rig.position("a", "brief")
    clock(61)

    async def gone():
        await rig.upkeep()
        with closing(sqlite3.connect(rig.folder / "history-0.db")) as db:
            return not db.execute("SELECT * FROM events").fetchall()

    await eventually(gone)
    clock(0)
    await rig.publish("b", "news")
    await rig.kill()
    assert await (await rig.start()).position("a", "brief") == place
