"""The units in deploy/, unchanged, under a real systemd."""

from asyncio import to_thread

import psutil
import pytest

from tests.holder.booted import USER, Booted
from tests.holder.containers import first_process
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with Booted() as server:
        yield server
        print(server.logs)


async def assert_served(server, client):
    await server.api().publish("a")
    await client.expect("e")


async def test_a_restart_and_a_reload_keep_everyone_and_a_stop_drains(server, connect):
    await to_thread(server.systemctl, "start", "keepwire")
    client, first = await connect(server), server.show("keepwire", "MainPID")
    await client.subscribe("a")
    family = first_process(server.process).children(recursive=True)
    assert {each.uids().real for each in family if each.status() != psutil.STATUS_ZOMBIE} == {USER}
    for words in ("restart keepwire-holder", "restart keepwire", "reload keepwire"):
        await to_thread(server.systemctl, *words.split())
        await assert_served(server, client)
    assert server.show("keepwire", "MainPID") != first
    await to_thread(server.systemctl, "stop", "keepwire")
    assert await client.closed() == 4200
    assert server.show("keepwire", "Result") == "success"


async def test_connections_outlast_starts_that_fail_and_a_shutdown_drains(server, connect):
    await to_thread(server.systemctl, "start", "keepwire.socket")
    client = await connect(server)  # Which starts the server, and so the holder.
    await client.subscribe("a")
    await eventually(lambda: server.show("keepwire", "ActiveState") == "active")
    server.configure(prot=1)
    assert (await to_thread(server.systemctl, "restart", "keepwire", check=False)).returncode
    await eventually(lambda: server.show("keepwire", "NRestarts") != "0")
    server.configure(prot=None)
    await to_thread(server.systemctl, "start", "keepwire")
    await assert_served(server, client)
    await (await connect(server)).subscribe("new")
    await to_thread(server.systemctl, "start", "shutdown.target")
    assert await client.closed() == 4200
    assert server.show("keepwire-holder", "ActiveState") == "inactive"
