import asyncio
import json

import pytest

from tests.support.client import SUBSCRIBED
from tests.support.waiting import eventually


async def refused(client, data):
    """Subscribes, and returns the error. Both of its frames must come, and the socket must stay open."""
    await client.send("pusher:subscribe", data)
    frames = {message.event: message for message in await client.take(2)}
    assert frames.keys() == {"pusher:error", "pusher:subscription_error"}
    assert isinstance(frames["pusher:error"]["data"]["message"], str)
    assert frames["pusher:subscription_error"]["channel"] == data["channel"]
    assert await client.sync() == []
    return json.loads(frames["pusher:subscription_error"]["data"])


@pytest.mark.parametrize("prefix", ["", "private-", "private-encrypted-"])
async def test_every_subscriber_gets_exactly_this_frame(site, api, name, prefix):
    channel = prefix + name
    clients = [await site.subscriber(channel) for _ in range(3)]
    assert clients[0].acknowledgement == {"event": SUBSCRIBED, "channel": channel, "data": "{}"}
    assert await api.publish(channel, "App\\Events\\Shipped", '{"id": 1}') == {}
    for client in clients:
        assert await client.next() == {
            "event": "App\\Events\\Shipped",
            "channel": channel,
            "data": '{"id": 1}',
        }


async def test_data_arrives_unchanged_whatever_it_holds(site, api, name):
    client = await site.subscriber(name)
    texts = ["", "not json", '"\\\n\0\u2028</script>', "Zo\u00eb \U0001f600", "x" * 65_500, "x" * 100 * 1024]
    for text in texts:
        await api.publish(name, data=text)
    assert [message["data"] for message in await client.take(len(texts))] == texts


async def test_frames_of_every_length_class_arrive_whole(site, api, name):
    client = await site.subscriber(name)
    sizes = [*range(60, 100), *range(65_470, 65_500)]
    for size in sizes:
        await api.publish(name, data="x" * size)
    assert [len(message["data"]) for message in await client.take(len(sizes))] == sizes


async def test_the_empty_auth_of_pusher_js_is_fine_on_a_public_channel(site, name):
    assert (await (await site.connect()).subscribe(name, auth=""))["channel"] == name


async def test_a_name_may_have_200_of_the_allowed_characters(site, api, name):
    channel = f"{name}_-=@,.;".ljust(200, "Z")
    client = await site.subscriber(channel)
    await api.publish(channel)
    assert (await client.next())["channel"] == channel
    assert await api.get(f"channels/{channel}") == {"occupied": True}


@pytest.mark.parametrize("channel", ["a b", "a:", "#reserved", "a#1", "a\n", "{a}", '"', "x" * 201, ""])
async def test_a_bad_name_gets_an_error_and_the_socket_stays(site, channel):
    client = await site.connect()
    await client.send("pusher:subscribe", {"channel": channel})
    events = [message.event for message in await client.sync()]
    assert "pusher:error" in events and SUBSCRIBED not in events


@pytest.mark.parametrize("prefix", ["private-", "private-encrypted-", "private-cache-", "presence-"])
async def test_only_this_sockets_signature_for_this_channel_admits(site, api, name, prefix):
    client, channel = await site.connect(), prefix + name
    app, other = client.app, site.apps["other"]
    member = ['{"user_id":"7"}'] if prefix == "presence-" else []
    data = {"channel": channel} | ({"channel_data": member[0]} if member else {})
    right = app.auth(client.socket_id, channel, *member)
    for auth in [
        "",
        "nonsense",
        f"{app.key}:\u00e9",
        app.auth("1.1", channel, *member),
        app.auth(client.socket_id, channel + "x", *member),
        other.auth(client.socket_id, channel, *member),
        right.replace(app.key, other.key, 1),
    ]:
        error = await refused(client, data | {"auth": auth})
        assert (error["type"], error["status"]) == ("AuthError", 401)
        assert right.partition(":")[2] not in error["error"]
    await refused(client, data)
    assert await api.get(f"channels/{channel}") == {"occupied": False}
    await client.subscribe(**data, auth=right)


async def test_channel_data_on_a_private_channel_is_signed_too(site, name):
    client, channel = await site.connect(), f"private-{name}"
    two_parts = client.app.auth(client.socket_id, channel)
    await refused(client, {"channel": channel, "channel_data": "{}", "auth": two_parts})
    await client.subscribe(channel, channel_data="{}")


@pytest.mark.parametrize("ending", [[], [""]])
async def test_empty_channel_data_may_be_signed_or_not(site, name, ending):
    client, channel = await site.connect(), f"private-{name}"
    auth = client.app.auth(client.socket_id, channel, *ending)
    assert (await client.subscribe(channel, channel_data="", auth=auth))["channel"] == channel


async def test_subscribing_twice_counts_and_delivers_once(site, api, name):
    client = await site.subscriber(name)
    await client.subscribe(name)
    await api.publish(name)
    assert len(await site.received(client, name)) == 1
    await client.unsubscribe(name)
    assert await client.sync() == []
    await eventually(lambda: vacant(api, name))


async def vacant(api, channel):
    return await api.get(f"channels/{channel}") == {"occupied": False}


async def test_unsubscribing_stops_that_channel_alone_and_may_be_repeated(site, api, name):
    client, staying = await site.subscriber(name), await site.subscriber(name)
    await client.subscribe(f"{name}-2")
    await client.unsubscribe(name)
    await client.unsubscribe(name)
    assert await client.sync() == []
    await api.publish(name)
    await staying.expect("e")
    assert await site.received(client, f"{name}-2") == []


async def test_a_subscriber_gets_nothing_from_before_it_joined(site, api, name):
    early = await site.subscriber(name)
    await api.publish(name, "early")
    await early.expect("early")
    assert await site.received(await site.subscriber(name), name) == []


async def test_a_connection_has_a_limit_of_channels(site, name):
    client = await site.connect("small")
    for n in (0, 1, 2, 2):
        await client.subscribe(f"{name}-{n}")
    assert "3" in (await refused(client, {"channel": name}))["error"]
    await client.unsubscribe(f"{name}-0")
    await client.subscribe(name)


async def test_subscribers_hear_the_count_change(site, name):
    async def count(client):
        return json.loads((await client.expect("pusher_internal:subscription_count"))["data"])

    first = await site.subscriber(name, app="counting")
    assert await count(first) == {"subscription_count": 1}
    second = await site.subscriber(name, app="counting")
    assert await count(first) == await count(second) == {"subscription_count": 2}
    second.abort()
    assert await count(first) == {"subscription_count": 1}


async def test_presence_channels_send_no_counts(site, name):
    client = await site.subscriber(f"presence-{name}", "7", app="counting")
    assert await site.received(client, f"presence-{name}") == []


@pytest.mark.slow
async def test_above_100_subscribers_counts_are_rare_but_end_right(site, name):
    watcher = await site.subscriber(name, app="counting")
    for _ in range(149):
        await site.subscriber(name, app="counting", raw=True)
    counts = []
    while 150 not in counts:
        counts.append((await watcher.next()).payload["subscription_count"])
    assert len([count for count in counts if count > 100]) < 10


class TestCache:
    @pytest.mark.parametrize("prefix", ["", "private-", "private-encrypted-", "presence-"])
    async def test_a_miss_and_then_the_last_event(self, site, api, name, prefix):
        channel, user = f"{prefix}cache-{name}", "7" if prefix == "presence-" else None
        first = await site.subscriber(channel, user)
        assert await first.next() == {"event": "pusher:cache_miss", "channel": channel, "data": "{}"}
        await api.publish(channel, "old", "1")
        await api.publish(channel, "new", "2")
        await first.until("new")
        second = await site.subscriber(channel, user)
        assert await second.next() == {"event": "new", "channel": channel, "data": "2"}
        assert await site.received(second, channel) == []

    async def test_it_fills_without_subscribers_and_outlives_them(self, site, api, name):
        channel = f"cache-{name}"
        await api.publish(channel, "price", "42")
        for _ in range(2):
            client = await site.subscriber(channel)
            assert (await client.expect("price"))["data"] == "42"
            await client.close()
            await eventually(lambda: vacant(api, channel))

    async def test_the_api_shows_it(self, api, name):
        assert (await api.get(f"channels/cache-{name}", info="cache"))["cache"] is None
        await api.publish(f"cache-{name}", data="42")
        cache = (await api.get(f"channels/cache-{name}", info="cache"))["cache"]
        assert cache["data"] == "42" and 1700 < cache["ttl"] <= 1800

    async def test_it_expires(self, site, name):
        api, channel = site.api("forgetful"), f"cache-{name}"
        await api.publish(channel)

        async def expired():
            return (await api.get(f"channels/{channel}", info="cache"))["cache"] is None

        await eventually(expired)
        await (await site.subscriber(channel, app="forgetful")).expect("pusher:cache_miss")

    async def test_client_events_are_not_kept(self, site, name):
        channel = f"private-cache-{name}"
        sender, listener = await site.subscriber(channel), await site.subscriber(channel)
        await sender.send("client-typing", channel=channel)
        await listener.until("client-typing")
        await (await site.subscriber(channel)).expect("pusher:cache_miss")


class TestOrder:
    async def test_a_pipeline_of_publishes_arrives_in_order(self, site, api, name):
        clients = [await site.subscriber(name) for _ in range(2)]
        back_end = await site.open_socket()
        answers = await back_end.pipeline([api.publish_wire(name, data=str(n)) for n in range(1000)])
        assert {answer.status for answer in answers} == {200}
        for client in clients:
            assert [message.payload for message in await client.take(1000)] == list(range(1000))

    @pytest.mark.parametrize("prefix", ["", "kept-"])
    async def test_all_subscribers_see_racing_publishers_in_one_order(self, site, api, name, prefix):
        channel = prefix + name
        clients = [await site.subscriber(channel) for _ in range(4)]

        async def publisher(letter):
            back_end = await site.open_socket()
            for n in range(50):
                await back_end.pipeline([api.publish_wire(channel, letter, str(n))])

        await asyncio.gather(*map(publisher, "abcd"))
        first, *others = [await client.take(200) for client in clients]
        assert others == [first] * 3
        for letter in "abcd":
            assert [message.payload for message in first if message.event == letter] == list(range(50))

    async def test_a_publish_that_was_answered_first_arrives_first_whatever_the_channel(
        self, site, api, name
    ):
        client, channels = await site.connect(), [name, f"kept-{name}", f"private-{name}"]
        for channel in channels:
            await client.subscribe(channel)
        back_end = await site.open_socket()
        for n in range(150):
            await back_end.pipeline([api.publish_wire(channels[n % 3], data=str(n))])
        arrived = await client.take(150)
        if len(site.nodes) == 1:
            assert [message.payload for message in arrived] == list(range(150))
        for channel in channels:  # A cluster promises order within each channel only.
            numbers = [message.payload for message in arrived if message["channel"] == channel]
            assert numbers == sorted(set(numbers)) and len(numbers) == 150 // len(channels)

    async def test_joining_a_busy_channel_gives_the_acknowledgement_and_then_no_gap(self, site, api, name):
        back_end, clients = await site.open_socket(), [await site.connect() for _ in range(10)]
        async with asyncio.TaskGroup() as tasks:
            for turn, client in enumerate(clients):
                tasks.create_task(client.subscribe(name))
                await back_end.pipeline([api.publish_wire(name, data=str(turn * 30 + n)) for n in range(30)])
        await back_end.pipeline([api.publish_wire(name, "end")])
        for client in clients:
            numbers = [message.payload for message in await client.until("end")]
            assert numbers == list(range(300 - len(numbers), 300))
