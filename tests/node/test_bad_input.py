"""Bad input gets a clear error, to that client alone: see the `server` fixture."""

import json
import random

import pytest

from tests.support.client import CONTINUATION, SUBSCRIBED, frame, handshake

LIMIT = 64 * 1024
PING = '{"event":"pusher:ping"}'


class TestMessages:
    @pytest.mark.parametrize(
        "text",
        [
            "",
            "not json",
            "[]",
            "null",
            "{}",
            '{"event":5}',
            '{"event":"pusher:unknown"}',
            '{"event":"pusher:subscribe"}',
            '{"event":"pusher:subscribe","data":[]}',
            '{"event":"pusher:subscribe","data":{"channel":5}}',
            '{"event":"pusher:subscribe","data":{"channel":"private-a","auth":5}}',
            '{"event":"pusher:unsubscribe","data":{}}',
            '{"event":"pusher:signin","data":{"auth":"","user_data":{}}}',
            '{"event":"client-x"}',
            '{"event":"client-x","channel":["a"]}',
            pytest.param(
                '{"event":"pusher:subscribe","data":' + "[" * 30_000 + "]" * 30_000 + "}", id="deep"
            ),
            pytest.param('{"event":"' + "x" * 60_000 + '"}', id="long-name"),
        ],
    )
    async def test_nonsense_gets_a_short_error_and_the_socket_stays(self, server, connect, text):
        client = await connect(server)
        await client.send_text(text)
        [error] = [message for message in await client.sync() if message.event == "pusher:error"]
        assert 0 < len(error["data"]["message"]) < 1000

    async def test_a_deeply_nested_client_event_is_refused(self, server, connect, name):
        client = await connect(server)
        await client.subscribe(f"private-{name}")
        data = "[" * 30_000 + "]" * 30_000
        await client.send_text(f'{{"event":"client-x","channel":"private-{name}","data":{data}}}')
        assert "deep" in (await client.expect("pusher:error"))["data"]["message"]

    async def test_a_message_of_exactly_the_limit_is_served(self, server, connect):
        client = await connect(server)
        await client.send_text(PING.ljust(LIMIT))
        await client.expect("pusher:pong")

    async def test_a_binary_message_that_is_not_text_gets_an_error(self, server, connect):
        client = await connect(server)
        await client.ws.send(b"\xff")
        assert "UTF-8" in (await client.expect("pusher:error"))["data"]["message"]

    async def test_a_fragmented_message_is_served(self, server, connect):
        client = await connect(server)
        await client.ws.send([PING[:5], "", PING[5:]])
        await client.expect("pusher:pong")

    @pytest.mark.parametrize(
        ("wire", "code"),
        [
            pytest.param(frame(length=LIMIT + 1), 1009, id="declared-too-long"),
            pytest.param(frame(length=2**63 - 1), 1009, id="declared-huge"),
            pytest.param(
                frame("x" * LIMIT, fin=False) + frame(b"", CONTINUATION, length=1),
                1009,
                id="fragments-too-long",
            ),
            pytest.param(frame(b'"\xff"'), 1007, id="not-utf8"),
            pytest.param(frame(PING, mask=None), 1002, id="unmasked"),
            pytest.param(frame(PING, rsv=4), 1002, id="compressed"),
            pytest.param(frame(PING, 3), 1002, id="reserved-opcode"),
            pytest.param(frame(PING, CONTINUATION), 1002, id="nothing-to-continue"),
        ],
    )
    async def test_a_bad_frame_closes_with_the_code_for_it(self, server, connect, wire, code):
        client = await connect(server, raw=True)
        await client.write(wire)
        assert await client.closed() == code

    async def test_endless_empty_fragments_are_cut_off(self, server, connect):
        client = await connect(server, raw=True)
        await client.write(frame("", fin=False) + frame("", CONTINUATION, fin=False) * 5000)
        assert await client.closed() == 1009

    async def test_random_frames_never_reach_an_exception(self, server, connect):
        rng, answers = random.Random(1), set()
        values = [None, True, -1, 1e308, 2**70, "", "a", "private-a", "presence-a", "{}", [], {}, "\0"]
        events = ["pusher:subscribe", "pusher:unsubscribe", "pusher:signin", "client-x"]
        fields = ["channel", "auth", "channel_data", "user_data", "resume"]
        for _ in range(30):
            client = await connect(server)
            for _ in range(30):
                data = {field: rng.choice(values) for field in rng.sample(fields, rng.randint(1, 5))}
                if rng.random() < 0.5:  # Wholly random data never gets past the first check.
                    channel = rng.choice(["a", "private-a", "presence-a"])
                    data = client.subscription(channel, "ann") | dict([data.popitem()])
                message = {"event": rng.choice(events), "data": data, "channel": rng.choice(values)}
                await client.send_text(json.dumps(message))
            answers |= {message.event for message in await client.sync()}
        assert SUBSCRIBED in answers and len(answers) > 1, "the frames must reach both outcomes"
        assert all(event.startswith("pusher") for event in answers)


class TestRequests:
    @pytest.mark.parametrize(
        ("wire", "status"),
        [
            pytest.param(b"hello\r\n\r\n", 400, id="not-http"),
            pytest.param(b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400, id="tls"),
            pytest.param(b"GET /up HTTP/1.1\r\nBad Header\r\n\r\n", 400, id="bad-header"),
            pytest.param(b"POST /up HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400, id="negative-length"),
            pytest.param(
                b"POST /up HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
                400,
                id="two-lengths",
            ),
            pytest.param(
                b"POST /up HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
                400,
                id="length-and-chunks",
            ),
            pytest.param(
                b"POST /up HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400, id="bad-chunk"
            ),
            pytest.param(b"GET /up HTTP/1.1\r\nX: " + b"x" * 100_000, 431, id="endless-header"),
            pytest.param(b"GET /up HTTP/1.1\r\n" + b"X: x\r\n" * 20_000 + b"\r\n", 431, id="many-headers"),
        ],
    )
    async def test_a_bad_request_is_answered_and_its_connection_closed(
        self, server, open_socket, wire, status
    ):
        client = await open_socket(server)
        await client.write(wire)
        response = await client.response()
        assert (response.status, bool(response.text)) == (status, True)
        assert await client.read_to_end() == b""

    @pytest.mark.parametrize(
        ("headers", "start"),
        [
            ({"Content-Length": 99_999_999}, b""),
            ({"Content-Length": 99_999_999, "Expect": "100-continue"}, b""),
            ({"Content-Length": None, "Transfer-Encoding": "chunked"}, b"5f5e0ff\r\n"),
        ],
    )
    async def test_a_body_is_refused_on_its_declared_length(self, server, open_socket, headers, start):
        client = await open_socket(server)
        await client.write(server.api().wire("POST", "events", headers=headers) + start)
        assert (await client.response()).status == 413

    async def test_no_large_body_is_awaited_without_a_signature(self, server, open_socket):
        client = await open_socket(server)
        await client.write(b"POST /apps/1/events HTTP/1.1\r\nContent-Length: 500000\r\n\r\n")
        assert (await client.response()).status == 401

    async def test_a_client_that_sends_too_much_without_waiting_still_gets_its_413(self, server):
        response = await server.api().request("POST", "events", b"x" * 10_000_000)
        assert response.status == 413

    @pytest.mark.parametrize(
        "target", ["/%ff%00", "/apps/%ff/events?%ff=%ff", "/apps//", "/app/", "*", "/apps/1/channels/?&&=&"]
    )
    async def test_an_odd_target_is_refused(self, server, open_socket, target):
        client = await open_socket(server)
        await client.write(f"GET {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert 400 <= (await client.response()).status < 500

    async def test_a_path_cannot_add_a_header_to_the_answer(self, server, open_socket):
        client = await open_socket(server)
        await client.write(b"GET /apps/x%0d%0aInjected:%201/events HTTP/1.1\r\nHost: x\r\n\r\n")
        response = await client.response()
        assert "Injected" not in response.headers
        assert response.headers["Content-Type"].startswith("text/plain")

    @pytest.mark.parametrize(
        ("headers", "statuses"),
        [
            ({"Sec-WebSocket-Key": None}, [400]),
            ({"Sec-WebSocket-Key": "short"}, [400]),
            ({"Sec-WebSocket-Version": "8"}, [426]),
            ({"Upgrade": None, "Connection": None}, [400, 426]),
            ({"Upgrade": "h2c"}, [400, 426]),
        ],
    )
    async def test_a_bad_handshake_is_refused(self, server, open_socket, headers, statuses):
        client = await open_socket(server)
        await client.write(handshake(server.app, headers))
        assert (await client.response()).status in statuses

    async def test_an_upgrade_on_an_unknown_path_is_refused_for_good(self, server, open_socket):
        client = await open_socket(server)
        await client.write(handshake(server.app, target="/elsewhere?protocol=7"))
        assert (await client.response()).status == 101
        assert await client.closed() == 4005
