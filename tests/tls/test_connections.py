"""What happens on a TLS connection once it is made."""

import asyncio
import gc

import pytest

from keepwire.net.tls import record_layer
from keepwire.net.tls.handshakes import Handshake
from keepwire.net.tls.negotiation import Negotiation
from keepwire.net.tls.stream import TlsStream
from tests.support.api import Api
from tests.support.client import PING, PONG, frame
from tests.support.server import APP
from tests.support.waiting import eventually
from tests.tls.peer import ALERT, V12, V13, OwnRecords

pytestmark = pytest.mark.slow

VERSIONS = pytest.mark.parametrize("version", [V12, V13], ids=["1.2", "1.3"])
PATHS = pytest.mark.parametrize("send_path", ["auto", "python"])


@VERSIONS
@PATHS
async def test_a_large_publish_reaches_a_subscriber(rig, version, send_path):
    await rig.start(send_path=send_path)
    subscriber, back_end = await rig.client(version).join("a"), await rig.client(version).shake_hands()
    await back_end.write(Api("", APP).publish_wire("a", data="é" * 40_000))
    assert (await back_end.response()).status == 200
    assert (await subscriber.next())["data"] == "é" * 40_000
    assert rig.node.reactor.streams.unfinished_records.used == 0


@VERSIONS
async def test_a_close_sends_close_notify_after_all_that_was_queued(rig, version):
    await rig.start()
    rig.node.router.add_on = b"x" * 100_000
    client = await rig.client(version).shake_hands()
    await client.write(b"GET /keepwire.js HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert (await client.read_to_end()).endswith(b"x" * 100_000) and client.notified


async def test_a_clients_close_notify_is_answered_and_nothing_after_it_counts(rig):
    await rig.start()
    client = await OwnRecords(rig.wire()).join()
    await client.wire.write(client.sending.seal(b"\1\0", ALERT) + client.seal(frame(b"", PING)))
    assert await client.read_to_end() == b"" and client.alerts == [0]


async def test_a_forged_record_gets_an_alert_and_is_counted(rig):
    await rig.start()
    client = await OwnRecords(rig.wire()).join()
    await client.wire.write(b"\x17\3\3\0\x20" + bytes(32))
    assert await client.read_to_end() == b""
    assert (client.alerts, rig.counters["tls_record_errors"]) == ([20], 1)


@PATHS
@pytest.mark.parametrize("when_slow", ["drop", "latest"])
async def test_a_slow_client_loses_only_events_among_pings_and_key_updates(rig, when_slow, send_path):
    await rig.start({"when_slow": when_slow}, outbox_size="100KB", send_path=send_path)
    client = await OwnRecords(rig.wire()).join("a")
    for number in range(60):
        await rig.publish("a", str(number).ljust(9000))
        if number % 20 == 10:
            await client.wire.write(
                client.sending.key_update(True) + client.seal(frame(b"%d" % number, PING))
            )
    await eventually(lambda: not rig.stream_of(client).handler.inbox and rig.node.scheduler.idle)
    await client.send("pusher:subscribe", {"channel": "end"})
    frames = [await client.next_frame()]
    while b'"end"' not in frames[-1][1]:
        frames.append(await client.next_frame())
    assert [payload for opcode, payload in frames if opcode == PONG] == [b"10", b"30", b"50"]
    numbers = [int(payload.split(b'"data":"')[1][:5]) for _, payload in frames if len(payload) > 9000]
    assert numbers == sorted(set(numbers)) and len(numbers) < 20 and client.updates
    assert (numbers[-1] == 59) == (when_slow == "latest")


@PATHS
async def test_tls_13_replaces_a_key_before_its_limit(rig, monkeypatch, send_path):
    monkeypatch.setattr(record_layer, "MAX_RECORDS", 5)
    await rig.start(send_path=send_path)
    own, openssl = await OwnRecords(rig.wire()).join("a"), await rig.client(V13).join("a")
    for number in range(30):
        await rig.publish("a", str(number))
        assert [(await each.next()).payload for each in (own, openssl)] == [number, number]
        assert own.receiving.number <= 5
    assert own.updates == 6


@PATHS
async def test_tls_12_closes_with_4200_at_that_limit(rig, monkeypatch, send_path):
    monkeypatch.setattr(record_layer, "MAX_RECORDS", 8)
    await rig.start(send_path=send_path)
    client = await rig.client(V12).join("a")
    closed = asyncio.create_task(client.closed())
    for _ in range(20):
        await rig.publish("a")
    assert await closed == 4200 and len(client.last_messages) < 10


async def test_unfinished_records_share_a_budget(rig):
    await rig.start()
    rig.node.reactor.streams.unfinished_records.limit = 25_000
    clients = [await rig.client().join() for _ in range(3)]
    for size, client in zip((15_000, 9000, 8000), clients, strict=True):
        record = client.seal(frame(b" " * 16_000))
        await client.wire.write(record[:size])
    assert await clients[0].closed() == 4100
    assert rig.node.reactor.streams.unfinished_records.used == 17_000


async def test_nothing_of_a_closed_connection_waits_for_the_collector(rig):
    await rig.start()
    gc.disable()
    gc.freeze()
    try:
        wires = [(await rig.client(version).join("a")).wire for version in (V12, V13)]
        wires += rig.wire(), rig.wire(), rig.wire()
        hello = rig.client().step()[0]
        for wire, sent in zip(wires[2:], (hello, hello + b"\x17\3\3\0\1x", hello[:-1]), strict=True):
            await wire.write(sent)
        await eventually(lambda: rig.counters["tls_handshake_failures"])
        for wire in wires:
            wire.abort()
        await eventually(lambda: len(rig.node.reactor.streams) == 1 and rig.node.scheduler.idle)
        kinds = [
            type(each).__name__
            for each in gc.get_objects()
            if type(each) in (TlsStream, Handshake, Negotiation)
        ]
        assert sorted(kinds) == ["Handshake", "TlsStream"]  # Those of the one that lent its hello.
    finally:
        gc.unfreeze()
        gc.enable()


async def test_close_notify_behind_a_request_is_answered_after_the_request(rig):
    await rig.start()
    client = await OwnRecords(rig.wire()).shake_hands()
    await client.wire.write(
        client.seal(b"GET /up HTTP/1.1\r\n\r\n" * 2) + client.sending.seal(b"\1\0", ALERT)
    )
    assert (await client.read_to_end()).count(b"200 OK") == 2 and client.alerts == [0]


async def test_a_request_is_not_both_refused_and_published_for_the_record_behind_it(rig):
    await rig.start()
    subscriber, other, back_end = await rig.client().join("a"), await rig.client().join(), rig.client()
    await other.wire.write(b"\x17")
    await eventually(lambda: rig.node.reactor.streams.unfinished_records.used)
    await back_end.shake_hands()
    rig.node.reactor.streams.unfinished_records.limit = 100
    await back_end.wire.write(back_end.seal(Api("", APP).publish_wire("a")) + back_end.seal(bytes(900))[:-1])
    assert [(await back_end.response()).status for _ in range(2)] == [200, 503]
    await subscriber.expect("e")


async def test_a_connection_that_is_closing_does_not_stop_the_thaw_after_a_failed_upgrade(rig):
    await rig.start()
    closing, waiting = await rig.client().join(), await rig.client().join()
    rig.stream_of(closing).handler.close(1000, "")
    rig.node.hub.deferring = True
    await waiting.send("pusher:subscribe", {"channel": "a"})
    await eventually(lambda: rig.stream_of(waiting).busy)
    rig.node.hub.deferring = False
    rig.node.reactor.resume_input()
    assert (await waiting.next())["channel"] == "a"
