import asyncio
import json

import pytest

from tests.support.api import App
from tests.support.client import CLOSE, PING, PONG, TEXT, frame
from tests.support.server import APP, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KB = 1024
RULES = [{"match": f"*{policy}-*", "when_slow": policy} for policy in ("drop", "latest", "block")]
DROPPING = App.numbered(2)
APPS = [APP.config(channels=RULES), DROPPING.config(when_slow="drop")]


@pytest.fixture(
    scope="module", params=[{}, {"poller": "selectors", "send_path": "python"}], ids=["fast", "portable"]
)
def server(request):
    with Server({"apps": APPS, "write_timeout": 60} | request.param, console=False) as server:
        yield server
        assert "Traceback" not in server.logs, server.logs


@pytest.fixture
def stalled(connect):
    """A subscriber that reads only when the test does, and whose kernel holds little."""

    async def stalled(server, channel, user_id=None, app=None):
        client = await connect(server, app, raw=True, receive_buffer=4 * KB)
        await client.subscribe(channel, user_id)
        return client

    return stalled


@pytest.fixture
def publish(open_socket):
    """Publishes numbered events one at a time, or all at once."""

    async def publish(server, channel, numbers, size=10 * KB, *, event="e", app=None, burst=False):
        back_end, api = await open_socket(server), server.api(app)
        requests = [api.publish_wire(channel, event, str(n).ljust(size)) for n in numbers]
        for group in [requests] if burst else ([request] for request in requests):
            assert {answer.status for answer in await back_end.pipeline(group)} == {200}

    return publish


async def counter(server, name, app=None):
    return (await server.api(app).get("stats"))["counters"].get(name, 0)


def numbers(messages):
    return [message.payload for message in messages if message.event == "e"]


async def test_a_stalled_client_is_closed_with_4100_and_the_room_loses_nothing(
    server, connect, stalled, publish, name
):
    before = await counter(server, "slow_disconnects")
    slow, healthy = await stalled(server, name), await connect(server)
    await healthy.subscribe(name)
    await publish(server, name, range(130))
    assert numbers(await healthy.take(130)) == list(range(130))
    assert await counter(server, "slow_disconnects") == before + 1

    assert await slow.closed() == 4100
    received = numbers(slow.last_messages)
    assert received == list(range(len(received)))
    assert len(received) < 20, "the kernel's queue is bounded, and the close goes ahead of the outbox"
    await eventually(lambda: "slow" in server.logs)


async def test_a_burst_of_2000_small_events_does_not_evict_a_client_on_a_slow_link(
    server, stalled, publish, name
):
    slow = await stalled(server, name)
    await publish(server, name, range(2000), 200, burst=True)
    assert numbers(await slow.take(2000)) == list(range(2000))
    assert await slow.sync() == []


async def test_a_reader_that_catches_up_gets_everything_in_order_and_frees_its_outbox(
    server, stalled, publish, name
):
    slow = await stalled(server, name)
    for start in range(0, 240, 80):
        await publish(server, name, range(start, start + 80))
        outbox = server.worker_stats()["outbox"]
        assert outbox["count"] == 1 and 600 * KB < outbox["bytes"] < 1024 * KB
        assert numbers(await slow.take(80)) == list(range(start, start + 80))
    await eventually(lambda: server.worker_stats()["outbox"]["bytes"] == 0)


async def test_fill_is_a_histogram(server, stalled, publish, name):
    def in_the_top_half():
        fill = server.worker_stats()["outbox"]["fill"]
        return sum(count for bound, count in zip(fill["bounds"], fill["counts"], strict=False) if bound > 0.5)

    before = in_the_top_half()
    await stalled(server, name)
    await publish(server, name, range(90))
    await eventually(lambda: in_the_top_half() > before)


async def test_pongs_go_ahead_of_queued_events_at_a_frame_boundary(server, stalled, publish, name):
    slow = await stalled(server, name)
    await publish(server, name, range(80))
    await slow.write(frame(b"1", PING) + frame('{"event":"pusher:ping"}'))
    frames = [await slow.next_frame() for _ in range(82)]
    events = [json.loads(payload) if opcode == TEXT else {"event": opcode} for opcode, payload in frames]
    kinds = [event["event"] for event in events]
    assert kinds.index(PONG) < 40 and kinds.index("pusher:pong") < 40
    assert [int(event["data"]) for event in events if event["event"] == "e"] == list(range(80))


async def test_the_answer_to_a_close_goes_ahead_too(server, stalled, publish, name):
    slow = await stalled(server, name)
    await publish(server, name, range(80))
    await slow.write(frame((1000).to_bytes(2), CLOSE))
    assert await slow.closed() == 1000
    assert len(slow.last_messages) < 40


@pytest.mark.parametrize(("prefix", "app"), [("drop-", APP), ("", DROPPING)], ids=["by-channel", "by-app"])
async def test_drop_discards_new_events_counts_them_and_keeps_the_client(
    server, stalled, publish, name, prefix, app
):
    channel, before = prefix + name, await counter(server, "dropped_events", app)
    slow = await stalled(server, channel, app=app)
    await publish(server, channel, range(200), app=app)
    dropped = await counter(server, "dropped_events", app) - before
    assert 50 < dropped < 150
    assert numbers(await slow.take(200 - dropped)) == list(range(200 - dropped))
    await server.api(app).publish(channel, "later")
    await slow.expect("later")
    await eventually(lambda: "drop" in server.logs)


async def test_latest_keeps_the_newest_of_each_event_name(server, stalled, publish, name):
    channel = f"latest-{name}"
    slow = await stalled(server, channel)
    await publish(server, channel, range(150), event="gold", burst=True)
    await publish(server, channel, range(150), event="oil")
    await server.api().publish(channel, "end")
    messages = await slow.until("end")
    for event in ("gold", "oil"):
        prices = [message.payload for message in messages if message.event == event]
        assert prices == sorted(set(prices)) and prices[-1] == 149 and len(prices) < 150


async def test_latest_tells_channels_apart(server, stalled, publish, name):
    slow = await stalled(server, f"latest-{name}")
    await slow.subscribe(f"latest-{name}-2")
    await publish(server, f"latest-{name}", range(150))
    await publish(server, f"latest-{name}-2", range(1000, 1150))
    await server.api().publish(f"latest-{name}", "end")
    assert {149, 1149} <= set(numbers(await slow.until("end")))


@pytest.mark.parametrize("policy", ["drop", "latest"])
async def test_acknowledgements_and_presence_changes_are_never_dropped(
    server, connect, stalled, publish, name, policy
):
    room = f"presence-{policy}-{name}"
    slow = await stalled(server, room, "slow")
    await publish(server, room, range(120))
    await publish(server, room, range(200), 20, burst=True)
    for user_id in ("ann", "bob"):
        await (await connect(server)).subscribe(room, user_id)
    await slow.send("pusher:subscribe", {"channel": name})
    earlier = await slow.until("pusher_internal:subscription_succeeded")
    assert [message.payload["user_id"] for message in earlier if message.event != "e"] == ["ann", "bob"]


async def test_block_holds_the_publisher_until_there_is_room_and_other_channels_flow(
    server, connect, stalled, publish, name
):
    channel = f"block-{name}"
    slow, other = await stalled(server, channel), await connect(server)
    await other.subscribe(name)
    publisher = asyncio.create_task(publish(server, channel, range(300)))
    await eventually(lambda: server.worker_stats()["outbox"]["bytes"] > 450 * KB)
    await server.api().publish(name)
    await other.expect("e")
    assert not (await asyncio.wait([publisher], timeout=0.5))[0]
    assert numbers(await slow.take(300)) == list(range(300))
    await publisher


async def test_block_answers_in_the_end_though_the_client_has_not_read(server, stalled, publish, name):
    channel, before = f"block-{name}", server.worker_stats()["counters"]["held_publishes"]
    slow, sent = await stalled(server, channel), 0
    while server.worker_stats()["counters"]["held_publishes"] == before:
        await publish(server, channel, [sent], 50 * KB)
        sent += 1
    assert numbers(await slow.take(sent)) == list(range(sent))


async def test_block_lets_the_publisher_go_when_the_slow_client_leaves(server, stalled, publish, name):
    before = await counter(server, "slow_disconnects")
    slow = await stalled(server, f"block-{name}")
    publisher = asyncio.create_task(publish(server, f"block-{name}", range(300)))
    await eventually(lambda: server.worker_stats()["outbox"]["bytes"] > 450 * KB)
    slow.reset()
    await publisher
    assert await counter(server, "slow_disconnects") == before


async def test_an_outbox_can_be_bounded_in_messages_and_many_evictions_make_one_log_line(
    serve, stalled, publish
):
    server = serve({"outbox_messages": 20, "write_timeout": 60}, console=False)
    slow = [await stalled(server, "a") for _ in range(30)]
    await publish(server, "a", range(20))
    assert await counter(server, "slow_disconnects") == 0
    await publish(server, "a", range(20))
    assert await counter(server, "slow_disconnects") == 30
    assert await slow[0].closed() == 4100
    assert len(await eventually(lambda: [r for r in server.log_records() if "slow" in r["message"]])) == 1


async def test_the_budget_evicts_the_furthest_behind_first(serve, stalled, publish):
    server = serve({"outbox_budget": "1MB", "write_timeout": 60}, console=False)
    far, near, last = [await stalled(server, channel) for channel in "abc"]
    await publish(server, "b", range(20))
    await publish(server, "a", range(70))
    await publish(server, "c", range(40))
    assert server.worker_stats()["outbox"]["bytes"] <= 1024 * KB
    assert await far.closed() == 4100
    assert numbers(await near.take(20) + await last.take(40)) == [*range(20), *range(40)]


async def test_a_socket_that_takes_nothing_is_closed_but_one_that_trickles_is_not(serve, stalled, publish):
    server = serve({"write_timeout": 2}, console=False)
    dead, trickling = await stalled(server, "a"), await stalled(server, "a")
    await publish(server, "a", range(900), KB)
    received = []
    while not await counter(server, "write_timeouts"):
        received += await trickling.take(4)
        await asyncio.sleep(0.05)  # The pace of the link.
    received += await trickling.take(900 - len(received))
    assert numbers(received) == list(range(900))
    assert await counter(server, "write_timeouts") == 1
    assert len(await dead.read_to_end()) < 200 * KB
    await eventually(lambda: any(record["level"] == "warning" for record in server.log_records()))
