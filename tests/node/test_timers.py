import asyncio

import pytest

from tests.support.client import PING, PONG, Closed, frame
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hasty():
    config = {"ping_interval": 1, "pong_timeout": 2, "request_timeout": 1, "keepalive_timeout": 3}
    with Server(config, console=False) as server:
        yield server


async def test_silence_is_probed_with_websocket_pings_and_an_answer_keeps_the_socket(hasty, connect):
    client = await connect(hasty, raw=True)
    for _ in range(3):
        opcode, payload = await client.next_frame()
        assert opcode == PING
        await client.write(frame(payload, PONG))
    assert await client.sync() == []


async def test_a_client_that_answers_no_ping_is_closed_with_4201_and_leaves_its_channels(hasty, connect):
    watcher, mute = await connect(hasty), await connect(hasty, raw=True)
    await watcher.subscribe("presence-room", "watcher")
    await mute.subscribe("presence-room", "mute")
    await watcher.until("pusher_internal:member_removed")
    assert await mute.closed() == 4201


async def test_a_request_or_handshake_must_finish_in_time_however_it_trickles(hasty, open_socket):
    async def trickle(start):
        client = await open_socket(hasty)
        await client.write(start)
        end = asyncio.create_task(client.read_to_end())
        while start and not (await asyncio.wait([end], timeout=0.1))[0]:
            client.sock.send(b"x")
        return (await end)[:12]

    starts = [
        b"",
        b"GET /app/key1?protocol=7 HTTP/1.1\r\nX: ",
        hasty.api().wire("POST", "events", headers={"Content-Length": 9999}),
    ]
    silent, *slow = await asyncio.gather(*map(trickle, starts))
    assert silent in (b"", b"HTTP/1.1 408") and slow == [b"HTTP/1.1 408"] * 2


async def test_an_idle_keep_alive_connection_outlasts_the_request_timeout_but_not_its_own(hasty, open_socket):
    client = await open_socket(hasty)
    await client.pipeline([hasty.api().publish_wire("a")])
    await (await open_socket(hasty)).read_to_end()
    assert (await client.pipeline([hasty.api().publish_wire("a")]))[0].status == 200
    with pytest.raises(Closed):
        await client.response()


async def test_a_client_that_ignores_the_close_frame_is_let_go(hasty, connect):
    client = await connect(hasty, raw=True)
    await client.write(frame("x", mask=None))
    await eventually(lambda: hasty.worker_stats()["sockets"] == 0)
