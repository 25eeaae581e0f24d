"""Snapshots that earlier releases wrote must load, and serve. Never record one again; add a file."""

from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
import pytest

from keepwire.limits.overload import Shed
from keepwire.upgrade import UpgradeError
from keepwire.worker.records import FORMATS
from tests.snapshot.scene import CUT, LAST_FRAGMENT, node_in, restore_into
from tests.support.worker import Peer, frame, publish_request

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("number", FORMATS)
async def test_a_recorded_snapshot_carries_on_where_it_stopped(number, tmp_path):
    async with node_in(tmp_path) as node, AsyncExitStack() as stack:
        member, stalled, back_end, *_ = peers = [Peer(None, stack) for _ in range(5)]
        await node.broker.open()
        restore = await restore_into(
            node, (FOLDER / f"format-{number}.msgpack").read_bytes(), [p.fd for p in peers]
        )
        assert node.gateway.shedding.everyone.level is Shed.CONNECTS
        for session in node.hub.apps["1"].clients.values():  # Its times are on another boot's clock.
            session.allowance.subscribes_full_at = 0.0
        node.start(paused_for=3600)
        restore.resume()

        figures = node.figures(node.hub.apps["1"])
        assert (figures["connections"], figures["users"], figures["counters"]["events"]) == (2, 1, 6)
        assert node.hub.apps.channel("1", "presence-room").members.info("7") == b'{"n":1}'
        await member.say(frame(LAST_FRAGMENT, 0x80)[CUT:], until=b'"data":"remembered"')
        assert b"the newest" in await stalled.say(b"", until=b"may be lost")
        await back_end.say(b"".join(publish_request("presence-room", "afterwards")), until=b"200 OK")
        await member.say(b"", until=b"afterwards")


async def test_fields_from_a_later_release_are_ignored_but_its_new_kinds_of_record_are_refused(tmp_path):
    batch = msgspec.msgpack.decode((FOLDER / "format-1.msgpack").read_bytes())
    batch["records"] = [record | {"later": 1} for record in batch["records"] if record["type"] == "space"]
    batch["descriptors"] = []
    async with node_in(tmp_path) as node:
        await restore_into(node, msgspec.msgpack.encode(batch), [])
        assert node.hub.apps["1"].monitor.counters.connects == 3
        batch["records"].append({"type": "later"})
        with pytest.raises(msgspec.ValidationError, match="later"):
            await restore_into(node, msgspec.msgpack.encode(batch), [])


async def test_a_new_worker_that_cannot_read_history_refuses_the_upgrade(tmp_path):
    (tmp_path / "history-0.db").write_bytes(b"not a database" * 100)
    batch = msgspec.msgpack.decode((FOLDER / "format-1.msgpack").read_bytes())
    upkeep = [record for record in batch["records"] if record["type"] == "standalone"]
    async with node_in(tmp_path) as node:
        with pytest.raises(UpgradeError, match="history file"):
            await restore_into(node, msgspec.msgpack.encode({"records": upkeep}), [])
