import socket

import pytest

from tests.support.api import Api, App, fetch
from tests.support.client import Client, RawSocket, frame, handshake
from tests.support.server import APP, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MODEST = App.numbered(3)
EVENT = b'{"name":"e","channel":"%s","data":"hello"}'


def chunked(api, body):
    request = api.wire("POST", "events", body, {"Content-Length": None, "Transfer-Encoding": "chunked"})
    parts = (body[:7], body[7:])
    chunks = b"".join(b"%x;note=1\r\n%s\r\n" % (len(part), part) for part in parts)
    return request.removesuffix(body) + chunks + b"0\r\nTrailer: x\r\n\r\n"


async def test_a_connection_outlives_answers_and_refusals(server, open_socket):
    client, api = await open_socket(server), server.api()
    for request, status in [
        (api.publish_wire("a"), 200),
        (api.publish_wire("a b"), 400),
        (api.wire("POST", "events", b"{}", auth_key="wrong"), 401),
        (api.wire("POST", "nothing", b"{}"), 404),
        (api.wire("GET", "channels"), 200),
    ]:
        await client.write(request)
        assert (await client.response()).status == status


async def test_pipelined_requests_are_answered_in_order_even_when_some_wait_for_the_disk(tuned, open_socket):
    client, api = await open_socket(tuned), tuned.api()
    requests = [api.publish_wire("kept"), api.publish_wire("a b"), api.wire("GET", "channels/a")] * 200
    answers = [(answer.status, answer.body[:3]) for answer in await client.pipeline(requests)]
    assert [status for status, _ in answers[:3]] == [200, 400, 200]
    assert answers == [(200, b"{}"), answers[1], (200, b'{"o')] * 200


async def test_a_client_that_pipelines_without_reading_is_held_back_and_loses_no_answer(server, open_socket):
    client = await open_socket(server, receive_buffer=4096)
    request, sent = b"GET /up HTTP/1.1\r\nHost: x\r\n\r\n", 0
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_384)
    client.sock.settimeout(0.5)
    with pytest.raises(TimeoutError):
        while sent < 100_000_000:
            sent += client.sock.send((request * 1000)[sent % len(request) :])
    client.sock.setblocking(False)
    for _ in range(sent // len(request)):
        assert (await client.response()).status == 200


@pytest.mark.parametrize(
    "request_", [b"GET /up HTTP/1.0\r\n\r\n", b"GET /up HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"]
)
async def test_a_client_that_asks_for_a_close_gets_its_answer_first(server, open_socket, request_):
    client = await open_socket(server)
    await client.write(request_)
    assert (await client.response()).status == 200
    assert await client.read_to_end() == b""


async def test_a_client_that_closes_its_sending_side_still_gets_its_answer(server, open_socket):
    client = await open_socket(server)
    await client.write(server.api().publish_wire("a"))
    client.sock.shutdown(socket.SHUT_WR)
    assert (await client.response()).status == 200


async def test_head_gets_no_body(server, open_socket):
    client = await open_socket(server)
    await client.write(b"HEAD /up HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
    answer = await client.read_to_end()
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\n")


async def test_a_chunked_body_is_read_and_the_next_request_too(server, connect, open_socket, name):
    listener, client = await connect(server), await open_socket(server)
    await listener.subscribe(name)
    answers = await client.pipeline([chunked(server.api(), EVENT % name.encode())] * 2)
    assert [answer.status for answer in answers] == [200, 200]
    assert [message["data"] for message in await listener.take(2)] == ["hello", "hello"]


async def test_expect_gets_one_100_before_the_body_is_sent(server, open_socket):
    client, body = await open_socket(server), EVENT % b"a"
    head = server.api().wire("POST", "events", body, {"Expect": "100-continue"}).removesuffix(body)
    for _ in range(2):
        await client.write(head)
        assert (await client.response()).status == 100
        await client.write(body[:5])
        await fetch(server.address, "/up")
        await client.write(body[5:])
        assert (await client.response()).status == 200


async def test_a_publish_that_offers_http2_as_java_does_is_served(server, open_socket):
    client = await open_socket(server)
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    answers = await client.pipeline([server.api().publish_wire("a", headers=offer)] * 2)
    assert [answer.status for answer in answers] == [200, 200]


async def test_a_handshake_may_follow_a_request_and_have_a_frame_behind_it(server, open_socket):
    client = await open_socket(server)
    firefox = handshake(server.app, {"Connection": "keep-alive, Upgrade", "Upgrade": "WebSocket"})
    await client.write(server.api().publish_wire("a") + firefox + frame('{"event":"pusher:ping"}'))
    assert (await client.response()).status == 200
    assert (await client.response()).headers["Sec-WebSocket-Accept"] == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="
    await client.established()
    await client.expect("pusher:pong")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("listen") / "public.sock"
    config = {
        "listen": ["127.0.0.1:0", "[::1]:0", f"unix:{path}"],
        "path_prefix": "/realtime",
        "trusted_proxies": ["127.0.0.1", "10.0.0.0/8"],
        "inbox_budget": "2MB",
        "cache_budget": "1MB",
        "apps": [
            APP.config(channels=[{"match": "kept", "history": 10}]),
            {"id": "2", "key": "limited", "secret": "s", "address_rate": "1/h"},
            MODEST.config(),
        ],
    }
    with Server(config, console=False) as server:
        yield server


@pytest.mark.parametrize("kind", ["127.0.0.1:", "[::1]:", "unix:"])
async def test_each_listener_serves_clients_and_the_api_under_the_prefix(tuned, closing, name, kind):
    address = next(address for address in tuned.addresses if address.startswith(kind))
    client = closing(await Client.connect(address, APP, prefix="/realtime"))
    await client.subscribe(name)
    await Api(address, APP, "/realtime").publish(name)
    await client.expect("e")


async def test_the_prefix_is_a_whole_path_segment(tuned):
    assert (await fetch(tuned.address, "/realtime/up")).status == 200
    assert (await fetch(tuned.address, "/realtimeup")).status == 404


class TestClientAddress:
    """Each address may connect once, so a refusal shows that two clients were taken for one."""

    @pytest.fixture
    def admitted(self, tuned, closing):
        async def admitted(forwarded_for, source="127.0.0.1"):
            client = closing(await RawSocket.open(tuned.address, source=source))
            target = "/realtime/app/limited?protocol=7"
            await client.write(handshake(APP, {"X-Forwarded-For": forwarded_for}, target))
            return {101: True, 429: False}[(await client.response()).status]

        return admitted

    async def test_a_trusted_proxy_names_the_client(self, admitted):
        assert await admitted("192.0.2.1") and await admitted("2001:db8::1")
        assert not await admitted("192.0.2.1")

    async def test_what_the_client_put_before_its_own_address_is_ignored(self, admitted):
        assert await admitted("198.51.100.1, 192.0.2.2, 10.1.1.1")
        assert not await admitted("198.51.100.2, 192.0.2.2, 10.2.2.2")

    async def test_anyone_else_is_not_believed(self, admitted):
        assert await admitted("192.0.2.3", source="127.0.0.5")
        assert not await admitted("192.0.2.4", source="127.0.0.5")
        assert await admitted("192.0.2.3")

    async def test_nonsense_is_not_an_address(self, admitted):
        await admitted("nonsense")
        assert not await admitted("other nonsense")


async def test_the_tenant_with_most_unfinished_bodies_gives_way(tuned, open_socket, connect):
    server, client, hogs = tuned, await connect(tuned), []
    modest, request = await open_socket(server), server.api(MODEST).publish_wire("a", data="\0" * 90_000)
    await modest.write(request[:-1])
    for _ in range(8):
        hogs.append(await open_socket(server))
        await hogs[-1].write(server.api().wire("POST", "events", b"x" * 600_000)[:-1])
    await eventually(lambda: server.worker_stats()["budgets"]["requests"]["used"] > 1_500_000)
    await eventually(lambda: server.worker_stats()["apps"][0]["refusals"].get("inbox_budget") == 6)
    await modest.write(request[-1:])
    assert (await modest.response()).status == 200
    assert await client.sync() == []


async def test_a_declared_length_takes_nothing_from_the_budget(tuned, open_socket):
    request = tuned.api().publish_wire("a", data="\0" * 90_000)
    sockets = [await open_socket(tuned) for _ in range(8)]
    for each in sockets:
        await each.write(request[:2000])
    for each in sockets:
        await each.write(request[2000:])
        assert (await each.response()).status == 200


async def test_an_app_that_fills_the_cache_evicts_only_its_own_entries(tuned):
    greedy, modest = tuned.api(), tuned.api(MODEST)
    await modest.publish("cache-a")
    for n in range(30):
        await greedy.publish(f"cache-{n}", data="x" * 50_000)
    assert (await greedy.get("channels/cache-0", info="cache"))["cache"] is None
    assert (await greedy.get("channels/cache-29", info="cache"))["cache"]
    assert (await modest.get("channels/cache-a", info="cache"))["cache"]
    assert tuned.worker_stats()["counters"]["cache_evictions"] >= 10
