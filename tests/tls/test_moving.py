"""TLS connections go from one worker to another at any byte, and stay if the upgrade fails."""

import json
import os
import time

import pytest
from msgspec import msgpack

from keepwire.net import sending
from keepwire.net.records import TlsKeysRecord
from keepwire.net.tls.stream import TlsStream
from keepwire.system.errors import UpgradeError
from keepwire.worker.capture import Capture
from keepwire.worker.records import Batch
from keepwire.worker.restore import Restore
from tests.support.client import frame
from tests.support.waiting import eventually
from tests.tls.peer import HANDSHAKE, V12, V13, OwnRecords

VERSIONS = pytest.mark.parametrize("version", [V12, V13], ids=["1.2", "1.3"])
PING = frame(json.dumps({"event": "pusher:ping"}))


async def fail_once_and_move_twice(rig):
    for commit in (False, True, True):
        await rig.hand_over(commit)


@VERSIONS
async def test_at_every_byte_of_a_record_that_is_arriving(rig, version):
    await rig.start()
    cuts = {}
    for at in range(len(PING) + 22):
        client = await rig.client(version).join()
        record = client.seal(PING)
        await client.wire.write(record[:at])
        cuts[client] = record[at:]
    await eventually(lambda: rig.node.reactor.streams.unfinished_records.used == sum(range(len(cuts))))
    await fail_once_and_move_twice(rig)
    assert rig.node.reactor.streams.unfinished_records.used == sum(range(len(cuts)))
    for client, rest in cuts.items():
        await client.wire.write(rest)
        await client.expect("pusher:pong")


@VERSIONS
async def test_at_every_byte_of_a_record_that_is_leaving(rig, version, monkeypatch):
    await rig.start()
    clients = [await rig.client(version).join("a") for _ in range(70)]
    room, write = {each.wire.stream_id: at for at, each in enumerate(clients)}, TlsStream._try_write

    def short_write(stream, data):
        room[stream.id] -= (sent := write(stream, data[: room[stream.id]]))
        return sent

    with monkeypatch.context() as patch:
        patch.setattr(TlsStream, "_try_write", short_write)
        patch.setattr(rig.node.scheduler, "send", sending.by_python)
        patch.setattr(
            sending, "_write", lambda fd, data: short_write(rig.node.reactor.streams.by_fd[fd], data)
        )
        for client in clients:
            rig.stream_of(client).handler.send(b'{"event":"first","data":"%b"}' % (b"x" * 20))
        await rig.publish("a", event="second")
        assert not any(room.values()) and all(rig.stream_of(each).outbox.sealed for each in clients)
        await fail_once_and_move_twice(rig)
    await rig.publish("a", event="third")
    for client in clients:
        assert [each.event for each in await client.take(3)] == ["first", "second", "third"]


async def test_in_the_middle_of_a_key_update_and_with_one_owed(rig):
    await rig.start()
    client = await OwnRecords(rig.wire()).join()
    await client.wire.write(client.sending.key_update(True) + client.sending.seal(b"\x18\0", HANDSHAKE))
    await eventually(lambda: rig.stream_of(client).keys[74] == 2)
    await fail_once_and_move_twice(rig)
    await client.wire.write(client.sending.seal(b"\0\1\0", HANDSHAKE))
    client.sending.update()
    assert await client.sync() == [] and client.updates == 1


async def test_a_handshake_moves_until_openssl_has_seen_it_and_a_straggler_is_closed(rig):
    await rig.start()
    silent, halfway, waiting, straggler = (rig.client() for _ in range(4))
    await straggler.shake_hands(hold_last=True)
    rig.node.ports.tls._places, hello = 0, halfway.step()[0]
    await halfway.wire.write(hello[:100])
    await waiting.wire.write(waiting.step()[0])
    await eventually(lambda: rig.node.ports.tls._waiting)
    await rig.hand_over()
    await halfway.wire.write(hello[100:])
    for client in (silent, halfway, waiting):
        await client.join()
    assert await straggler.wire.read_to_end() == b"" and rig.counters["tls_handshakes_cut"] == 1


async def test_keys_travel_in_the_final_round_alone_and_a_missing_one_fails_the_upgrade(rig):
    await rig.start()
    clients = [await rig.client().join() for _ in range(2)]
    capture, key = Capture(rig.node), bytes(rig.stream_of(clients[0]).keys[32:48])
    early = list(capture.slices())
    final = msgpack.decode(capture.final(time.monotonic())[0], type=Batch)
    (keys,) = [each for each in final.records if isinstance(each, TlsKeysRecord)]
    assert (
        not any(key in state for state, _ in early)
        and key in keys.keys
        and repr(key)[2:-1] not in repr(final)
    )

    keys.ids, keys.keys = keys.ids[:1], keys.keys[: len(keys.keys) // 2]
    new = await rig.successor()
    restore = Restore(new)
    await new.broker.handover.prepare()
    for state, fds in early:
        await restore.apply(state, list(map(os.dup, fds)), False)
    await restore.apply(msgpack.encode(final), [], True)
    with pytest.raises(UpgradeError, match="keys of exactly"):
        restore.finish()
    assert [(each.keys, each.direct) for each in new.reactor.streams.by_fd.values()] == [(None, -1)] * 2
