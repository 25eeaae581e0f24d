import json
from collections import Counter
from dataclasses import replace

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.api import Api
from tests.support.client import SUBSCRIBED, Closed, frame, handshake
from tests.support.waiting import eventually


def frames(event, payloads, **fields):
    return b"".join(frame(json.dumps({"event": event, "data": data, **fields})) for data in payloads)


def codes(messages):
    return [message["data"]["code"] for message in messages if message.event == "pusher:error"]


class TestOneConnection:
    async def test_a_burst_of_40_passes_and_a_flood_is_closed_with_4100(self, site, name):
        channel = f"private-{name}"
        listener, flooder = await site.subscriber(channel), await site.subscriber(channel, raw=True)
        await flooder.write(frames("client-x", range(300), channel=channel))
        assert await flooder.closed() == 4100
        assert set(codes(flooder.last_messages)) <= {4301, 4100} and 4301 in codes(flooder.last_messages)
        passed = [message.payload for message in await site.received(listener, channel)]
        assert passed[:40] == list(range(40)) and len(passed) < 100

    async def test_frames_over_the_rate_get_4301_and_the_fifth_closes(self, site, name):
        channel = f"private-{name}"
        listener = await site.subscriber(channel, app="strict")
        sender = await site.subscriber(channel, app="strict", raw=True)
        await sender.write(frames("client-x", range(3 + 4), channel=channel))
        assert codes(await sender.take(4)) == [4301] * 4
        assert await sender.sync() == []
        assert [message.payload for message in await site.received(listener, channel)] == [0, 1, 2]
        await sender.send("client-x", channel=channel)
        assert await sender.closed() == 4100
        await site.wait_for_figures("strict", "counters", client_events=3)

    async def test_joining_and_leaving_200_channels_at_once_is_not_punished(self, site, name):
        client = await site.connect("strict", raw=True)
        channels = [{"channel": f"{name}-{n}"} for n in range(200)]
        await client.write(frames("pusher:subscribe", channels) + frames("pusher:unsubscribe", channels))
        assert [message.event for message in await client.take(200)] == [SUBSCRIBED] * 200
        assert await client.sync() == []

    async def test_resuming_200_channels_at_once_is_not_punished(self, site, name):
        first, channels = await site.connect(), [f"kept-{name}-{n}" for n in range(200)]
        positions = [await first.subscribe(channel) for channel in channels]
        client = await site.connect(raw=True)
        resumes = [{"channel": p["channel"], "resume": {"epoch": p["epoch"], "seq": 0}} for p in positions]
        await client.write(frames("pusher:subscribe", resumes))
        assert [message.get("recovered") for message in await client.take(200)] == [True] * 200

    @pytest.mark.parametrize(
        "unit",
        [
            frames("pusher:ping", [{}]),
            frames("pusher:pong", [{}]),
            frames("pusher:unsubscribe", [{"channel": "a"}]),
            frames("pusher:subscribe", [{"channel": "private-a", "auth": "x"}]),
            frame("not json"),
            frame(b"", 9),
        ],
        ids=["ping", "pong", "unsubscribe", "refused-subscribe", "nonsense", "websocket-ping"],
    )
    async def test_no_kind_of_frame_is_free(self, site, unit):
        client = await site.connect(raw=True)
        with pytest.raises((Closed, ConnectionError)):
            for _ in range(50):
                await client.write(unit * 200)
                await client.sync()

    async def test_a_users_sockets_share_one_allowance(self, site, name):
        channel = f"private-{name}"
        listener, tabs = await site.subscriber(channel, app="per_user"), []
        for user_id in (name, name, f"{name}2"):
            tabs.append(await site.connect("per_user"))
            await tabs[-1].signin(user_id)
            await tabs[-1].subscribe(channel)
        for tab in (tabs[0], tabs[1], tabs[0], tabs[1], tabs[2]):
            await tab.send("client-x", channel=channel)
            await listener.expect("client-x")
        await tabs[0].send("client-x", channel=channel)
        assert [message.event for message in await tabs[0].until("pusher:error")] == ["client-x"] * 3
        assert await site.received(listener, channel) == []


class TestOneApp:
    async def test_of_150_publishes_exactly_100_pass_and_the_rest_are_told_when_to_return(self, site, name):
        api, client = site.api("publish_rate"), await site.subscriber(name, app="publish_rate")
        answers = []
        for _ in range(2):
            answers += await (await site.open_socket()).pipeline([api.publish_wire(name)] * 75)
        assert Counter(answer.status for answer in answers) == {200: 100, 429: 50}
        headers = answers[-1].headers
        assert 1 <= int(headers["Retry-After"]) <= 60
        assert (headers["X-RateLimit-Limit"], headers["X-RateLimit-Remaining"]) == ("100", "0")
        assert "100/min" in answers[-1].text
        await client.take(100)
        assert await client.sync() == []
        await site.wait_for_figures("publish_rate", "refusals", **{answers[-1].cause: 50})
        assert await api.get(f"channels/{name}") == {"occupied": True}
        await site.api().publish(name)

    async def test_reads_have_their_own_rate(self, site):
        api = site.api("read_rate")
        assert [(await api.request("GET", "channels")).status for _ in range(4)] == [200, 200, 200, 429]
        await api.publish("a")

    async def test_forged_requests_use_none_of_the_allowance(self, site):
        api = site.api("forged")
        forger = Api(api.address, replace(api.app, secret="guess"))
        assert {(await forger.try_publish("a")).status for _ in range(5)} == {401}
        assert [(await api.try_publish("a")).status for _ in range(3)] == [200, 200, 429]

    async def test_connects_over_the_rate_get_429_rather_than_a_close_code(self, site):
        clients = [await site.connect("connect_rate") for _ in range(3)]
        with pytest.raises(InvalidStatus) as refusal:
            await site.websocket("connect_rate")
        assert refusal.value.response.status_code == 429
        assert int(refusal.value.response.headers["Retry-After"]) > 0
        assert await clients[0].sync() == []

    async def test_an_address_has_an_allowance_of_its_own(self, site):
        async def status(source):
            client = await site.open_socket(source=source)
            await client.write(handshake(site.apps["address_rate"]))
            return (await client.response()).status

        assert [await status("127.0.0.2") for _ in range(4)] == [101, 101, 101, 429]
        assert await status("127.0.0.3") == 101

    async def test_a_full_app_has_room_again_when_someone_leaves(self, site):
        async def gets(status):
            client = await site.open_socket()
            await client.write(handshake(site.apps["full"]))
            response = await client.response()
            client.abort()
            return response.status == status

        first, _ = await site.connect("full"), await site.connect("full")
        await eventually(lambda: gets(429))
        await site.connect("main")
        first.abort()
        await eventually(lambda: gets(101))

    async def test_no_rate_applies_unless_it_is_set(self, site, api, name):
        requests = [api.publish_wire(name), api.wire("GET", f"channels/{name}")] * 1500
        assert {answer.status for answer in await (await site.open_socket()).pipeline(requests)} == {200}
