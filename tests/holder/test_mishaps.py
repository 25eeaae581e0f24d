"""A stop or a start that comes at a bad moment, or finds its surroundings changed."""

import os
import resource
import shutil
import signal
import socket
from asyncio import to_thread

import psutil
import pytest

from keepwire.holder.client import Holder
from keepwire.keeper.holding import held_workers
from tests.holder.containers import first_process
from tests.support.client import RawSocket
from tests.support.holder import replace
from tests.support.server import is_alive
from tests.support.services import free_port, require
from tests.support.waiting import PATIENCE, eventually, wait_until

pytestmark = pytest.mark.slow


async def test_a_holder_that_hangs_prevents_neither_a_drain_nor_a_start(held, connect):
    server = held()
    await to_thread(server.stop)
    server.holder.process.send_signal(signal.SIGSTOP)
    await to_thread(server.start)  # On other ports, since the holder has the last ones.
    client = await connect(server)
    server.holder.process.send_signal(signal.SIGCONT)
    await to_thread(replace, server)
    assert await client.sync() == [] and server.holder.kinds == []  # The state from before is not used.

    server.holder.process.send_signal(signal.SIGSTOP)
    await to_thread(server.stop)
    assert await client.closed() == 4200


async def test_connections_drain_if_the_holder_has_too_few_descriptors(held, connect):
    server = held()
    clients, holder = [await connect(server) for _ in range(30)], psutil.Process(server.holder.process.pid)
    holder.rlimit(resource.RLIMIT_NOFILE, (25, 25))
    await to_thread(server.stop)
    assert {await each.closed() for each in clients} == {4200} and "ulimit -n" in server.logs
    assert server.holder.kinds == []


@pytest.mark.parametrize("step", ["commit", "committed"])
async def test_a_stop_during_an_upgrade_keeps_everyone(held, faults, connect, step):
    server = held(env=faults.env)
    client = await connect(server)
    faults.plan(step, "wait")
    server.process.send_signal(signal.SIGHUP)
    await eventually(faults.reached)
    server.process.terminate()
    await eventually(lambda: '"stopping"' in server.logs)
    faults.release()
    assert await to_thread(server.process.wait, PATIENCE) == 0
    await to_thread(server.start)
    assert await client.sync() == []


async def test_a_start_that_is_stopped_or_fails_leaves_the_listeners_open(held, faults, closing, tmp_path):
    unix = f"unix:{tmp_path}/public.sock"
    server = held({"port": free_port(), "listen": [unix]}, env=faults.env)
    await to_thread(server.stop)
    faults.plan("start", "wait")
    server.spawn()
    await eventually(faults.reached)
    await to_thread(server.stop)
    with socket.create_server(("127.0.0.1", 0)) as in_use:
        server.configure(console_port=in_use.getsockname()[1])
        server.spawn()
        assert await to_thread(server.process.wait, PATIENCE) == 1
    waiting = [closing(await RawSocket.open(address)) for address in (unix, server.address)]
    server.configure(console_port=0)
    await to_thread(server.start)
    for each in waiting:
        await each.write(server.api().publish_wire("a"))
        assert (await each.response()).status == 200


async def test_term_is_obeyed_while_the_store_is_readied(held, faults, connect):
    server = held(env=faults.env)
    client = await connect(server)
    await to_thread(server.stop)
    faults.plan("committed", "wait")
    server.spawn()
    await eventually(faults.reached)
    server.config_path.unlink()
    os.mkfifo(server.config_path)  # Whoever reads it waits for ever.
    faults.release()
    keeper = psutil.Process(server.process.pid)
    readying = await eventually(
        lambda: [each for each in keeper.children() if "--print-plan" in each.cmdline()]
    )
    assert await to_thread(server.stop) == 0
    await eventually(lambda: not is_alive(readying[0].pid))
    server.config_path.unlink()
    server.configure()
    await to_thread(server.start)
    assert await client.sync() == []


@pytest.mark.parametrize("how", ["stop", "Ctrl-C"])
async def test_a_real_stop_before_the_commit_ends_what_is_held(held, faults, connect, how):
    server = held(env=faults.env)
    client = await connect(server)
    await to_thread(server.stop)
    faults.plan("start", "wait")
    server.spawn()
    await eventually(faults.reached)
    await to_thread(server.cli, "stop") if how == "stop" else server.process.send_signal(signal.SIGINT)
    assert await to_thread(server.process.wait, PATIENCE) == 0
    assert server.holder.kinds == []
    await client.closed()


def test_listeners_that_are_held_without_connections_are_dropped_by_the_next_start(held):
    server = held({"port": free_port()})
    server.stop()
    holder = Holder(server.data_dir)
    holder.drop(*held_workers(holder))
    assert server.holder.kinds == ["listeners"]
    server.start()
    assert server.holder.kinds == []


async def test_listeners_of_another_network_namespace_are_not_used(held, connect):
    """As when Docker has restarted the holder's container, which owns the network, and then the server's."""
    elsewhere = [require("bwrap"), "--dev-bind", "/", "/", "--unshare-net"]
    server = held({"port": free_port()}, wrapper=elsewhere)
    first_process(server.process).terminate()
    await to_thread(server.process.wait, PATIENCE)
    assert "listeners" in server.holder.kinds
    server.wrapper = ()
    await to_thread(server.start)
    assert await (await connect(server)).sync() == []


def test_the_holder_follows_a_data_folder_that_is_replaced(held):
    server = held()
    server.cli("stop")
    shutil.rmtree(server.data_dir.rename(server.folder / "old"))
    server.start()
    wait_until(lambda: server.status()["holder"])
