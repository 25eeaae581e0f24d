"""A server starts, upgrades and serves on a full disk, and with room again all that writes goes on."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.small_disk import OnASmallDisk
from tests.support.waiting import eventually
from tests.webhooks.receiver import listen, receiver  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def server(receiver):  # noqa: F811
    """Not yet started."""
    hook = {"url": receiver.url, "events": ["channel_occupied"], "channels": ["hooked-*"]}
    app = APP.config(channels=[{"match": "kept", "history": 1000}], webhooks=[hook])
    with closing(OnASmallDisk({"apps": [app]})) as server:
        yield server
        assert "Traceback" not in server.logs, server.logs
        assert not list(server.data_dir.glob("*.damaged"))


async def run(server, *args):
    result = await asyncio.to_thread(server.run, *args)
    assert result.returncode == 0, result.stderr + server.logs


async def is_stored(server, data):
    return (await server.api().try_publish("kept", data=data)).status == 200


async def recovered(server, connect, start, count):
    client = await connect(server)
    assert (await client.subscribe("kept", resume=start))["recovered"]
    return [message["data"] for message in await client.take(count)]


def journaled(server):
    """Read from a copy, because SQLite would resolve the path through /proc to the wrong folder."""
    for path in server.data_dir.glob("webhooks-0.db*"):
        if not path.name.endswith("shm"):
            (server.folder / path.name).write_bytes(path.read_bytes())
    with closing(sqlite3.connect(server.folder / "webhooks-0.db")) as db:
        return [line for line in db.iterdump() if "'delivery'" in line]


def published_settings(server):
    return json.loads((server.data_dir / "run/settings.json").read_text())


def metered(server):
    sheets = [json.loads(path.read_text()) for path in server.data_dir.glob("run/usage/*.json")]
    return sum(amount for sheet in sheets for line, amount in sheet["lines"] if line[0] == "messages")


async def test_an_upgrade_keeps_everything_and_what_waited_is_written_later(server, connect, receiver):  # noqa: F811
    await asyncio.to_thread(server.start)
    client, receiver.status = await connect(server), 500
    start = {"epoch": (await client.subscribe("kept"))["epoch"], "seq": 0}
    await server.api().publish("kept", data="before")
    await client.take(1)
    server.configure(ping_interval=77)
    with server.full():
        assert not await is_stored(server, "x" * 9000)
        await client.subscribe("hooked-a")
        await eventually(lambda: receiver.calls)
        await run(server, "upgrade")
        await client.subscribe("plain")
        await server.api().publish("plain", "still-here")
        await client.until("still-here")

    await eventually(lambda: is_stored(server, "after"))
    assert await recovered(server, connect, start, 2) == ["before", "after"]
    await eventually(lambda: journaled(server))
    await eventually(lambda: metered(server) >= 3)
    await eventually(lambda: published_settings(server)["ping_interval"] == 77)
    assert server.status()["restarts"] == 0


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_start_finds_its_webhooks_and_history(server, connect, receiver, end):  # noqa: F811
    await asyncio.to_thread(server.start)
    client, receiver.status = await connect(server), 500
    start = {"epoch": (await client.subscribe("kept"))["epoch"], "seq": 0}
    await server.api().publish("kept", data="before")
    await client.take(1)
    await client.subscribe("hooked-a")
    await eventually(lambda: receiver.calls)
    await asyncio.to_thread(getattr(server, end))
    receiver.status = 200
    (server.data_dir / "run/roster.next").unlink()  # Its room would be enough to open the files.
    with server.full():
        await asyncio.to_thread(server.start)
        assert [event["channel"] for event in await receiver.wait_for(1)] == ["hooked-a"]
        await server.api().publish("plain")
        await run(server, "upgrade")
        stored = ["during"] * await is_stored(server, "during")

    await eventually(lambda: is_stored(server, "after"))
    client = await connect(server)
    if (await client.subscribe("kept", resume=start))["recovered"]:
        events = await client.take(len(stored) + 2)
        assert [message["data"] for message in events] == ["before", *stored, "after"]
    await eventually(lambda: not journaled(server))
    await run(server, "apps", "create", "later")
    assert server.status()["restarts"] == 0


async def test_history_that_is_being_trimmed_goes_on_each_time_there_is_room(server, connect):
    server.configure(apps=[APP.config(channels=[{"match": "kept", "history": 3}])])
    await asyncio.to_thread(server.start)
    client, answered = await connect(server), []
    await client.subscribe("kept")

    async def publish():
        data = str(len(answered)).ljust(9000)
        if stored := await is_stored(server, data):
            answered.append(data)
            message = await client.expect("e")
            assert (message["seq"], message["data"]) == (len(answered), data)
        return stored

    for _ in range(3):
        with server.full():
            for _ in range(400):
                await publish()
            await eventually(lambda: "disk is full" in server.logs)
        for _ in range(40):
            await eventually(publish)


async def test_a_first_start_says_why_it_fails(server):
    with server.full():
        refused = await asyncio.to_thread(server.run, "serve")
    assert refused.returncode == 1 and refused.stderr.endswith("disk is full\n"), refused.stderr
    await asyncio.to_thread(server.start)
    assert await is_stored(server, "after")


async def test_a_start_with_more_workers(server, connect):
    await asyncio.to_thread(server.start)
    await asyncio.to_thread(server.stop)
    with Redis() as redis:
        server.configure(redis=redis.url, workers=2)
        with server.full():
            await asyncio.to_thread(server.start)
            await (await connect(server)).subscribe("kept")
            await server.api().publish("kept")
        await eventually(lambda: metered(server) and published_settings(server)["workers"] == 2)
        await run(server, "apps", "create", "later")
        assert server.status()["restarts"] == 0
