"""KILL of the old server, the holder or the new server, at each step, under a broadcast over TLS."""

import asyncio
from asyncio import to_thread
from collections import Counter
from contextlib import suppress

import pytest

from tests.support import tls
from tests.support.client import Closed, RawSocket
from tests.support.holder import Holder
from tests.support.server import Server
from tests.support.waiting import eventually
from tests.tls.peer import V12, V13, TlsSocket

pytestmark = pytest.mark.slow
KEPT, CUT, DRAINED = "kept", None, 4200  # The last two are the codes with which clients are closed.
EARLY, LATE = ("hello", "first copy", "later copy"), ("final", "commit", "committed")
# Who is killed, at which step of the holder's taking or of the new worker's, and what clients see.
FAULTS = [
    *(("old", f"holder {step}", CUT) for step in (*EARLY, "listeners")),
    *(("old", f"holder {step}", KEPT) for step in LATE),
    *(("holder", f"holder {step}", DRAINED) for step in (*EARLY, "listeners", "final", "commit")),
    ("holder", "holder committed", CUT),
    *(("holder", step, CUT) for step in ("start", *EARLY)),
    *(("holder", step, KEPT) for step in LATE),
    *(("new", step, KEPT) for step in ("start", *EARLY, "final", "commit")),
    ("new", "committed", CUT),
]


@pytest.fixture(scope="module")
def server(faults, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    config = tls.certificate(folder) | {"write_timeout": 100, "outbox_size": "20MB"}
    env = faults.env | {"TEST_NONCES": str(folder / "nonces")}
    with Server(config, env=env, console=False) as server, Holder(server) as server.holder:
        server.nonces = folder / "nonces"
        yield server


@pytest.mark.parametrize(("victim", "step", "outcome"), FAULTS)
async def test_connections_go_on_whole_or_end(server, faults, closing, name, victim, step, outcome):
    async def join(version, **options):
        wire = await RawSocket.open(server.tls_address, **options)
        return await closing(TlsSocket(wire, tls.client_context(version))).join(name)

    async def broadcast():
        nonlocal published
        with suppress(Closed, ConnectionError):
            while not replacing.done() and outcome != DRAINED:
                await back_end.write(server.api().publish_wire(name, data=str(published).ljust(2000)))
                assert (await back_end.response()).status == 200
                published += 1
                assert [(await each.next()).payload for each in readers] == [published - 1] * 2
                await asyncio.sleep(0.002)  # The pace.

    def replace():
        server.stop()
        if victim == "new":
            server.spawn()
            assert server.process.wait() == -9
        server.kill()  # Whatever a killed keeper has left must be gone.
        server.start()

    offset, published = len(server.logs), 0
    readers, stalled = [await join(V12), await join(V13)], await join(V13, receive_buffer=4096)
    back_end = await closing(TlsSocket(await RawSocket.open(server.tls_address))).shake_hands()
    pids = {"old": server.process.pid, "holder": server.holder.process.pid, "new": "parent"}
    faults.plan(
        step, "KILL and wait", [pids[victim], server.worker_pid] if victim == "old" else [pids[victim]]
    )
    replacing = asyncio.create_task(to_thread(replace))
    try:
        await asyncio.gather(replacing, broadcast())
        assert faults.reached(), server.logs[offset:]
    finally:
        if victim == "holder":
            server.holder.kill()
            server.holder.start()
    if outcome == KEPT:
        await server.api().publish(name, "end")
        assert [await each.until("end") for each in readers] == [[], []]
        assert [each.payload for each in await stalled.until("end")] == list(range(published))
    else:
        assert [await each.closed() for each in readers] == [outcome] * 2, server.logs[offset:]
    await eventually(lambda: not server.holder.kinds or outcome != KEPT)
    uses = [line.split() for line in server.nonces.read_text().splitlines()]
    assert max(Counter((key, number) for key, number, _ in uses).values()) == 1
