import asyncio
import os
import signal
import stat

import psutil
import pytest

from tests.support.api import fetch
from tests.support.client import Client
from tests.support.server import Server, is_alive
from tests.support.waiting import PATIENCE, eventually, wait_until

pytestmark = pytest.mark.slow


def family(server):
    pids = [process.pid for process in psutil.Process(server.process.pid).children(recursive=True)]
    assert server.worker_pid in pids
    return pids


@pytest.fixture(scope="module")
def abused(faults):
    with Server({"hang_timeout": 3}, env=faults.env) as server:
        yield server


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSEGV", "hung", "stopped"])
async def test_a_worker_is_replaced_and_the_cause_logged_while_the_port_stays_open(
    abused, connect, faults, fate
):
    restarts, offset = abused.wait_ready()["restarts"], len(abused.logs)
    client, pid = await connect(abused), abused.worker_pid
    if fate == "hung":
        faults.hang(pid)
    else:
        os.kill(pid, signal.SIGSTOP if fate == "stopped" else signal.Signals[fate])
    assert await client.closed() is None, "the keeper must hold no copy of a client's socket"
    assert await (await connect(abused)).sync() == []

    status = abused.status()
    assert (status["pid"], status["restarts"]) == (abused.process.pid, restarts + 1)
    assert not is_alive(pid)
    assert {"hung": "spin_for_ever", "stopped": "hung"}.get(fate, fate) in abused.logs[offset:]


async def test_a_console_that_dies_is_restarted_and_no_client_notices(abused, connect):
    restarts, client = abused.wait_ready()["restarts"], await connect(abused)
    os.kill(abused.child_pid("console"), signal.SIGKILL)
    await eventually(lambda: abused.status()["restarts"] == restarts + 1)
    assert await asyncio.to_thread(abused.stats)
    assert await client.sync() == []


def test_term_stops_within_the_grace_period_even_if_the_worker_hangs(serve, faults):
    server = serve({"stop_grace": 1, "hang_timeout": 600}, env=faults.env)
    children = family(server)
    faults.hang(server.worker_pid)
    server.stop()
    assert not any(map(is_alive, children))


def test_the_children_of_a_killed_keeper_exit_even_if_hung_and_free_the_data_folder(serve, faults):
    server = serve(env=faults.env)
    children = family(server)
    faults.hang(server.worker_pid)
    server.process.kill()
    wait_until(lambda: not any(map(is_alive, children)))
    server.process.wait()
    assert server.start().status()["restarts"] == 0


async def test_a_second_server_on_the_same_data_folder_is_refused(server):
    second = server.cli("serve", "--config", server.config_path, check=False)
    assert second.returncode != 0 and str(server.data_dir) in second.stderr
    assert "Traceback" not in second.stderr
    assert server.status()["pid"] == server.process.pid


async def test_a_port_that_is_taken_is_named(server):
    second = Server({"port": server.port})
    try:
        second.spawn()
        assert second.process.wait(PATIENCE) != 0
        assert server.address in second.logs and "Traceback" not in second.logs
    finally:
        second.close()


async def test_only_the_owner_can_reach_the_control_sockets(server):
    sockets = list((server.data_dir / "run").glob("*.sock"))
    assert len(sockets) >= 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [server.data_dir, *sockets]} == {0}


async def test_the_keeper_loads_only_the_standard_library(server):
    mapped = {region.path for region in psutil.Process(server.process.pid).memory_maps()}
    assert [path for path in mapped if "site-packages" in path] == []


@pytest.mark.parametrize("how", ["stop", "ctrl-c"])
def test_stop_and_ctrl_c_end_everything_cleanly(serve, tmp_path, how):
    server = serve(folder=tmp_path / ("a long path, caf\u00e9 " * 8))
    children = family(server)
    assert str(server.process.pid) in server.cli("status").stdout
    if how == "stop":
        server.cli("stop")
        assert not any(map(is_alive, children))
    else:
        os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(PATIENCE) == 0
    assert not any(map(is_alive, children))
    assert "Traceback" not in server.logs
    status = server.cli("status", check=False)
    assert status.returncode != 0 and str(server.data_dir) in status.stderr


async def test_a_stop_fails_ready_first_then_closes_with_4200_over_a_window(
    serve, connect, open_socket, closing
):
    server = serve({"drain_delay": 2, "drain_window": 2})
    clients, back_end = [await connect(server) for _ in range(20)], await open_socket(server)
    for client in clients:
        await client.subscribe("a")
    server.process.terminate()

    async def not_ready():
        return (await fetch(server.address, "/ready")).status == 503

    await eventually(not_ready)
    assert (await fetch(server.address, "/up")).status == 200
    closes = asyncio.gather(*(client.closed() for client in clients))
    late = None
    while sum(client.ws.close_code is None for client in clients) > 5:
        assert (await back_end.pipeline([server.api().publish_wire("a")]))[0].status == 200
        await asyncio.wait([closes], timeout=0.02)
        if not late and any(client.ws.close_code for client in clients):
            late = closing(await Client.open(server.address, server.app))
    assert await late.closed() == 4100, "at 4200 it would come straight back"
    assert await closes == [4200] * 20
    received = [len(client.last_messages) for client in clients]
    assert min(received) > 0 and len(set(received)) > 3, "each gets events until its own turn"
    assert await asyncio.to_thread(server.process.wait, PATIENCE) == 0
