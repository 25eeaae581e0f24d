import json

import pytest


async def test_the_others_get_it_and_the_sender_does_not(site, name):
    channel = f"private-{name}"
    sender, *others = [await site.subscriber(channel) for _ in range(3)]
    await sender.send("client-typing", "as it is", channel=channel, user_id="forged", seq=9)
    for client in others:
        assert await client.next() == {"event": "client-typing", "channel": channel, "data": "as it is"}
    assert await site.received(sender, channel) == []


@pytest.mark.parametrize("data", [{"a": [1, "\u00e9"]}, [], 5, False])
async def test_data_that_is_not_a_string_is_encoded_as_one(site, name, data):
    channel = f"private-encrypted-{name}"
    sender, listener = await site.subscriber(channel), await site.subscriber(channel)
    await sender.send("client-x", data, channel=channel)
    assert json.loads((await listener.next())["data"]) == data


async def test_an_event_without_data_still_arrives_with_some(site, name):
    channel = f"private-{name}"
    sender, listener = await site.subscriber(channel), await site.subscriber(channel)
    await sender.send_text(json.dumps({"event": "client-x", "channel": channel}))
    assert isinstance((await listener.expect("client-x"))["data"], str)


async def test_on_presence_channels_it_names_the_verified_member(site, name):
    channel = f"presence-{name}"
    sender, listener = await site.subscriber(channel, 7), await site.subscriber(channel, "8")
    await sender.send("client-x", channel=channel, user_id="admin")
    assert (await listener.expect("client-x"))["user_id"] == "7"


async def test_one_senders_events_keep_their_order(site, name):
    channel = f"private-{name}"
    sender, listener = await site.subscriber(channel), await site.subscriber(channel)
    for n in range(30):
        await sender.send("client-x", str(n), channel=channel)
    assert [message.payload for message in await listener.take(30)] == list(range(30))


@pytest.mark.parametrize(
    ("app", "prefix", "event", "data", "subscribed"),
    [
        pytest.param("plain", "private-", "client-x", "", True, id="disabled"),
        pytest.param("main", "", "client-x", "", True, id="public-channel"),
        pytest.param("main", "private-", "client-x", "", False, id="not-subscribed"),
        pytest.param("main", "private-", "order-paid", "", True, id="no-prefix"),
        pytest.param("main", "private-", "pusher_internal:member_added", "", True, id="reserved-name"),
        pytest.param("main", "private-", "client-" + "x" * 200, "", True, id="long-name"),
        pytest.param("small", "private-", "client-x", "\u00e9" * 51, True, id="too-large"),
    ],
)
async def test_a_refused_event_reaches_no_one_and_the_socket_stays(
    site, name, app, prefix, event, data, subscribed
):
    channel = prefix + name
    listener, sender = await site.subscriber(channel, app=app), await site.connect(app)
    if subscribed:
        await sender.subscribe(channel)
    await sender.send(event, data, channel=channel)
    assert (await sender.expect("pusher:error"))["data"]["message"]
    assert await sender.sync() == []
    assert await site.received(listener, channel) == []
