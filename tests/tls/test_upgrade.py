"""Real workers under a broadcast, one of which dies at each step of an upgrade. No nonce is used twice."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from tests.support import tls
from tests.support.client import Closed, RawSocket
from tests.support.server import Server
from tests.support.services import require
from tests.support.waiting import eventually
from tests.tls.peer import V12, V13, TlsSocket

pytestmark = pytest.mark.slow
# The step, what happens there, to which worker, and whether the connections live on.
FAULTS = [
    *((step, "SIGKILL", "new", True) for step in ("hello", "first copy", "later copy", "final", "commit")),
    ("commit", "SIGSTOP", "new", True),
    ("committed", "SIGKILL", "new", False),
    *((step, "SIGKILL", "old", False) for step in ("hello", "first copy", "later copy")),
    *((step, "SIGKILL", "old", True) for step in ("final", "commit", "committed")),
    ("retire", "raise", "old", True),
]


@pytest.fixture(scope="module")
def server(faults, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    config = tls.certificate(folder) | {"request_timeout": 100, "write_timeout": 100, "outbox_size": "20MB"}
    with Server(config, env=faults.env | {"TEST_NONCES": str(folder / "nonces")}, console=False) as server:
        server.nonces = folder / "nonces"
        yield server


@pytest.mark.parametrize(("step", "action", "whose", "survive"), FAULTS)
async def test_no_nonce_is_used_twice(server, faults, closing, name, step, action, whose, survive):
    async def join(version, **options):
        wire = await RawSocket.open(server.tls_address, **options)
        return await closing(TlsSocket(wire, tls.client_context(version))).join(name)

    async def broadcast():
        nonlocal published
        with suppress(Closed, ConnectionError):
            while not upgrade.done():
                await back_end.write(server.api().publish_wire(name, data=str(published).ljust(2000)))
                assert (await back_end.response()).status == 200
                published += 1
                assert [(await each.next()).payload for each in readers] == [published - 1] * 2
                await asyncio.sleep(0.002)  # The pace.

    # None of them sends anything more, so nothing but our own writes moves their counters.
    readers, stalled, published = [await join(V12), await join(V13)], await join(V13, receive_buffer=4096), 0
    back_end = await closing(TlsSocket(await RawSocket.open(server.tls_address))).shake_hands()
    faults.plan(step, action, server.worker_pid if whose == "old" else None)
    upgrade = asyncio.create_task(asyncio.to_thread(server.cli, "upgrade", check=False))
    await asyncio.gather(upgrade, broadcast())
    assert faults.reached() and published
    await asyncio.to_thread(server.wait_ready)
    if survive:
        await server.api().publish(name, "end")
        assert [await each.until("end") for each in readers] == [[], []]
        assert [each.payload for each in await stalled.until("end")] == list(range(published))
    else:
        assert [await each.closed() for each in (*readers, stalled)] == [None] * 3

    uses = [line.split() for line in server.nonces.read_text().splitlines()]
    assert max(Counter((key, number) for key, number, _ in uses).values()) == 1
    sealers = Counter(key for key, _ in {(key, pid) for key, _, pid in uses[-4 * published - 20 :]})
    assert max(sealers.values()) == (2 if survive and whose == "old" else 1)


@pytest.mark.parametrize(
    ("options", "hellos"),
    [
        (
            ["-tls1_3", "-groups", "ffdhe8192:X25519"],
            2,
        ),  # Its first guess at a group gets a HelloRetryRequest.
        (["-tls1_3", "-maxfraglen", "512"], 1),
        (["-tls1_2", "-maxfraglen", "512"], 1),
    ],
    ids=["retry", "fragments-1.3", "fragments-1.2"],
)
async def test_what_a_hello_asked_for_holds_after_an_upgrade(server, options, hellos, tmp_path):
    trace, pipe = tmp_path / "trace", asyncio.subprocess.PIPE
    options = [*options, "-connect", server.tls_address, "-quiet", "-msg", "-msgfile", str(trace)]
    before = server.worker_stats()["counters"]["tls_handshakes"]
    client = await asyncio.create_subprocess_exec(
        require("openssl"), "s_client", *options, stdin=pipe, stdout=pipe
    )
    try:
        await eventually(lambda: server.worker_stats()["counters"]["tls_handshakes"] > before)
        if "-maxfraglen" in options:
            await asyncio.to_thread(server.upgrade)
        answer, _ = await client.communicate(b"GET /keepwire.js HTTP/1.1\r\nConnection: close\r\n\r\n")
    finally:
        with suppress(ProcessLookupError):
            client.kill()
    assert client.returncode == 0 and answer.startswith(b"HTTP/1.1 200") and len(answer) > 2000
    assert trace.read_text().count("ClientHello") == hellos
