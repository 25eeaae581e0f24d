"""The links other than a plain WebSocket: their own limits, and that they move like any other."""

import asyncio
import json
import zlib
from asyncio import to_thread
from functools import partial

import pytest

from tests.support import tls
from tests.support.api import App
from tests.support.client import CLOSE, PING, Client, RawSocket, frame
from tests.support.holder import Holder, replace
from tests.support.http_clients import EventSource, Xhr, chunks, request
from tests.support.in_process import InProcessNode
from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.waiting import eventually
from tests.tls.peer import TlsSocket

OTHER = App.numbered(2)
APPS = [APP.config(compression=True, channels=[{"match": "kept-*", "history": 100}]), OTHER.config()]
OFFER = {"Sec-WebSocket-Extensions": "permessage-deflate; client_max_window_bits"}


@pytest.fixture(scope="module")
def node():
    with InProcessNode({"apps": APPS, "trusted_proxies": ["127.0.0.1"], "outbox_size": "300KB"}) as node:
        yield node


@pytest.fixture
def dial(node, closing):
    async def dial(**options):
        return closing(await RawSocket.open(node.address, **options))

    return dial


def deflated(data):
    compressor = zlib.compressobj(wbits=-15)
    return (compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH))[:-4]


@pytest.mark.parametrize(
    ("app", "offer", "agreed"),
    [
        (APP, "permessage-deflate; client_max_window_bits", True),
        (APP, "permessage-deflate; server_max_window_bits=10, permessage-deflate", True),
        (APP, "permessage-deflate; server_max_window_bits=10", False),
        (APP, "permessage-deflate; colour", False),
        (OTHER, "permessage-deflate", False),
    ],
)
async def test_compression_is_agreed_only_where_it_is_on_and_frames_can_be_shared(
    node, closing, name, app, offer, agreed
):
    client = closing(await RawSocket.connect(node.address, app, headers={"Sec-WebSocket-Extensions": offer}))
    await client.subscribe(name)
    await node.api(app).publish(name, data="x" * 5000)
    first, size = await client.read(2)
    assert (first == 0xC1) == (size < 100) == agreed


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (frame(deflated(b" " * 10_000_000), rsv=4), 1009),
        (frame(b"\xff\xff\xff", rsv=4), 1007),
        (frame(deflated(b"\xff"), rsv=4), 1007),
        (frame(b"", PING, rsv=4), 1002),
        (frame(b"", fin=False, rsv=4) + frame(b"", 0, rsv=4), 1002),
        (frame(b"", rsv=6), 1002),
    ],
    ids=["bomb", "garbage", "not-text", "ping", "continuation", "other-bit"],
)
async def test_a_bad_compressed_message_closes_with_its_cause(node, closing, frames, code):
    client = closing(await RawSocket.connect(node.address, APP, headers=OFFER))
    ping = deflated(b'{"event":"pusher:ping"}')
    await client.write(frame(ping[:5], fin=False, rsv=4) + frame(ping[5:], 0))
    await client.expect("pusher:pong")
    await client.write(frames)
    opcode, payload = await client.next_frame()
    assert (opcode, int.from_bytes(payload[:2])) == (CLOSE, code)


@pytest.mark.parametrize("action", ["xhr", "xhr_streaming"])
@pytest.mark.parametrize("unit", ['"\\', "\u00e9\U0001f600"])
async def test_nothing_is_lost_where_one_request_gives_way_to_the_next(
    node, closing, dial, name, action, unit
):
    client = closing(await Xhr(dial, APP, action).established())
    await client.subscribe(name)
    for round_ in range(12):
        texts = [f"{round_} {n} {unit * (15_000 if n == 3 else 300)}" for n in range(20)]
        await (await dial()).pipeline([node.api(APP).publish_wire(name, data=text) for text in texts])
        assert [each["data"] for each in await client.take(20)] == texts
    assert client.requests > 2


@pytest.mark.parametrize("link", ["xhr", "sse", "mixed"])
async def test_a_reader_that_stalls_is_closed_and_counted(node, closing, dial, name, link):
    if link == "xhr":
        client = closing(await Xhr(dial, APP, "xhr").established())
        await client.subscribe(name)
        client.reading.clear()
    else:
        channels = [name, "b"][: 1 + (link == "mixed")]
        await (await EventSource(await dial(receive_buffer=4096)).start(APP, *channels)).subscribed(
            len(channels)
        )
    api = node.api(APP)
    before = (await api.get("stats"))["counters"]["slow_disconnects"]
    for _ in range(12):
        await api.publish(name, data="x" * 90_000)
    assert await api.get(f"channels/{name}") == {"occupied": False}
    assert (await api.get("stats"))["counters"]["slow_disconnects"] == before + 1
    if link == "xhr":
        client.reading.set()
        assert await client.closed() == 4100


async def test_a_session_cannot_be_used_from_another_app_or_network_or_twice(node, closing, dial, name):
    here = {"X-Forwarded-For": "192.0.2.1"}
    client = closing(await Xhr(dial, APP, "xhr_streaming", headers=here).established())
    body = json.dumps([json.dumps({"event": "pusher:subscribe", "data": {"channel": name}})]).encode()
    for base, headers in (
        (client.base.replace(APP.key, OTHER.key), here),
        (client.base, {"X-Forwarded-For": "198.51.100.1"}),
    ):
        assert (
            await request(await dial(), "POST", f"{base}/xhr_send", body, headers)
        ).cause == "unknown_session"
    head = await request(second := await dial(), "POST", f"{client.base}/xhr", headers=here)
    assert (await anext(chunks(second, head))).startswith(b"c[2010,")
    assert await client.sync() == []
    for _ in range(2):  # The second is a browser's retry.
        await request(
            await dial(), "POST", f"{client.base}/xhr_send?n=77777777", body, {"X-Forwarded-For": "192.0.9.9"}
        )
    assert len(await client.sync()) == 1


async def test_a_poll_that_comes_again_ends_the_session_since_its_answer_may_be_lost(dial):
    answers = []
    for _ in range(2):
        head = await request(sock := await dial(), "POST", f"/pusher/app/{APP.key}/1/repeated/xhr?t=1&n=1")
        answers.append(await anext(chunks(sock, head)))
    assert answers[0].startswith(b"o\na[") and answers[1].startswith(b"c[4200,")


@pytest.mark.parametrize("body", [b"", b"{}", b"[1]", b'["\xff"]', json.dumps(["{}"] * 101).encode()])
async def test_a_bad_send_is_refused_and_the_session_goes_on(closing, dial, body):
    client = closing(await Xhr(dial, APP, "xhr").established())
    assert (await request(await dial(), "POST", f"{client.base}/xhr_send", body)).status in (400, 413)
    assert await client.sync() == []


async def test_a_fallback_is_refused_with_pushers_code(closing, dial):
    client = closing(Xhr(dial, App("", "nobody", ""), "xhr"))
    assert await client.closed() == 4001


@pytest.mark.slow
async def test_a_fallback_that_answers_heartbeats_stays_and_one_that_has_gone_ends(closing):
    with InProcessNode({"ping_interval": 0.2, "pong_timeout": 3, "write_timeout": 3}) as node:
        dial = partial(RawSocket.open, node.address)
        clients = [
            closing(await Xhr(dial, APP, each).established()) for each in ("xhr", "xhr_streaming", "xhr")
        ]
        source = await EventSource(closing(await dial())).start(APP, "a")
        await source.subscribed()
        clients.pop().reading.clear()

        async def one_has_gone():
            return await node.api(APP).get("connections") == {"connections": 3}

        await eventually(one_has_gone)
        assert [await each.sync() for each in clients] == [[], []]
        assert await source.sock.read(3) == b":\n\n"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
async def test_every_link_moves_through_an_upgrade_and_the_holder_over_tls(serve, closing, tmp_path, workers):
    async def dial():
        return await closing(TlsSocket(await RawSocket.open(server.tls_address))).shake_hands()

    async def publish():
        nonlocal published
        while not moving.done():
            await back_end.write(server.api().publish_wire("kept-a", data=str(published).ljust(3000)))
            assert (await back_end.response()).status == 200
            await talker.send("client-e", str(published), channel="private-b")
            published += 1
            await asyncio.sleep(0.06)  # Within `frame_rate`.

    def move():
        server.upgrade()
        replace(server)

    with Redis() as redis:
        cluster = {"workers": workers, "redis": redis.url} if workers > 1 else {}
        patience = {"write_timeout": 100, "outbox_size": "20MB"}  # Event streams are read only at the end.
        server = serve(tls.certificate(tmp_path) | {"apps": APPS} | patience | cluster, console=False)
        actions = enumerate(["xhr", "xhr_streaming"] * 3)
        clients = [closing(await Xhr(dial, APP, action, server=n).established()) for n, action in actions]
        clients.append(closing(await Client.connect(server.address, APP)))
        assert clients[-1].ws.protocol.extensions
        for client in clients:
            await client.subscribe("kept-a")
        talker, hearer = [closing(await Xhr(dial, APP, "xhr", server=n).established()) for n in (1, 2)]
        for client in (talker, hearer):
            await client.subscribe("private-b")
        sources = [
            await EventSource(await dial()).start(APP, *names) for names in (["kept-a"], ["kept-c", "kept-a"])
        ]
        for count, source in enumerate(sources, 1):
            await source.subscribed(count)
        back_end, published = await dial(), 0
        with Holder(server):
            moving = asyncio.create_task(to_thread(move))
            await asyncio.gather(moving, publish())
        await server.api().publish("kept-a", "end")
        for client in clients:
            assert [each.payload for each in await client.until("end")] == list(range(published))
            assert await client.sync() == []
        assert [each.payload for each in await hearer.take(published)] == list(range(published))
        for source in sources:
            assert [int(each.data) for each in await source.take(published)] == list(range(published))
            assert (await source.expect("end")).last_id.endswith(f"-{published + 1}")
        passed = sum(server.worker_stats(index)["counters"]["passed_requests"] for index in range(workers))
        assert bool(passed) == (workers > 1) and "Traceback" not in server.logs
