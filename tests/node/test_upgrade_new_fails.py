"""Whatever becomes of the new version before its commit, no client notices."""

import asyncio
import os
import signal
import time

import psutil
import pytest

from tests.node.crowd import CONFIG, crowd
from tests.support.server import Server, is_alive
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
STEPS = ["start", "hello", "first copy", "later copy", "final", "commit"]


@pytest.fixture(scope="module")
def server(faults):
    with Server(CONFIG, env=faults.env, console=False) as server:
        yield server


async def failed_upgrade(server):
    """The error of an upgrade that must fail, and leave everything as it was."""
    before = server.status()
    async with crowd(server):
        result = await asyncio.to_thread(server.cli, "upgrade", check=False)
    after = server.status()
    assert result.returncode != 0
    assert (after["children"], after["ready"], after["last_upgrade"]["ok"]) == (
        before["children"],
        True,
        False,
    )
    await eventually(lambda: len(psutil.Process(after["pid"]).children()) == len(after["children"]))
    await eventually(lambda: server.worker_stats()["sockets"] == 0)
    return result.stderr


@pytest.mark.parametrize("step", STEPS)
async def test_it_is_killed(server, faults, step):
    faults.plan(step, "SIGKILL")
    assert "new" in await failed_upgrade(server)
    assert faults.reached()


@pytest.mark.parametrize("step", STEPS[:3])
async def test_it_is_stopped_early_and_the_old_one_serves_until_it_goes_on(server, faults, step):
    faults.plan(step, "SIGSTOP")
    async with crowd(server):
        upgrade = asyncio.create_task(asyncio.to_thread(server.upgrade))
        new = psutil.Process(await eventually(faults.reached, 60))
        await eventually(lambda: new.status() == psutil.STATUS_STOPPED)
        async with crowd(server):
            assert server.worker_stats()["pid"] != new.pid
        new.resume()
        await upgrade
    assert server.worker_stats()["pid"] == new.pid


@pytest.mark.parametrize("step", STEPS[3:])
async def test_it_is_stopped_late_and_the_old_one_takes_everything_back(server, faults, step):
    faults.plan(step, "SIGSTOP")
    await failed_upgrade(server)
    assert faults.reached() and not is_alive(faults.reached())


@pytest.mark.parametrize(("step", "action"), [("start", "exit"), ("final", "raise")])
async def test_it_cannot_start_or_load_the_state_and_the_command_gives_its_own_words(
    server, faults, step, action
):
    faults.plan(step, action)
    assert "a fault injected by the test" in await failed_upgrade(server)


@pytest.mark.parametrize(("name", "value", "word"), [("prot", 1, '"port"'), ("host", "127.0.0.2", "restart")])
async def test_its_configuration_is_wrong_or_cannot_apply_live(server, name, value, word):
    server.configure(**{name: value})
    try:
        error = await failed_upgrade(server)
    finally:
        server.configure(**{name: None})
    assert name in error and word in error


async def test_upgrades_never_overlap(server, faults):
    faults.plan("first copy", "wait")
    upgrades = server.status()["upgrades"]
    first = asyncio.create_task(asyncio.to_thread(server.upgrade))
    await eventually(faults.reached, 60)
    server.process.send_signal(signal.SIGHUP)
    second = await asyncio.to_thread(server.cli, "upgrade", check=False)
    faults.release()
    await first
    assert second.returncode != 0 and "under way" in second.stderr
    assert (server.status()["upgrades"], server.status()["upgrading"]) == (upgrades + 1, False)


async def test_it_hangs_until_the_start_timeout(server, faults):
    began = time.monotonic()
    await asyncio.to_thread(server.upgrade)
    server.configure(start_timeout=2 + 3 * (time.monotonic() - began))  # Ample on this machine, as it is now.
    await asyncio.to_thread(server.upgrade)
    faults.plan("first copy", "SIGSTOP")
    assert "timed out" in await failed_upgrade(server)
    assert not is_alive(faults.reached())


async def test_term_during_an_upgrade_aborts_it_and_drains(serve, faults, connect):
    server = serve(env=faults.env)
    client = await connect(server)
    faults.plan("first copy", "wait")
    os.kill(server.process.pid, signal.SIGHUP)
    new = await eventually(faults.reached, 60)
    assert await asyncio.to_thread(server.stop) == 0
    assert await client.closed() == 4200
    assert not is_alive(new)
