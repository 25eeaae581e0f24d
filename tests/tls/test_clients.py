"""Seven TLS clients, each on every suite that it can be made to choose, through three upgrades.

Go and Chromium have no setting for TLS 1.3's suites. They take AES-128, or ChaCha20 if they find no AES
instructions, so neither can be brought to TLS_AES_256_GCM_SHA384. Chromium's can be hidden only on x86-64.
"""

import asyncio
import itertools
from contextlib import AsyncExitStack, contextmanager

import pytest

from tests.node.faults import Faults
from tests.support.tls import certificate, together
from tests.tls.clients import browsers, programs
from tests.tls.clients.suites import AES_128, CHACHA, SUITES, TLS_12, Tap

pytestmark = pytest.mark.slow
CLIENTS = {
    programs.openssl: SUITES,
    programs.gnutls: SUITES,
    programs.node: SUITES,
    programs.go: [AES_128, CHACHA, *TLS_12],
    programs.java: SUITES,
    browsers.chromium: [AES_128, *[CHACHA] * browsers.CAN_HIDE_AES, *TLS_12],
    browsers.firefox: SUITES,
}


@contextmanager
def blaming(who):
    try:
        yield
    except Exception as error:
        error.add_note(f"The client was {who}.")
        raise


async def connect_all(stack, server, tmp_path):
    async def connect(start, suites):
        (folder := tmp_path / start.__name__).mkdir()
        taps = [await stack.enter_async_context(Tap(server, suite)) for suite in suites]
        with blaming(start.__name__):
            for tap, client in zip(taps, await start(stack, taps, folder), strict=True):
                await client.subscribe("news")
                connected[f"{start.__name__} on {tap.suite.name}"] = tap, client

    connected = {}
    for start, suites in CLIENTS.items():
        await connect(start, suites)
    return connected


async def publish_during(server, task, numbers):
    """Ends with a batch that takes several records. Returns the data of all that it published."""
    published = []
    while not task.done():
        published.append(str(next(numbers)))
        await server.api().publish("news", data=published[-1])
        await asyncio.wait([task], timeout=0.05)
    large = [str(next(numbers)).ljust(9000, ".") for _ in range(4)]
    batch = [{"name": "e", "channel": "news", "data": data} for data in large]
    await server.api().post("batch_events", {"batch": batch})
    return published + large


async def test_every_client_keeps_its_connection_through_a_failed_and_two_good_upgrades(serve, tmp_path):
    faults, numbers = Faults(tmp_path), itertools.count()
    both = together(certificate(tmp_path), certificate(tmp_path, rsa=True, stem="rsa"))
    server = serve(both | {"ping_interval": 600}, env=faults.env, console=False)
    async with AsyncExitStack() as stack:
        connected = await connect_all(stack, server, tmp_path)
        faults.plan("commit", "SIGKILL")  # By then the new worker has every key.
        for succeeds in (False, True, True):
            worker = server.worker_pid
            upgrade = asyncio.create_task(asyncio.to_thread(server.cli, "upgrade", check=False))
            published = await publish_during(server, upgrade, numbers)
            assert (upgrade.result().returncode == 0) == succeeds, upgrade.result().stderr
            assert (server.worker_pid != worker) == succeeds and faults.reached()
            for who, (tap, client) in connected.items():
                with blaming(who):
                    assert [each["data"] for each in await client.take(len(published))] == published
                    assert await client.sync() == []
                    assert tap.chosen == [tap.suite.number], "one handshake, on the suite that was meant"
