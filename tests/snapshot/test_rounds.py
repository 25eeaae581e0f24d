"""What the later rounds of a snapshot send, and that a round without changes still lets the worker serve."""

import time
from types import SimpleNamespace

from msgspec import msgpack

from keepwire.broker.records import CacheEntry
from keepwire.limits.rate import Check, Rate
from keepwire.protocol.outbound import Position
from keepwire.system import handover
from keepwire.worker.capture import Capture
from keepwire.worker.held import HeldRestore
from keepwire.worker.records import Batch, ChannelRecord
from keepwire.worker.restore import Restore
from tests.snapshot.scene import node_in


def channels_in(state):
    records = msgpack.decode(state, type=Batch).records
    return {record.name: record for record in records if isinstance(record, ChannelRecord)}


async def test_the_last_round_has_just_the_channels_that_changed(tmp_path):
    async with node_in(tmp_path) as node:
        app = node.hub.apps.of(node.directory.by_id["1"])
        for name in ("same", "moved"):
            app.open(name).position = Position("e", 1)
        for name in ("presence-same", "presence-swapped", "presence-reopened"):
            app.open(name).members.add("7", b"{}")
        capture = Capture(node)
        assert sum(len(channels_in(state)) for state, _ in capture.slices()) == 5

        app.channels["moved"].position = Position("e", 2)
        members = app.channels["presence-swapped"].members
        members.remove("7")
        members.add("8", b"{}")
        app.close_if_empty(app.channels["presence-reopened"])
        app.open("presence-reopened").members.add("9", b"{}")

        sent = channels_in(capture.final(0.0)[0])
        assert {name: (each.position, list(each.members)) for name, each in sent.items()} == {
            "moved": (Position("e", 2), []),
            "presence-swapped": (None, ["8"]),
            "presence-reopened": (None, ["9"]),
        }


async def test_a_round_that_finds_no_change_is_cut_into_slices_too(tmp_path):
    async with node_in(tmp_path) as node:
        app = node.hub.apps.of(node.directory.by_id["1"])
        for number in range(20_000):
            app.open(f"user-{number}").position = Position("e", 1)
        capture = Capture(node)
        assert sum(len(channels_in(state)) for state, _ in capture.slices()) == 20_000
        again = [channels_in(state) for state, _ in capture.slices()]
        assert len(again) >= 5 and not any(again)


async def test_cached_events_windows_and_keys_that_change_between_rounds_arrive_in_order(tmp_path):
    def use(node, numbers):
        for number in numbers:
            node.broker.cache.put(
                CacheEntry("1", f"cache-{number}", "e", "{}", time.time() + 1000), "account:acme"
            )
            node.broker.limiter.decide([Check(f"key-{number}", Rate(10, 60 + number % 2), "account:acme")])
            node.broker.keys.add(number.to_bytes(16), number, f"owner-{number % 2}")

    def tables(node):
        cached = [list(entries) for entries in node.broker.cache.newest_first()]
        return cached, sorted(node.broker.limiter.capture()), node.broker.keys.slots

    async with node_in(tmp_path) as old, node_in(tmp_path) as new:
        use(old, range(0, 1500, 3))
        capture, restore = Capture(old), Restore(new)
        for turn, (state, fds) in enumerate(capture.slices()):
            use(old, [3 * turn, 1499 - turn])
            await restore.apply(state, fds, False)
        use(old, [300, 4, 2000])
        state, fds = capture.final(0.0)
        await restore.apply(state, fds, True)

        assert tables(new) == tables(old)
        assert len(msgpack.decode(state, type=Batch).records) < 100


async def test_a_held_workers_closed_channel_leaves_that_of_the_worker_that_adopts_it_alone(tmp_path):
    async with node_in(tmp_path) as gone, node_in(tmp_path) as staying:
        theirs, ours = (each.hub.apps.of(each.directory.by_id["1"]) for each in (gone, staying))
        theirs.set_member(closing := theirs.open("presence-a"), "visitor", b"{}")
        ours.set_member(kept := ours.open("presence-a"), "watcher", b"{}")
        capture = Capture(gone)
        staying.ports.listeners.append(SimpleNamespace(capacity=10))
        batches = [handover.Batch(*each, False) for each in capture.slices()]
        theirs.close_if_empty(closing)
        HeldRestore(staying, [*batches, handover.Batch(*capture.final(1.0), True)], is_own=False)
        assert list(kept.members) == ["watcher"]
