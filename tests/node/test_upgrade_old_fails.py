"""If the old worker fails before it has sent everything, that is an ordinary crash. Later, it is harmless."""

import asyncio

import psutil
import pytest

from tests.node.crowd import CONFIG, crowd
from tests.support.server import Server, is_alive
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
signals = pytest.mark.parametrize("action", ["SIGKILL", "SIGSTOP"])


@pytest.fixture(scope="module")
def server(faults):
    with Server(CONFIG | {"hang_timeout": 4}, env=faults.env, console=False) as server:
        yield server


@signals
@pytest.mark.parametrize("step", ["final", "commit", "committed"])
async def test_once_it_has_sent_everything_the_new_one_takes_over(server, faults, step, action):
    old, restarts = server.worker_pid, server.status()["restarts"]
    faults.plan(step, action, old)
    async with crowd(server):
        await asyncio.to_thread(server.upgrade)
    assert (server.worker_pid, server.status()["restarts"]) == (faults.reached(), restarts)
    assert not is_alive(old)


@signals
@pytest.mark.parametrize("step", ["hello", "first copy", "later copy"])
async def test_before_that_nobody_serves_from_part_of_the_state(server, faults, connect, step, action):
    old, restarts, client = server.worker_pid, server.status()["restarts"], await connect(server)
    faults.plan(step, action, old)
    result = await asyncio.to_thread(server.cli, "upgrade", check=False)
    assert result.returncode != 0 and "worker" in result.stderr
    assert await client.closed() is None
    assert await (await connect(server)).sync() == []
    assert not is_alive(old) and not is_alive(faults.reached())
    status = server.wait_ready()
    assert status["restarts"] == restarts + 1
    await eventually(lambda: len(psutil.Process(status["pid"]).children()) == len(status["children"]))


async def test_a_new_worker_that_dies_after_its_commit_is_an_ordinary_crash_too(server, faults, connect):
    client = await connect(server)
    faults.plan("committed", "SIGKILL")
    result = await asyncio.to_thread(server.cli, "upgrade", check=False)
    assert result.returncode != 0 and "lost" in result.stderr
    assert await client.closed() is None
    assert await (await connect(server)).sync() == []
