"""Through a real server."""

import asyncio
import json
import os
import signal
import time

import pytest

from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ROOM = "presence-room"
MEMBERS = ["member_added", "member_removed"]


def config(receiver, events=None, **settings):
    hook = {"url": receiver.url} | ({"events": events} if events else {})
    return {"apps": [APP.config(webhooks=[hook], subscription_count=events is None)], **settings}


def counters(server):
    return server.worker_stats()["apps"][0]["webhooks"]


async def join(connect, server, user_id):
    client = await connect(server)
    await client.subscribe(ROOM, user_id)
    return client


async def test_all_seven_kinds_pass_the_sdks_check(serve, connect, receiver):
    server = serve(config(receiver, webhook_leave_delay=0.1), console=False)
    ann, other = await join(connect, server, "ann"), await connect(server)
    await ann.send("client-wave", {"to": "é"}, channel=ROOM)
    await other.subscribe("cache-news")
    await ann.sync()
    await ann.close()

    expected = [
        {"name": "channel_occupied", "channel": ROOM},
        {"name": "member_added", "channel": ROOM, "user_id": "ann"},
        {"name": "member_removed", "channel": ROOM, "user_id": "ann"},
        {"name": "channel_vacated", "channel": ROOM},
        {"name": "cache_miss", "channel": "cache-news"},
        {"name": "subscription_count", "channel": "cache-news", "subscription_count": 1},
    ]
    await eventually(lambda: all(event in receiver.events for event in expected))
    in_room = [event for event in receiver.events if event["channel"] == ROOM]
    wave = in_room.pop(2)
    assert in_room == expected[:4]
    assert json.loads(wave.pop("data")) == {"to": "é"}
    assert wave == {
        "name": "client_event",
        "channel": ROOM,
        "event": "client-wave",
        "socket_id": ann.socket_id,
        "user_id": "ann",
    }


async def test_a_client_that_reconnects_within_the_leave_delay_causes_no_webhook(serve, connect, receiver):
    server = serve(config(receiver, MEMBERS), console=False)
    ann, bob = await join(connect, server, "ann"), await join(connect, server, "bob")
    await ann.close()
    await bob.until("pusher_internal:member_removed")
    await join(connect, server, "ann")
    left = time.monotonic()
    await bob.close()
    await receiver.wait_for(3)
    assert time.monotonic() - left >= 3
    assert receiver.summary == [("member_added", "ann"), ("member_added", "bob"), ("member_removed", "bob")]


@pytest.mark.parametrize("victim", ["worker", "everything"])
async def test_after_a_crash_pending_webhooks_arrive_and_the_absent_are_retracted(
    serve, connect, receiver, victim
):
    kinds = [*MEMBERS, "channel_occupied", "channel_vacated"]
    server = serve(config(receiver, kinds, webhook_return_window=5), console=False)
    await join(connect, server, "ann")
    await (await connect(server)).subscribe("news")
    await eventually(lambda: counters(server)["delivered"] == 3)
    receiver.accepted.clear()
    receiver.status = 500
    await join(connect, server, "bob")
    await eventually(lambda: counters(server)["failed_attempts"])
    pending = receiver.calls[-1].id

    if victim == "worker":
        os.kill(server.worker_pid, signal.SIGKILL)
    else:
        server.kill()
        server.start()
    receiver.status = 200
    await join(connect, server, "ann")

    await receiver.wait_for(3)
    await eventually(lambda: counters(server)["pending"] == 0)
    assert receiver.accepted[0].id == pending
    assert sorted(receiver.summary) == [
        ("channel_vacated", "news"),
        ("member_added", "bob"),
        ("member_removed", "bob"),
    ]


async def test_an_upgrade_keeps_pending_webhooks_and_causes_none(serve, connect, receiver):
    kinds = [*MEMBERS, "channel_occupied", "channel_vacated"]
    server = serve(config(receiver, kinds, webhook_return_window=0.1, webhook_leave_delay=0.5), console=False)
    await join(connect, server, "ann")
    await receiver.wait_for(2)
    receiver.status = 500
    bob = await join(connect, server, "bob")
    await eventually(lambda: counters(server)["failed_attempts"])
    pending = receiver.calls[-1].id

    await asyncio.to_thread(server.upgrade)
    receiver.status = 200
    server.ask_worker("retry", app=APP.id, delivery=pending)  # Cuts the back-off short.
    await receiver.wait_for(3)
    await bob.close()  # Anything that the upgrade caused would come before this.
    await eventually(lambda: counters(server)["delivered"] >= 4)
    assert receiver.accepted[2].id == pending
    assert receiver.summary == [
        ("channel_occupied", ROOM),
        ("member_added", "ann"),
        ("member_added", "bob"),
        ("member_removed", "bob"),
    ]
    assert server.ask_worker("deliveries", app=APP.id)["deliveries"][1]["id"] == pending


async def test_an_upgrade_amid_a_stream_of_webhooks_loses_and_repeats_none(serve, connect, receiver):
    hook = {"url": receiver.url, "events": ["client_event"]}
    server = serve(
        {"apps": [APP.config(webhooks=[hook], frame_rate="1000/s", frame_burst=1000)]}, console=False
    )
    client = await join(connect, server, "ann")
    upgrade = asyncio.get_running_loop().run_in_executor(None, server.upgrade)
    sent = 0
    while not upgrade.done():
        while sent < len(receiver.calls) + 5:  # A small backlog, however fast the machine is.
            await client.send("client-count", {"n": sent}, channel=ROOM)
            sent += 1
        await asyncio.wait([upgrade], timeout=0.02)
    await upgrade
    await receiver.wait_for(sent)
    assert [json.loads(event["data"])["n"] for event in receiver.events] == list(range(sent))
