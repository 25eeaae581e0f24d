"""One worker is stopped, and another takes its connections from the holder."""

import asyncio
import json
import socket
from asyncio import to_thread

import pytest

from tests.node.crowd import CONFIG, crowd
from tests.support import tls
from tests.support.client import RawSocket
from tests.support.holder import replace
from tests.support.server import APP
from tests.support.services import free_port
from tests.support.waiting import eventually, outlast
from tests.tls.peer import TlsSocket

pytestmark = pytest.mark.slow


def hooked(receiver, **settings):
    return {"apps": [APP.config(webhooks=[{"url": receiver.url}], **settings)]}


async def test_a_crowd_notices_only_a_delay(held):
    server = held(CONFIG, console=True)
    address, first = server.address, server.worker_pid
    assert "Holder: running" in server.cli("status").stdout
    assert server.stats()["keeper"]["holder"] == {"hold_time": 120}
    async with crowd(server, idle=300):
        await to_thread(replace, server, verbose=True)
        await to_thread(replace, server, verbose=False)
    assert (server.address, server.holder.kinds) == (address, []) and server.worker_pid != first
    assert "Traceback" not in server.logs


async def test_no_webhook_is_caused_and_timers_wait(held, connect, receiver):
    timers = {"webhook_leave_delay": 8, "webhook_return_window": 0.1}
    server = held(hooked(receiver, auth_deadline=8) | timers)
    staying, leaving = await connect(server), await connect(server)
    await staying.subscribe("presence-a", "ann")
    await leaving.subscribe("presence-a", "bob")
    await receiver.wait_for(3)
    await leaving.close()
    await staying.until("pusher_internal:member_removed")
    late = await connect(server)
    await to_thread(server.stop)
    await outlast(8)
    await to_thread(server.start)
    await late.subscribe("presence-a", "bob")
    await late.subscribe("last")
    await receiver.wait_for(4)
    assert [who for _, who in receiver.summary] == ["presence-a", "ann", "bob", "last"]


async def test_what_was_sent_during_the_pause_is_not_over_a_rate(held, connect, open_socket):
    server = held({"apps": [APP.config(frame_rate="20/s", frame_burst=5, publish_rate="5/min")]})
    sender, reader = await connect(server), await connect(server)
    for client in (sender, reader):
        await client.subscribe("private-a")
    await to_thread(server.stop)
    await outlast(1)
    for number in range(20):
        await sender.send("client-e", str(number), channel="private-a")
    back_end = await open_socket(server)
    answers = asyncio.create_task(back_end.pipeline([server.api().publish_wire("other")] * 10))
    await to_thread(server.start)
    assert [each["data"] for each in await reader.take(20)] == list(map(str, range(20)))
    assert [each.status for each in await answers] == [200] * 10

    async def is_refused():
        return (await server.api().try_publish("other")).status == 429

    await eventually(is_refused)


@pytest.mark.parametrize("step", ["start", "commit"])
async def test_a_start_that_fails_leaves_the_state_for_the_next(held, faults, connect, step):
    server = held(env=faults.env)
    client = await connect(server)
    await client.subscribe("a")
    await to_thread(server.stop)
    faults.plan(step, "exit")
    server.spawn()
    assert await to_thread(server.process.wait) == 1
    assert "a fault injected by the test" in server.logs and server.holder.kinds == ["listeners", "worker"]
    await to_thread(server.start)
    await server.api().publish("a")
    await client.expect("e")


async def test_a_start_that_fails_after_its_commit_gives_the_state_back(held, faults, connect):
    server = held(env=faults.env)
    client = await connect(server)
    await client.subscribe("a")
    await to_thread(server.stop)
    faults.plan("committed", "wait")
    server.spawn()
    await eventually(faults.reached)
    server.config_path.write_text("workers = [")  # So the store cannot be readied.
    faults.release()
    assert await to_thread(server.process.wait) == 1 and "readying the store exited" in server.logs
    server.configure()
    await to_thread(server.start)
    await server.api().publish("a")
    await client.expect("e")


@pytest.mark.parametrize("ending", ["time", "stop"])
async def test_when_nobody_comes_connections_end_and_webhooks_are_retracted(held, connect, receiver, ending):
    server = held(hooked(receiver) | {"webhook_return_window": 0.1}, 1 if ending == "time" else 120)
    client = await connect(server)
    await client.subscribe("presence-a", "ann")
    await receiver.wait_for(2)
    await to_thread(server.stop)
    if ending == "stop":
        assert server.holder.stop() == 0
    assert await client.closed() is None
    await eventually(lambda: socket.socket().connect_ex((server.host, server.port)))
    await to_thread(server.start)
    await receiver.wait_for(4)
    assert receiver.summary[2:] == [("member_removed", "ann"), ("channel_vacated", "presence-a")]


async def test_stop_is_a_real_stop_unless_it_is_told_to_hold(held, connect):
    server = held()
    client = await connect(server)
    assert "keeps the connections for 120 s" in (await to_thread(server.cli, "stop", "--hold")).stdout
    await to_thread(server.start)
    assert await client.sync() == []
    await to_thread(server.cli, "stop")
    assert (await client.closed(), server.holder.kinds) == (4200, [])

    await to_thread(server.start)
    server.holder.kill()
    client, refused = await connect(server), await to_thread(server.cli, "stop", "--hold", check=False)
    assert refused.returncode == 1 and "keepwire hold" in refused.stderr and await client.sync() == []
    await to_thread(server.stop)
    assert await client.closed() == 4200


async def test_history_that_was_removed_meanwhile_is_announced_as_a_gap(held, connect):
    server = held({"apps": [APP.config(channels=[{"match": "kept", "history": 5}])]})
    client = await connect(server)
    await server.api().publish("kept")
    epoch = (await client.subscribe("kept"))["epoch"]
    await to_thread(server.stop)
    for path in server.data_dir.glob("history-*"):
        path.unlink()
    await to_thread(server.start)
    assert (await client.expect("pusher_internal:gap"))["epoch"] != epoch


async def test_addresses_may_change_and_tls_may_go(held, connect, closing, tmp_path):
    unix, port = f"unix:{tmp_path}/public.sock", free_port()
    server = held(tls.certificate(tmp_path) | {"port": port, "listen": [unix]})
    plain = await connect(server)
    await plain.subscribe("presence-a", "ann")
    secure = await closing(TlsSocket(await RawSocket.open(server.tls_address))).join()
    await secure.subscribe("presence-a", "bob")
    await to_thread(server.stop)
    waiting = closing(await RawSocket.open(unix))
    await waiting.write(server.api().publish_wire("presence-a"))
    server.configure(host="localhost", tls_port=None, tls_cert=None, tls_key=None)
    await to_thread(server.start)
    assert (await waiting.response()).status == 200 and server.port == port
    assert await secure.closed() is None and "since TLS has been turned off" in server.logs
    heard = {each.event: json.loads(each["data"]) for each in await plain.take(3)}
    assert heard["pusher_internal:member_removed"] == {"user_id": "bob"} and "e" in heard
