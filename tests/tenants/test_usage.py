import csv
import io
import os
import shutil
import time
from datetime import date

import msgspec
import pytest

from keepwire.tenants import usage
from keepwire.tenants.directory import Directory
from keepwire.tenants.meter import Meter, Sheet, usage_folder
from keepwire.tenants.sync import Sync
from keepwire.tenants.usage import Usage, as_csv

TENANTS = {
    "accounts": [{"name": "acme"}],
    "apps": [{"id": name, "key": name, "secret": "s", "account": "acme"} for name in ("shop", "chat")],
}
NOON = 1_000_036_800
DAY = date(2001, 9, 9)


class Run:
    """A worker's part, with a clock of its own."""

    def __init__(self, registry, now=NOON):
        self.now = now
        self.directory = Directory(registry.settings)
        self.meter = Meter(registry.settings, self.directory, lambda: self.now)
        self.shop, self.chat = self.directory

    @property
    def used(self):
        return self.directory.quotas["acme"].messages_today

    def settle(self):
        self.meter.tick()
        self.meter.flush()
        self.meter.tick()
        self.meter.flush()

    def send(self, count):
        self.shop.count_messages(count)
        self.settle()
        return self


def move(registry, now=NOON):
    for sheet in usage_folder(registry.settings).glob("*.json"):
        if sheet.stat().st_mtime > now:  # As this clock would have stamped it.
            os.utime(sheet, (now, now))
    Sync(registry.settings, registry.store, lambda: now).move_usage()


def messages(registry, **whose):
    return [(row.day, row.amounts["messages"]) for row in registry.usage(**whose)]


@pytest.fixture
def registry(open_registry, database):
    return open_registry(database=database, **TENANTS)


def test_workers_add_up_their_messages_but_not_their_peaks(registry):
    one, two = Run(registry), Run(registry)
    for run, count in ((one, 3), (two, 4)):
        run.shop.count_connections(9)
        run.meter.tick()
        run.shop.count_connections(-8)
        run.meter.add(run.chat, "samples", 50)
        run.send(count)
    for _ in range(2):
        move(registry)
        one.settle()
        assert one.used == two.used == 7
    assert list(registry.usage()) == [
        Usage(DAY, "acme", "chat", {"messages": 0, "peak_connections": 0, "samples": 100}),
        Usage(DAY, "acme", "shop", {"messages": 7, "peak_connections": 9}),
    ]


def test_a_new_run_knows_the_days_usage_before_its_first_request_without_the_store(open_registry):
    registry = open_registry(**TENANTS)
    Run(registry).send(5)
    assert Run(registry).send(2).used == 7
    assert Run(registry).used == 7
    assert not (registry.settings.data_dir / "tenants.db").exists()


def test_an_abandoned_sheet_is_cleared_away_and_still_counted_once(registry):
    Run(registry).send(5)
    (sheet,) = usage_folder(registry.settings).iterdir()
    os.utime(sheet, (NOON - 3600, NOON - 3600))
    running = Run(registry).send(1)
    move(registry)
    running.settle()
    assert not sheet.exists()
    assert running.used == Run(registry).used == 6
    assert messages(registry) == [(DAY, 6)]


def test_usage_comes_back_from_the_store_when_the_run_folder_is_lost(registry):
    Run(registry).send(5)
    sync = Sync(registry.settings, registry.store, lambda: NOON)
    sync.move_usage()
    for _ in range(2):
        shutil.rmtree(usage_folder(registry.settings))
        sync.move_usage()
        assert Run(registry).used == 5


def test_midnight_starts_a_new_allowance_and_keeps_the_old_days_figures(registry):
    Run(registry).send(10)
    run = Run(registry, NOON + 43_199)
    run.shop.count_messages(5)
    run.now += 1
    run.meter.tick()
    assert run.used == 0
    assert run.send(2).used == 2
    move(registry, run.now)
    tomorrow = date(2001, 9, 10)
    assert messages(registry) == [(DAY, 15), (tomorrow, 2)]
    assert messages(registry, since=tomorrow) == [(tomorrow, 2)]
    assert messages(registry, until=DAY, account="acme", app="shop") == [(DAY, 15)]
    assert (
        messages(registry, account="other")
        == messages(registry, app="chat")
        == messages(registry, app="\0")
        == []
    )


def test_the_latest_days_are_kept_whatever_the_clock_says(registry, monkeypatch):
    monkeypatch.setattr(usage, "DAYS_KEPT", 2)
    for day in range(3):
        Run(registry, NOON + day * 86400).send(day + 1)
    move(registry, NOON + 5000 * 86400)
    assert [amount for _, amount in messages(registry)] == [2, 3]


def test_a_sheet_that_a_clock_far_ahead_left_is_cleared_away(open_registry):
    registry, now = open_registry(**TENANTS), time.time()
    Run(registry, now).send(4)
    (sheet,) = usage_folder(registry.settings).iterdir()
    os.utime(sheet, (now + 10**8, now + 10**8))
    Sync(registry.settings, registry.store).move_usage()
    assert not sheet.exists() and Run(registry, now).used == 4


def test_an_upgrade_carries_usage_that_was_never_saved_and_counts_nothing_twice(registry):
    old = Run(registry).send(5)
    new = Run(registry)
    old.shop.count_messages(2)
    new.meter.restore(msgspec.msgpack.decode(msgspec.msgpack.encode(old.meter.capture()), type=Sheet))
    assert new.used == 7
    assert new.send(1).used == 8
    move(registry)
    assert messages(registry) == [(DAY, 8)]


def test_a_failed_upgrade_loses_nothing(open_registry):
    run = Run(open_registry(**TENANTS))
    run.shop.count_messages(2)
    captured = run.meter.capture()
    assert run.send(1).used == 3
    assert captured.totals() == {("messages", "acme", ""): 2}


def test_usage_waits_in_memory_while_its_folder_cannot_be_written(open_registry):
    registry = open_registry(**TENANTS)
    folder = usage_folder(registry.settings)
    folder.parent.mkdir(parents=True)
    folder.write_text("a file where the folder should be")
    run = Run(registry).send(4)
    run.now += 86400
    assert run.send(0).send(1).used == 1
    folder.unlink()
    run.settle()
    move(registry)
    assert [count for _, count in messages(registry)] == [4, 1]


def test_a_damaged_sheet_does_not_hold_up_the_others(open_registry):
    registry = open_registry(**TENANTS)
    Run(registry).send(4)
    (usage_folder(registry.settings) / f"{DAY}.0000.json").write_bytes(b"")
    move(registry)
    assert messages(registry) == [(DAY, 4)]
    assert Run(registry).used == 4


def test_the_last_messages_of_a_deleted_app_are_counted(open_registry):
    registry = open_registry(**TENANTS)
    run = Run(registry, time.time())
    run.directory.replace_stored(
        (), (), [run.shop.settings.model_copy(update={"id": "brief", "key": "brief"})]
    )
    run.meter.tick()
    run.directory.by_id["brief"].count_messages(3)
    run.directory.replace_stored((), (), ())
    run.settle()
    move(registry)
    assert [(row.app, row.amounts["messages"]) for row in registry.usage()] == [("brief", 3)]


@pytest.mark.slow
def test_nodes_share_an_allowance_through_postgresql(open_registry, database_url):
    here, there = (open_registry(folder, database=database_url, **TENANTS) for folder in ("here", "there"))
    one, two = Run(here).send(3), Run(there).send(4)
    for node in (here, there, here):
        move(node)
    assert one.send(0).used == two.send(0).used == 7


def test_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "x;=1", 'a,"b"', "Zoë"]
    rows = [Usage(DAY, name, name, {"messages": 1, "peak_connections": 2}) for name in names]
    text = "".join(as_csv(rows, ["messages", "peak_connections"]))
    header, *lines = csv.reader(io.StringIO(text))
    assert header == ["day", "account", "app", "messages", "peak_connections"]
    safe = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "x;'=1", 'a,"b"', "Zoë"]
    assert lines == [["2001-09-09", name, name, "1", "2"] for name in safe]
