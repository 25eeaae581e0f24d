import asyncio
import time

import pytest

from tests.support.waiting import eventually


def position(message):
    return {"epoch": message["epoch"], "seq": message["seq"]}


@pytest.fixture
def channel(name):
    return f"kept-{name}"


@pytest.fixture
def start(site):
    """The position that a client has when it subscribes now and then goes away."""

    async def start(channel, user_id=None, app="main"):
        client = await site.subscriber(channel, user_id, app=app)
        await client.close()
        return position(client.acknowledgement)

    return start


@pytest.fixture
def publish(site):
    async def publish(channel, numbers, size=0, app="main"):
        requests = [site.api(app).publish_wire(channel, data=str(n).ljust(size)) for n in numbers]
        assert {answer.status for answer in await (await site.open_socket()).pipeline(requests)} == {200}

    return publish


async def test_events_are_numbered_from_the_acknowledgement(site, publish, channel):
    client = await site.subscriber(channel)
    assert client.acknowledgement["seq"] == 0 and "recovered" not in client.acknowledgement
    await publish(channel, range(3))
    epoch = client.acknowledgement["epoch"]
    assert [position(m) for m in await client.take(3)] == [{"epoch": epoch, "seq": n} for n in (1, 2, 3)]
    assert position((await site.subscriber(channel)).acknowledgement) == {"epoch": epoch, "seq": 3}


@pytest.mark.parametrize("prefix", ["", "private-", "private-encrypted-", "presence-"])
async def test_a_resume_gets_what_was_missed_and_then_live_events(site, publish, channel, prefix):
    channel, user_id = prefix + channel, "7" if prefix == "presence-" else None
    before = await site.subscriber(channel, user_id)
    await publish(channel, [1, 2])
    last = (await before.take(2))[-1]
    await before.close()
    await publish(channel, [3, 4])

    client = await site.connect()
    acknowledgement = await client.subscribe(channel, user_id, resume=position(last))
    await publish(channel, [5])

    assert (acknowledgement["recovered"], acknowledgement["seq"]) == (True, 4)
    assert [(m["seq"], m.payload) for m in await site.received(client, channel)] == [(3, 3), (4, 4), (5, 5)]


async def test_a_channel_that_stayed_idle_is_recovered_with_nothing(site, start, channel):
    client = await site.connect()
    assert (await client.subscribe(channel, resume=await start(channel)))["recovered"] is True
    assert await site.received(client, channel) == []


@pytest.mark.parametrize(("behind", "recovered"), [(5, True), (6, False)])
async def test_recovery_is_all_or_nothing(site, start, publish, name, behind, recovered):
    channel = f"short-{name}"
    resume = await start(channel) | {"seq": 20 - behind}
    await publish(channel, range(1, 21))
    client = await site.connect()
    acknowledgement = await client.subscribe(channel, resume=resume)
    assert (acknowledgement["recovered"], acknowledgement["seq"]) == (recovered, 20)
    assert [m.payload for m in await site.received(client, channel)] == [16, 17, 18, 19, 20][: 5 * recovered]


@pytest.mark.parametrize("change", [{"epoch": "another"}, {"seq": 4}, {"seq": 2**52}])
async def test_a_position_that_never_was_gives_the_head(site, start, publish, channel, change):
    resume = await start(channel) | {"seq": 1}
    await publish(channel, range(3))
    client = await site.connect()
    acknowledgement = await client.subscribe(channel, resume=resume | change)
    assert (acknowledgement["recovered"], position(acknowledgement)) == (False, resume | {"seq": 3})
    assert await site.received(client, channel) == []


@pytest.mark.parametrize(
    "resume", ["x", [], {}, {"epoch": 1, "seq": "1"}, {"epoch": "e", "seq": -1}, {"epoch": "e", "seq": 2**80}]
)
async def test_a_malformed_position_recovers_nothing_and_the_socket_stays(site, publish, channel, resume):
    await publish(channel, range(3))
    client = await site.connect()
    await client.send("pusher:subscribe", {"channel": channel, "resume": resume})
    answer = await client.next()
    assert answer.event in ("pusher:error", "pusher:subscription_error") or answer["recovered"] is False
    assert "e" not in [message.event for message in await client.sync()]


async def test_a_channel_without_history_has_no_numbers_and_recovers_nothing(site, api, name):
    client = await site.connect()
    assert not (await client.subscribe(name, resume={"epoch": "e", "seq": 1})).get("recovered")
    await api.publish(name)
    assert "seq" not in await client.next()
    assert (await api.request("GET", f"channels/{name}/history")).status == 400


async def test_history_is_not_given_without_the_channels_signature(site, start, publish, channel):
    channel = f"private-{channel}"
    resume = await start(channel)
    await publish(channel, range(3))
    client = await site.connect()
    await client.send("pusher:subscribe", {"channel": channel, "auth": "", "resume": resume})
    assert {message.event for message in await client.sync()} == {"pusher:error", "pusher:subscription_error"}


async def test_old_events_expire_but_the_numbering_goes_on(site, api, start, publish, name):
    channel = f"brief-{name}"
    resume = await start(channel)
    await publish(channel, range(3))

    async def expired():
        return (await api.get(f"channels/{channel}/history"))["events"] == []

    await eventually(expired)
    client = await site.connect()
    assert (await client.subscribe(channel, resume=resume))["recovered"] is False
    current = await site.connect()
    assert (await current.subscribe(channel, resume=resume | {"seq": 3}))["recovered"] is True
    await publish(channel, [4])
    assert position(await current.next()) == resume | {"seq": 4}


async def test_an_apps_history_is_bounded_in_bytes_and_loses_its_oldest(site, start, publish, channel):
    resume = await start(channel, app="little_history")
    await publish(channel, range(1, 51), size=10_000, app="little_history")

    async def trimmed():
        page = await site.api("little_history").get(f"channels/{channel}/history")
        return len(page["events"]) <= 10 and page

    assert (await eventually(trimmed))["events"][-1]["seq"] == 50
    client = await site.connect("little_history")
    assert (await client.subscribe(channel, resume=resume))["recovered"] is False


async def test_a_sender_does_not_get_back_the_events_that_excluded_it(site, api, channel):
    sender = await site.subscriber(channel)
    resume = position(sender.acknowledgement)
    await sender.close()
    await api.publish(channel, "mine", socket_id=sender.socket_id)
    await api.publish(channel, "theirs", socket_id="1.1")
    returned, stranger = await site.connect(), await site.connect()
    await returned.subscribe(channel, resume=resume | {"socket_ids": [sender.socket_id]})
    await stranger.subscribe(channel, resume=resume)
    assert [message["seq"] for message in await site.received(returned, channel)] == [2]
    assert [message["seq"] for message in await stranger.until("marker")] == [1, 2]


async def test_a_cached_event_has_no_number_and_is_skipped_after_a_recovery(site, start, publish, channel):
    channel = f"cache-{channel}"
    resume = await start(channel)
    await publish(channel, [1, 2])
    fresh, recovered, failed = [await site.connect() for _ in range(3)]
    await fresh.subscribe(channel)
    await recovered.subscribe(channel, resume=resume)
    await failed.subscribe(channel, resume={"epoch": "another", "seq": 1})
    cached = {"event": "e", "channel": channel, "data": "2"}
    assert await site.received(fresh, channel) == await failed.until("marker") == [cached]
    assert [message["seq"] for message in await recovered.until("marker")] == [1, 2]


async def test_presence_and_client_events_are_neither_numbered_nor_kept(site, api, channel):
    channel = f"presence-{channel}"
    ann, bob = await site.subscriber(channel, "ann"), await site.subscriber(channel, "bob")
    await bob.send("client-x", channel=channel)
    assert ["seq" in message for message in await ann.take(2)] == [False, False]
    assert (await api.get(f"channels/{channel}/history"))["head"] == 0


@pytest.mark.slow
async def test_a_replay_longer_than_the_outbox_is_paced_by_the_reader(site, start, publish, channel):
    resume = await start(channel)
    await publish(channel, range(1, 501), size=10_000)
    client = await site.connect(raw=True, receive_buffer=16_384)
    assert (await client.subscribe(channel, resume=resume))["recovered"] is True
    await publish(channel, range(501, 701), size=10_000)
    assert [message.payload for message in await client.take(700)] == list(range(1, 701))
    assert await site.received(client, channel) == []


async def test_clients_that_resume_during_a_stream_miss_and_repeat_nothing(site, start, publish, channel):
    resume, clients = await start(channel), [await site.connect() for _ in range(10)]
    async with asyncio.TaskGroup() as tasks:
        for turn, client in enumerate(clients):
            tasks.create_task(client.subscribe(channel, resume=resume))
            await publish(channel, range(turn * 40, turn * 40 + 40))
    await site.api().publish(channel, "end")
    for client in clients:
        assert [message.payload for message in await client.until("end")] == list(range(400))


async def test_a_reader_whose_replay_is_trimmed_away_is_closed_rather_than_given_a_gap(
    site, start, publish, name
):
    channel = f"short-{name}"
    resume = await start(channel)
    await publish(channel, range(1, 6), size=100_000)
    client = await site.connect(raw=True, receive_buffer=4096)
    await client.subscribe(channel, resume=resume)
    await publish(channel, range(6, 40), size=100_000)
    assert await client.closed() == 4100
    numbers = [message["seq"] for message in client.last_messages if message.event == "e"]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_unsubscribing_ends_a_replay(site, start, publish, channel, name):
    resume = await start(channel)
    await publish(channel, range(300), size=10_000)
    client = await site.connect(raw=True, receive_buffer=16_384)
    await client.subscribe(channel, resume=resume)
    await client.unsubscribe(channel)
    await client.send("pusher:subscribe", {"channel": name})
    assert len(await client.until("pusher_internal:subscription_succeeded")) < 300
    assert await site.received(client, name) == []


async def test_the_history_endpoint_pages(api, publish, channel):
    await publish(channel, range(1, 251))
    pages = [await api.get(f"channels/{channel}/history")]
    while pages[-1]["next"] is not None:
        pages.append(await api.get(f"channels/{channel}/history", after=pages[-1]["next"]))
    events = [event for page in pages for event in page["events"]]
    assert [len(page["events"]) for page in pages] == [100, 100, 50]
    assert [(e["seq"], e["name"], e["data"]) for e in events] == [(n, "e", str(n)) for n in range(1, 251)]
    assert events[0]["time_ms"] / 1000 == pytest.approx(time.time(), abs=120)
    assert (pages[0]["first"], pages[0]["head"]) == (1, 250)
    page = await api.get(f"channels/{channel}/history", after=7, limit=2)
    assert ([event["seq"] for event in page["events"]], page["next"]) == ([8, 9], 9)


@pytest.mark.parametrize("params", [{"limit": 101}, {"limit": 0}, {"after": "x"}, {"after": "9" * 30}])
async def test_the_history_endpoint_names_a_bad_parameter(api, channel, params):
    response = await api.request("GET", f"channels/{channel}/history", **params)
    assert response.status == 400 and next(iter(params)) in response.text


@pytest.mark.parametrize("prefix", ["", "kept-"])
class TestIdempotency:
    async def test_a_repeat_is_answered_but_delivered_once(self, site, name, prefix):
        client = await site.subscriber(prefix + name)
        for node, key in zip(site.nodes * 3, (name, name, f"{name}2"), strict=False):
            await node.api(site.apps["main"]).publish(
                prefix + name, data=key, headers={"Idempotency-Key": key}
            )
        assert [m["data"] for m in await site.received(client, prefix + name)] == [name, f"{name}2"]

    async def test_repeats_that_race_are_delivered_once(self, site, api, name, prefix):
        client, back_ends = await site.subscriber(prefix + name), [await site.open_socket() for _ in range(8)]
        request = api.publish_wire(prefix + name, headers={"Idempotency-Key": name})
        answers = await asyncio.gather(*(back_end.pipeline([request] * 2) for back_end in back_ends))
        assert {answer.status for pair in answers for answer in pair} == {200}
        assert len(await site.received(client, prefix + name)) == 1

    async def test_a_refused_publish_does_not_use_its_key(self, site, api, name, prefix):
        client, key = await site.subscriber(prefix + name), {"Idempotency-Key": name}
        assert (await api.try_publish(prefix + name, "pusher:x", headers=key)).status == 400
        batch = [{"channel": prefix + name, "name": "e", "data": ""}] * 2
        for _ in range(2):
            await api.post("batch_events", {"batch": batch}, key)
        assert len(await site.received(client, prefix + name)) == 2
