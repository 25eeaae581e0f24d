"""History through crashes, reboots and a full disk."""

import asyncio
import os
import signal
import uuid
from contextlib import suppress

import pytest

from tests.node.namespaces import unshare
from tests.support.client import Closed
from tests.support.server import APP
from tests.support.small_disk import OnASmallDisk
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
CONFIG = {"apps": [APP.config(channels=[{"match": "kept", "history": 100_000}])]}


async def test_every_publish_that_was_answered_survives_kill_9_and_no_number_is_reused(
    serve, connect, open_socket
):
    server = serve(CONFIG, console=False)
    witness = await connect(server)
    start = {"epoch": (await witness.subscribe("kept"))["epoch"], "seq": 0}
    answered = []

    async def publish(letter):
        back_end = await open_socket(server)
        with suppress(Closed, ConnectionError):
            for n in range(100_000):
                await back_end.write(server.api().publish_wire("kept", data=f"{letter}{n}"))
                assert (await back_end.response()).status == 200
                answered.append(f"{letter}{n}")

    async with asyncio.TaskGroup() as tasks:
        for letter in "abcd":
            tasks.create_task(publish(letter))
        await eventually(lambda: len(answered) > 500)
        os.kill(server.worker_pid, signal.SIGKILL)
    await witness.closed()

    client = await connect(server)
    assert (await client.subscribe("kept", resume=start))["recovered"] is True
    await server.api().publish("kept", "end")
    replay = await client.until("end")
    assert set(answered) <= {message["data"] for message in replay}
    assert [message["seq"] for message in replay] == list(range(1, len(replay) + 1))
    assert replay[: len(witness.last_messages)] == witness.last_messages


async def test_a_log_that_has_lost_its_end_changes_the_epoch(serve, connect):
    server = serve(CONFIG, console=False)
    client, log = await connect(server), server.data_dir / "history-0.db-wal"
    await client.subscribe("kept")
    await server.api().publish("kept")
    first, whole = await client.next(), log.stat().st_size
    await server.api().publish("kept", "lost")
    server.kill()
    os.truncate(log, whole)

    client, resume = await connect(server.start()), {"epoch": first["epoch"], "seq": 1}
    acknowledgement = await client.subscribe("kept", resume=resume)
    assert (acknowledgement["recovered"], acknowledgement["seq"]) == (False, 1)


async def test_an_idempotency_key_survives_a_crash_with_its_event(serve):
    server, key = serve(CONFIG, console=False), {"Idempotency-Key": "once"}
    await server.api().publish("kept", headers=key)
    server.kill()
    await server.start().api().publish("kept", headers=key)
    assert (await server.api().get("channels/kept/history"))["head"] == 1


async def test_only_an_unclean_stop_followed_by_a_reboot_changes_the_epoch(serve, connect, tmp_path):
    boot_id = tmp_path / "boot_id"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    wrapper = unshare("--mount", first=f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id")
    server = serve(CONFIG, wrapper=wrapper, console=False)
    start = {"epoch": (await (await connect(server)).subscribe("kept"))["epoch"], "seq": 0}

    async def recovers_after(end, reboot):
        await server.api().publish("kept")
        await asyncio.to_thread(end)
        if reboot:
            boot_id.write_text(f"{uuid.uuid4()}\n")
        acknowledgement = await (await connect(server.start())).subscribe("kept", resume=start)
        assert (acknowledgement["epoch"] == start["epoch"]) == acknowledgement["recovered"]
        return acknowledgement["recovered"]

    assert await recovers_after(server.kill, reboot=False)
    assert await recovers_after(server.stop, reboot=True)
    assert not await recovers_after(server.kill, reboot=True)


async def test_a_full_disk_gives_503_while_other_channels_go_on_and_heals_by_itself(connect):
    with OnASmallDisk(CONFIG) as server:
        api, client, ballast = server.api(), await connect(server), server.data_dir / "ballast"
        await client.subscribe("kept")
        await client.subscribe("plain")
        server.fill()

        key, data, accepted = {"Idempotency-Key": "retried"}, "x" * 50_000, 0
        while (await api.try_publish("kept", data=data)).status == 200:
            accepted += 1
        refusal = await api.try_publish("kept", "retried", data, key)
        assert (refusal.status, refusal.cause) == (503, "history_unavailable")
        await eventually(lambda: "full" in server.logs)
        await api.publish("plain", "plain")
        assert len(await client.until("plain")) == accepted

        ballast.unlink()
        await api.publish("kept", "retried", data, key)
        assert (await client.expect("retried"))["seq"] > accepted
        assert server.status()["restarts"] == 0


async def test_what_was_deleted_is_not_back_after_a_kill(serve):
    server = serve({"apps": [APP.config(channels=[{"match": "*", "history": 10}])]}, console=False)
    for data in ("secret", "harmless"):
        await server.api().publish(["one", "all"], data=data)
    for path in ("channels/one/history/1", "channels/all/history"):
        assert (await server.api().request("DELETE", path)).status == 200
    server.kill()
    server.start()
    one, whole = [await server.api().get(f"channels/{each}/history") for each in ("one", "all")]
    assert [each["data"] for each in one["events"]] == ["{}", "harmless"]
    assert (whole["events"], whole["first"], whole["head"]) == ([], 3, 2)
